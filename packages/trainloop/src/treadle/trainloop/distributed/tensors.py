"""Tensors that cross ranks: summing them precisely, broadcasting them, and gathering their shards."""

import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, TypeGuard

import torch
import torch.distributed as dist
from torch import Tensor
from torch._utils import _take_tensors

from treadle.trainloop.distributed.devices import moved_to, widest_float
from treadle.trainloop.distributed.launcher import has_joined
from treadle.trainloop.distributed.ranks import Ranks

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

_BROADCAST_BYTES = 2**26


def widen(value: Tensor) -> Tensor:
    """Detach a tensor, and convert it to the type to sum in."""
    return value.detach().to(widest_float(value.device))


def widen_on(value: Tensor, device: torch.device) -> Tensor:
    """Detach a tensor, and move it to `device` in the type to sum in there."""
    return moved_to(value.detach(), device, widest_float(device))


def mean_over_ranks(scalars: Sequence[Tensor], ranks: Ranks) -> Sequence[Tensor]:
    """Return each scalar's mean over all ranks, in one message and without waiting for the device."""
    if ranks.world_size == 1 or not scalars:
        return scalars
    stacked = torch.stack([widen_on(each, ranks.device).reshape(()) for each in scalars])
    dist.all_reduce(stacked)
    return list(stacked / ranks.world_size)


@torch.no_grad()
def broadcast(tensors: Iterable[Tensor]) -> None:
    """Overwrite the tensors with rank 0's, in few messages. Those that are sharded or have no memory are left out."""
    tensors = [each for each in tensors if not (is_dtensor(each) or each.is_meta)] if has_joined() else []
    for group in _take_tensors(tensors, _BROADCAST_BYTES):  # Each group has one dtype.
        flat = torch.cat([tensor.flatten() for tensor in group])
        dist.broadcast(flat.view(torch.uint8), 0)
        for tensor, part in zip(group, flat.split([tensor.numel() for tensor in group]), strict=True):
            tensor.copy_(part.view(tensor.shape))


def is_dtensor(tensor: Tensor) -> "TypeGuard[DTensor]":
    """Tell whether a tensor is sharded. Importing DTensor takes most of a second, and none exists until it is."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local_shard(tensor: Tensor) -> Tensor:
    """Return this rank's shard of a sharded tensor, and any other tensor as it is."""
    return tensor.to_local() if is_dtensor(tensor) else tensor


def sharded_like(tensor: Tensor, like: Tensor) -> Tensor:
    """Split a whole tensor, which every rank has, as `like` is split. Any other is returned as it is."""
    if is_dtensor(tensor) or not is_dtensor(like):
        return tensor
    from torch.distributed.tensor import DTensor

    shard = tensor[own_part(like)].to(like.device, copy=True).contiguous()
    return DTensor.from_local(shard, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())


@torch.no_grad()
def full_tensor(tensor: Tensor) -> Tensor:
    """Return the whole of a sharded tensor, outside autograd. A plain tensor is returned as it is.

    Every rank must call it. On the CPU, use it in place of the DTensor's own `full_tensor()`, which occasionally
    crashes the process through a race in torch's gloo backend.
    """
    if not is_dtensor(tensor):
        return tensor
    if tensor.device.type != "cpu" or any(placement.is_partial() for placement in tensor.placements):
        return tensor.full_tensor()
    # gloo's two threads note each finished operation's name in one string without a lock (torch 2.13). The name of
    # the gather in `DTensor.full_tensor` is long enough to be freed twice, and an all-reduce's is not.
    # So each rank puts its shard in its place among zeros. Adding those up as bytes keeps every bit.
    whole = torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")
    whole[own_part(tensor)] = tensor.to_local()
    for dimension, placement in enumerate(tensor.placements):
        if not placement.is_replicate():
            dist.all_reduce(bytes_of(whole), group=tensor.device_mesh.get_group(dimension))
    return whole


def own_part(tensor: Tensor) -> tuple[slice, ...]:
    """Return the index of this rank's shard in the whole tensor."""
    if not is_dtensor(tensor):
        return (slice(None),) * tensor.ndim
    (chunk,) = tensor.__create_chunk_list__()  # What torch.distributed.checkpoint asks a tensor.
    return tuple(slice(start, start + size) for start, size in zip(chunk.offsets, tensor.to_local().shape, strict=True))


def bytes_of(tensor: Tensor) -> Tensor:
    """Return a dense tensor's bytes in one row. They share its memory if it is contiguous."""
    return tensor.detach().contiguous().view(-1).view(torch.uint8)
