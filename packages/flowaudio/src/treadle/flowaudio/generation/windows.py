"""Laying overlapping windows over a sound that is too long to make at once. Everything is counted in latents."""

from collections.abc import Iterable
from typing import NamedTuple


class Window(NamedTuple):
    """One stretch that the network sees, from `start` on. It makes the latents from `new_start` to `new_stop`."""

    start: int
    new_start: int
    new_stop: int


def plan_windows(total: int, new: range, *, length: int, overlap: int, cuts: Iterable[int] = ()) -> list[Window]:
    """Return windows of `length` that make the `new` latents of a sound of `total`, and all lie inside that sound.

    Each window starts with at least `overlap` finished latents, where there are that many. If finished latents
    follow `new`, the last window sees some of those too.
    No window's new latents cross one of `cuts`.
    """
    cuts = sorted(cuts)
    context = min(overlap, (length - 1) // 2)
    windows: list[Window] = []
    position = new.start
    while position < new.stop:
        left = new.stop - position
        closing = new.stop < total and left <= length - 2 * context
        start = position - ((length - left) // 2 if closing else overlap)
        start = min(max(start, windows[-1].start if windows else 0), total - length)
        stop = min(new.stop, start + length, *(cut for cut in cuts if cut > position))
        if stop == new.stop and start + length < min(total, stop + context):
            stop = position + left // 2
        windows.append(Window(start, position, stop))
        position = stop
    return windows
