import math
from collections.abc import Callable
from fractions import Fraction

import torch
from torch import Tensor


def in_chunks(
    function: Callable[[Tensor], Tensor], x: Tensor, *, size: int, margin: int, fade: int = 0, equal: bool = False
) -> Tensor:
    """Apply `function`, which scales the length of the last axis, to `size` positions at a time.

    Each chunk is given `margin` more positions on either side. If no output depends on an input further away
    than that, the result is that of one whole call. Otherwise `fade` blends each chunk's first outputs, for that
    many input positions, with those of the chunk before. With `equal`, all chunks have one length, margins included.
    """
    length = x.shape[-1]
    if length <= size + 2 * margin:
        return function(x)
    result = None
    for low, start, high in _bounds(length, size, margin, equal):
        chunk = function(x[..., low:high])
        scale = Fraction(chunk.shape[-1], high - low)  # Outputs for each input.
        if result is None:
            result = chunk.new_empty(*chunk.shape[:-1], int(length * scale))
        chunk = chunk[..., int((start - low) * scale) :]
        place = result[..., int(start * scale) : int(high * scale)]
        blended = min(int(fade * scale), place.shape[-1]) if start else 0
        ramp = torch.linspace(0, 1, blended + 2, device=chunk.device, dtype=chunk.dtype)[1:-1]
        place[..., :blended].lerp_(chunk[..., :blended], ramp)
        place[..., blended:] = chunk[..., blended:]
    assert result is not None
    return result


def _bounds(length: int, size: int, margin: int, equal: bool) -> list[tuple[int, int, int]]:
    """Return, for each chunk, where it begins, where its outputs begin to be used, and where it ends."""
    if not equal:
        return [(max(0, start - margin), start, min(length, start + size + margin)) for start in range(0, length, size)]
    inner = length - 2 * margin
    size = math.ceil(inner / math.ceil(inner / size))
    lows = {offset: min(offset, inner - size) for offset in range(0, inner, size)}  # The last one moves back to fit.
    return [(low, offset + margin if offset else 0, low + size + 2 * margin) for offset, low in lows.items()]
