"""Running a clip through the network: whole or as a stream, in one piece or in windows and tiles."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from treadle.videotokenizer.networks.config import NetworkConfig
from treadle.videotokenizer.networks.interface import Half, Network, StreamState
from treadle.videotokenizer.tokens import padding
from treadle.videotokenizer.tokens.chunks import FRAMES, regroup
from treadle.videotokenizer.tokens.padding import ClipShape
from treadle.videotokenizer.tokens.tiles import TiledCoder


@dataclass(frozen=True)
class CodingOptions:
    """How a clip is cut up on its way through the network. `Tokenizer.encode_stream` describes the fields."""

    context_frames: int | None = None
    window: int | None = None
    tile: int | None = None

    def check(self, config: NetworkConfig) -> None:
        """Refuse options that a network with this config cannot follow."""
        for name in ("context_frames", "window", "tile"):  # torch 2.11 cannot compile `vars(self)`.
            value = getattr(self, name)
            if value is not None and (not isinstance(value, int) or value < 1):
                raise ValueError(f"{name} is {value!r}; it takes a whole number of 1 or more.")
        cell = config.spatial_compression
        if self.tile is not None and (self.tile % cell or self.tile < 2 * cell):
            raise ValueError(f"tile is {self.tile}; this model needs a multiple of {cell} pixels, {2 * cell} or more.")


@torch.no_grad()
def encode_whole(network: Network, video: Tensor, options: CodingOptions) -> Tensor:
    """Return the latents of a clip, before any quantizer, from one pass that keeps no state."""
    return _coder(network, "encoder", options, streamed=False)(padding.pad_clip(network.config, video))


@torch.no_grad()
def encode_chunks(network: Network, chunks: Iterable[Tensor], options: CodingOptions) -> Iterator[Tensor]:
    """Yield the latents of a clip that arrives in chunks, before any quantizer."""
    if options.window is not None:
        for window in regroup(chunks, first=options.window, step=options.window):
            yield encode_whole(network, padding.pad_window(network.config, window), options)
        return
    encoder = _coder(network, "encoder", options, streamed=True)
    for index, frames in enumerate(regroup(chunks, first=1, step=network.config.frames_per_token, greedy=True)):
        yield encoder(padding.pad_clip(network.config, frames, first_chunk=index == 0))


def decode_chunks(
    network: Network, chunks: Iterable[Tensor], options: CodingOptions, shape: ClipShape | None, *, streamed: bool
) -> Iterator[Tensor]:
    """Yield the pixels for a clip's tokens, cropped to `shape`. Without `streamed`, the one chunk is the whole clip."""
    config, window = network.config, options.window
    dtype = next(network.get_submodule("decoder").parameters()).dtype
    if shape is not None:
        chunks = _checked_against(shape, padding.token_shape(config, shape, window), chunks)
    if window is not None:
        size = config.latent_frames(padding.padded_window(config, ClipShape(window, 1, 1)).frames)
        chunks = regroup(chunks, first=size, step=size)
    decoder = _coder(network, "decoder", options, streamed=streamed and window is None)
    done = 0

    @torch.no_grad()
    def decode(tokens: Tensor) -> Tensor:
        nonlocal done
        pixels = decoder(network.to_codes(tokens).to(dtype))
        frames, height, width = pixels.shape[2:] if shape is None else shape._replace(frames=shape.frames - done)
        if window is None:
            pixels = pixels[:, :, :frames, :height, :width]
        else:
            pixels = padding.crop_window(pixels, ClipShape(min(frames, window), height, width))
        done += pixels.shape[2]
        return pixels.contiguous()

    # A loop's variable would hold one chunk of pixels while the next is made.
    yield from map(decode, chunks)


def _coder(network: Network, half: Half, options: CodingOptions, *, streamed: bool) -> TiledCoder:
    config, cell = network.config, network.config.spatial_compression
    context = None if options.context_frames is None else config.latent_frames(options.context_frames)
    run, scales = (network.to_latents, (cell, 1)) if half == "encoder" else (network.decode, (1, cell))
    tile = None if options.tile is None else options.tile // cell
    return TiledCoder(run, tile, scales, lambda: StreamState(context) if streamed and config.is_video else None)


def _checked_against(shape: ClipShape, expected: tuple[int, ...], chunks: Iterable[Tensor]) -> Iterator[Tensor]:
    """Pass tokens on, and refuse them unless they add up to the `expected` shape of this clip's tokens."""
    frames, fits = 0, True
    for tokens in chunks:
        frames += tokens.shape[FRAMES]
        fits = frames <= expected[FRAMES] and tokens.shape[-2:] == expected[-2:]
        if not fits:
            break
        yield tokens
    if not fits or frames != expected[FRAMES]:
        found = (frames, *tokens.shape[-2:]) if frames else "none"
        raise ValueError(
            f"A clip of shape {tuple(shape)} has tokens of (frames, height, width) {expected[FRAMES:]}, "
            f"but these have {found}. Pass the shape and the window that were encoded."
        )
