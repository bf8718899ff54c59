"""Where a rank's share of a DTensor lies within the whole tensor."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Box(NamedTuple):
    offset: tuple[int, ...]
    shape: tuple[int, ...]

    def overlap(self, other: Box) -> Box | None:
        starts = tuple(map(max, self.offset, other.offset))
        ends = (min(a + m, b + n) for a, m, b, n in zip(*self, *other, strict=True))
        shape = tuple(end - start for start, end in zip(starts, ends, strict=True))
        return Box(starts, shape) if all(size > 0 for size in shape) else None

    def within(self, outer: Box) -> tuple[slice, ...]:
        """The index of this box in a tensor that holds `outer`."""
        return tuple(slice(a - b, a - b + size) for a, size, b in zip(*self, outer.offset, strict=True))


def whole(shape: tuple[int, ...]) -> Box:
    return Box((0,) * len(shape), shape)


def is_sharded(value: Any) -> bool:
    # Importing DTensor takes most of a second, and none can exist until someone else has.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local_box(like: Any, shape: tuple[int, ...]) -> Box:
    """This rank's share of a tensor of `shape` that is split as DTensor `like` is, in the dimensions that agree."""
    (chunk,) = like.__create_chunk_list__()  # What torch.distributed.checkpoint's planners ask a tensor.
    agree = [size == other for size, other in zip(shape, like.shape, strict=True)]
    return Box(
        tuple(int(chunk.offsets[dim]) if same else 0 for dim, same in enumerate(agree)),
        tuple(int(chunk.sizes[dim]) if same else shape[dim] for dim, same in enumerate(agree)),
    )


def owns(tensor: Any) -> bool:
    """Whether this rank writes its share. Of the ranks that hold the same share, the first does."""
    coordinate = tensor.device_mesh.get_coordinate()
    return coordinate is not None and all(
        at == 0 for at, placement in zip(coordinate, tensor.placements, strict=True) if placement.is_replicate()
    )


def from_local(local: Tensor, like: Any, shape: tuple[int, ...]) -> Tensor:
    """Wrap the share that `local_box` described. No rank talks to another."""
    from torch.distributed.tensor import DTensor, Replicate

    placements = [
        placement if hasattr(placement, "dim") and shape[placement.dim] == like.shape[placement.dim] else Replicate()
        for placement in like.placements
    ]
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(local, like.device_mesh, placements, shape=torch.Size(shape), stride=stride)
