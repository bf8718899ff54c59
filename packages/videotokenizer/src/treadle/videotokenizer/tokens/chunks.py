"""Regrouping a stream of tensors along the frame axis."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

FRAMES = -3  # The frame axis, in pixels and in all kinds of tokens.


def regroup(chunks: Iterable[Tensor], *, first: int, step: int, greedy: bool = False) -> Iterator[Tensor]:
    """Yield `first` frames, then `step` at a time, then whatever is left.

    With `greedy`, a group also takes every further `step` frames that have arrived.
    """
    waiting: list[Tensor] = []
    count, needed = 0, first
    for chunk in chunks:
        count += chunk.shape[FRAMES]
        if count >= needed:
            chunk = join([*waiting, chunk])
            waiting = []
        while count >= needed:
            size = count - (count - needed) % step if greedy else needed
            group, chunk = chunk.split([size, count - size], FRAMES)
            count, needed = count - size, step
            yield group
        if chunk.shape[FRAMES]:
            waiting.append(chunk.clone())  # The caller may refill its buffer.
    if waiting:
        yield join(waiting)


def passes(clip: Tensor, step: int, *, first_chunk: bool = True) -> Iterator[Tensor]:
    """Yield views of `step` frames at a time. At a clip's start, the first also has the frame that is coded alone."""
    first = step + first_chunk
    yield clip[..., :first, :, :]
    for start in range(first, clip.shape[FRAMES], step):
        yield clip[..., start : start + step, :, :]


def join(chunks: Iterable[Tensor]) -> Tensor:
    """Concatenate along the frame axis, with no copy of a single chunk."""
    parts = list(chunks)
    return parts[0] if len(parts) == 1 else torch.cat(parts, FRAMES)
