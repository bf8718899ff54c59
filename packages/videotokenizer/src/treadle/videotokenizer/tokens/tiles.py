"""Coding a large picture as overlapping tiles, which are blended."""

import math
from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor

from treadle.videotokenizer.networks.interface import StreamState

RunHalf = Callable[[Tensor, StreamState | None], Tensor]


def spans(size: int, tile: int) -> list[slice]:
    """Return the fewest equal, evenly spread spans that cover `size` and overlap by a quarter of `tile` or more."""
    if size <= tile:
        return [slice(0, size)]
    steps = math.ceil((size - tile) / (tile - math.ceil(tile / 4)))
    starts = (step * (size - tile) // steps for step in range(steps + 1))
    return [slice(start, start + tile) for start in starts]


def blend_weights(size: int, tile: int, scale: int) -> list[tuple[slice, Tensor]]:
    """Return each span with its weights, `scale` for each cell. They fade out towards its ends, and sum to 1."""
    parts = spans(size, tile)
    table = torch.zeros(len(parts), size * scale)
    for row, part in zip(table, parts, strict=True):
        rising = torch.arange((part.stop - part.start) * scale) + 0.5
        row[_scaled(part, scale)] = torch.minimum(rising, rising.flip(0))
    table /= table.sum(0)
    return [(part, row[_scaled(part, scale)]) for row, part in zip(table, parts, strict=True)]


def _scaled(part: slice, scale: int) -> slice:
    return slice(part.start * scale, part.stop * scale)


class TiledCoder:
    """Runs one clip through the encoder or the decoder, with a stream for each tile. Call it on each chunk in turn.

    Args:
        run: Encodes or decodes (batch, channels, frames, height, width), given a stream.
        tile: A tile's side in cells, a cell being the pixels of one token. None is the whole picture.
        scales: A cell's side in the network's input, and in its output.
        new_stream: Makes a tile's stream. It gives None where chunks are coded apart, so that no frames are kept.
    """

    def __init__(
        self,
        run: RunHalf,
        tile: int | None,
        scales: tuple[int, int],
        new_stream: Callable[[], StreamState | None],
    ) -> None:
        self.run, self.tile, self.scales = run, tile, scales
        self.streams: dict[tuple[int, int], StreamState | None] = defaultdict(new_stream)

    def __call__(self, x: Tensor) -> Tensor:
        before, after = self.scales
        height, width = x.shape[3] // before, x.shape[4] // before
        if self.tile is None or max(height, width) <= self.tile:
            return self._run_tile(x, 0, 0)
        blend = None
        for rows, row_share in blend_weights(height, self.tile, after):
            for columns, column_share in blend_weights(width, self.tile, after):
                part = x[..., _scaled(rows, before), _scaled(columns, before)]
                y = self._run_tile(part, rows.start, columns.start)
                if blend is None:
                    blend = y.new_zeros(*y.shape[:3], height * after, width * after, dtype=torch.float32)
                share = torch.outer(row_share, column_share).to(y.device)
                blend[..., _scaled(rows, after), _scaled(columns, after)] += y * share
        assert blend is not None
        return blend.to(y.dtype)

    def _run_tile(self, x: Tensor, top: int, left: int) -> Tensor:
        stream = self.streams[top, left]
        y = self.run(x, stream)
        if stream is not None:
            stream.started = True
        return y
