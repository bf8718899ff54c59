"""Running a clip through the network: whole or as a stream, in one piece or in windows and tiles."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from treadle.videotokenizer.networks.config import NetworkConfig
from treadle.videotokenizer.networks.interface import Half, Network, StreamState, is_first_chunk
from treadle.videotokenizer.tokens import padding
from treadle.videotokenizer.tokens.chunks import FRAMES, join, passes, regroup
from treadle.videotokenizer.tokens.padding import ClipShape
from treadle.videotokenizer.tokens.tiles import RunHalf, TiledCoder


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


def encode_whole(
    network: Network, video: Tensor, options: CodingOptions, *, grad: bool = False, moments: bool = False
) -> Tensor:
    """Return the latents of a clip, before any quantizer, from passes that keep no state.

    Args:
        grad: Keep gradients, unless the caller has turned them off.
        moments: Return a VAE's log variances too, after its means.
    """
    config, encoder = network.config, _encoder(network, options, streamed=False, moments=moments)
    with torch.set_grad_enabled(grad and torch.is_grad_enabled()):
        if options.window is None:
            return encoder(padding.pad_clip(config, video))
        return join(encoder(padding.pad_window(config, window)) for window in video.split(options.window, FRAMES))


@torch.no_grad()
def encode_chunks(
    network: Network, chunks: Iterable[Tensor], options: CodingOptions, *, moments: bool = False
) -> Iterator[Tensor]:
    """Yield the latents of a clip that arrives in chunks, as `encode_whole` gives them."""
    if options.window is not None:
        for window in regroup(chunks, first=options.window, step=options.window):
            yield encode_whole(network, window, options, moments=moments)
        return
    encoder = _encoder(network, options, streamed=True, moments=moments)
    for index, frames in enumerate(regroup(chunks, first=1, step=network.config.frames_per_token, greedy=True)):
        yield encoder(padding.pad_clip(network.config, frames, first_chunk=index == 0))


def decode_chunks(
    network: Network,
    chunks: Iterable[Tensor],
    options: CodingOptions,
    shape: ClipShape | None,
    *,
    streamed: bool,
    grad: bool = False,
) -> Iterator[Tensor]:
    """Yield the pixels for a clip's tokens, cropped to `shape`. Without `streamed`, the one chunk is the whole clip."""
    config, window = network.config, options.window
    dtype = next(network.get_submodule("decoder").parameters()).dtype
    if shape is not None:
        chunks = _checked_against(shape, padding.token_shape(config, shape, window), chunks)
    if window is not None:
        size = config.latent_frames(padding.padded_window(config, ClipShape(window, 1, 1)).frames)
        chunks = regroup(chunks, first=size, step=size)
    decoder = _coder(network, "decoder", network._decode, options, streamed=streamed and window is None)
    done = 0

    def decode(tokens: Tensor) -> Tensor:
        nonlocal done
        with torch.set_grad_enabled(grad and torch.is_grad_enabled()):
            pixels = decoder(network._to_codes(tokens).to(dtype))
        frames, height, width = pixels.shape[2:] if shape is None else shape._replace(frames=shape.frames - done)
        if window is None:
            pixels = pixels[:, :, :frames, :height, :width]
        else:
            pixels = padding.crop_window(pixels, ClipShape(min(frames, window), height, width))
        done += pixels.shape[2]
        return pixels.contiguous()

    # A loop's variable would hold one chunk of pixels while the next is made.
    yield from map(decode, chunks)


def _encoder(network: Network, options: CodingOptions, *, streamed: bool, moments: bool) -> TiledCoder:
    return _coder(network, "encoder", network._encode if moments else network._to_latents, options, streamed=streamed)


def _coder(network: Network, half: Half, run: RunHalf, options: CodingOptions, *, streamed: bool) -> TiledCoder:
    config, cell = network.config, network.config.spatial_compression
    context = None if options.context_frames is None else config.latent_frames(options.context_frames)
    tile = None if options.tile is None else options.tile // cell
    scales = (cell, 1) if half == "encoder" else (1, cell)
    run = partial(_in_passes, network, half, run)
    return TiledCoder(run, tile, scales, lambda: StreamState(context) if streamed and config.is_video else None)


def _in_passes(network: Network, half: Half, run: RunHalf, x: Tensor, stream: StreamState | None) -> Tensor:
    """Run a chunk through a half, as a stream of its own if it has more pixels than the network takes at a time.

    The model's `forward` never does this: under FSDP, all ranks must call each block equally often.
    """
    if network._pass_pixels is None or torch.is_grad_enabled():
        return run(x, stream)
    time, cell = network.config.frames_per_token, network.config.spatial_compression
    frame_pixels = x[:, 0, 0].numel() * (1 if half == "encoder" else cell**2)
    step = max(1, network._pass_pixels // (time * frame_pixels)) * (time if half == "encoder" else 1)
    parts = list(passes(x, step, first_chunk=is_first_chunk(stream)))
    if len(parts) == 1:
        return run(x, stream)
    stream, outputs = stream or StreamState(), []
    for part in parts:
        outputs.append(run(part, stream))
        stream.started = True
    return join(outputs)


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
