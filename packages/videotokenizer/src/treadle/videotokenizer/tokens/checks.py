"""Refusing pixels, tokens and shapes that a model cannot take, with a message that says what it takes."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from torch import Tensor

from treadle.videotokenizer.networks.config import NetworkConfig
from treadle.videotokenizer.tokens.chunks import FRAMES
from treadle.videotokenizer.tokens.padding import ClipShape


def checked_pixels(video: Tensor) -> Tensor:
    if video.ndim != 5 or video.shape[1] != 3:
        raise ValueError(f"Pixels must be (batch, 3, frames, height, width), not {tuple(video.shape)}.")
    if not video.is_floating_point():
        raise ValueError(f"Pixels must be floats in [-1, 1], not {video.dtype}. For 8 bits, use x / 127.5 - 1.")
    return video


def checked_tokens(config: NetworkConfig, tokens: Tensor) -> Tensor:
    """Return tokens that have a frame axis and suit the model. Indices come back as int64."""
    lead, vocabulary = config.token_shape(1, 1, 1)[:FRAMES], config.vocabulary_size
    if tokens.is_floating_point() == config.is_discrete:
        kind = "integer indices" if config.is_discrete else "floating-point latents"
        raise ValueError(f"This model decodes {kind}, not {tokens.dtype}.")
    if tokens.ndim != len(lead) + 4 or tokens.shape[1:FRAMES] != lead:
        layout = ", ".join(map(str, ("batch", *lead, "frames", "height", "width")))
        raise ValueError(f"This model's tokens are ({layout}), not {tuple(tokens.shape)}.")
    if vocabulary is not None and tokens.numel():
        tokens = tokens.long()  # Indices are often stored as uint16, which has few operations.
        if not 0 <= (low := int(tokens.min())) <= (high := int(tokens.max())) < vocabulary:
            raise ValueError(f"This model's indices are 0 to {vocabulary - 1}, but these span {low} to {high}.")
    return tokens


def are_of_stills(config: NetworkConfig, tokens: Tensor) -> bool:
    """Tell whether a batch of tokens has no frame axis."""
    return tokens.ndim == len(config.token_shape(1, 1, 1))


def not_empty(clip: Tensor) -> Tensor:
    if not clip.numel():
        raise ValueError(f"The input is empty: its shape is {tuple(clip.shape)}.")
    return clip


def checked_chunks(chunks: Iterable[Tensor], check: Callable[[Tensor], Tensor]) -> Iterator[Tensor]:
    """Check each chunk, and that only its length differs from the first's. Chunks without frames are dropped."""
    first = None
    for chunk in map(check, chunks):
        size = (chunk.shape[0], *chunk.shape[-2:])
        if size != (first := first or size):
            raise ValueError(f"The stream began with (batch, height, width) {first}, but a chunk has {size}.")
        if chunk.shape[FRAMES]:
            yield not_empty(chunk)


def checked_shape(shape: Sequence[int] | None) -> ClipShape | None:
    if shape is not None and (len(shape) < 3 or not all(1 <= size < 2**63 for size in shape)):
        raise ValueError(f"shape must end in (frames, height, width), each 1 or more, not {tuple(shape)}.")
    return None if shape is None else ClipShape(*shape[FRAMES:])
