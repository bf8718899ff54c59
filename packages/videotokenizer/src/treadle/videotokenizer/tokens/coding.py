"""Running a clip through the network: whole or as a stream, in one piece or in windows and tiles."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from treadle.videotokenizer.networks.cosmos.architecture import Architecture
from treadle.videotokenizer.networks.cosmos.network import Autoencoder, pad_clip
from treadle.videotokenizer.networks.stream import Stream
from treadle.videotokenizer.tokens import windows
from treadle.videotokenizer.tokens.chunks import FRAMES, regroup
from treadle.videotokenizer.tokens.tiles import Tiled
from treadle.videotokenizer.tokens.windows import Shape


@dataclass(frozen=True)
class Plan:
    """How a clip is cut up. The fields are the options of `Tokenizer.encode_stream`."""

    context_frames: int | None = None
    window: int | None = None
    tile: int | None = None

    def check(self, config: Architecture) -> None:
        for name, value in vars(self).items():
            if value is not None and (not isinstance(value, int) or value < 1):
                raise ValueError(f"{name} is {value!r}; it takes a whole number of 1 or more.")
        cell = config.spatial_compression
        if self.tile is not None and (self.tile % cell or self.tile < 2 * cell):
            raise ValueError(f"tile is {self.tile}; this model needs a multiple of {cell} pixels, {2 * cell} or more.")


def _half(model: Autoencoder, plan: Plan, *, encoding: bool, streamed: bool) -> Tiled:
    config, cell = model.config, model.config.spatial_compression
    context = None if plan.context_frames is None else config.latent_frames(plan.context_frames)
    return Tiled(
        model._to_latents if encoding else model._to_pixels,
        None if plan.tile is None else plan.tile // cell,
        (cell, 1) if encoding else (1, cell),
        lambda: Stream(context) if streamed and config.is_video else None,
    )


@torch.no_grad()
def encode_whole(model: Autoencoder, video: Tensor, plan: Plan) -> Tensor:
    """A clip that needs no state."""
    return model._to_tokens(_half(model, plan, encoding=True, streamed=False)(model._padded(video)))


@torch.no_grad()
def encode_chunks(model: Autoencoder, chunks: Iterable[Tensor], plan: Plan) -> Iterator[Tensor]:
    config = model.config
    if plan.window is not None:
        for window in regroup(chunks, first=plan.window, step=plan.window):
            yield encode_whole(model, windows.pad(config, window), plan)
        return
    encoder = _half(model, plan, encoding=True, streamed=True)
    step, alone = config.frames_per_token, 1
    for group in regroup(chunks, first=1, step=step, greedy=True):
        frames = group.shape[FRAMES] + (alone - group.shape[FRAMES]) % step  # Only the last group can be short.
        yield model._to_tokens(encoder(pad_clip(group, space=config.spatial_compression, frames=frames)))
        alone = 0


def decode_chunks(
    model: Autoencoder, chunks: Iterable[Tensor], plan: Plan, shape: Shape | None, *, streamed: bool
) -> Iterator[Tensor]:
    """Without `streamed` there must be one chunk."""
    config, dtype = model.config, next(model.decoder.parameters()).dtype
    if shape is not None:
        chunks = _counted(chunks, windows.token_shape(config, shape, plan.window), shape)
    if plan.window is not None:
        size = config.latent_frames(windows.padded_shape(config, Shape(plan.window, 1, 1)).frames)
        chunks, streamed = regroup(chunks, first=size, step=size), False
    decoder = _half(model, plan, encoding=False, streamed=streamed)
    given = 0

    @torch.no_grad()
    def decode(tokens: Tensor) -> Tensor:
        nonlocal given
        pixels = decoder(model._to_codes(tokens).to(dtype))
        frames, height, width = pixels.shape[2:] if shape is None else shape._replace(frames=shape.frames - given)
        if plan.window is None:
            pixels = pixels[:, :, :frames, :height, :width]
        else:
            pixels = windows.crop(pixels, Shape(min(frames, plan.window), height, width))
        given += pixels.shape[2]
        return pixels.contiguous()

    # A loop's variable would hold one chunk of pixels while the next is made.
    yield from map(decode, chunks)


def _counted(chunks: Iterable[Tensor], expected: tuple[int, ...], shape: Shape) -> Iterator[Tensor]:
    """Pass tokens on, and refuse those that cannot have come from a clip of this shape."""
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
