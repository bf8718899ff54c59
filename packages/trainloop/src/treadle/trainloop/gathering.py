"""Putting a sharded tensor together again."""

from typing import TYPE_CHECKING, cast

import torch
import torch.distributed as dist
from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


@torch.no_grad()
def full_tensor(tensor: Tensor) -> Tensor:
    """The whole of a tensor that FSDP has sharded, outside autograd. A plain tensor is returned as it is.

    Every rank must call it. On the CPU, prefer it to the tensor's own `full_tensor()`, which can crash the process:
    gloo's two threads note each finished operation's name in one string without a lock (torch 2.13), and the name of
    that method's gather is long enough to be freed twice. A plain gather's is not.
    """
    if not hasattr(tensor, "full_tensor"):  # Importing DTensor to ask would cost every run most of a second.
        return tensor
    sharded = cast("DTensor", tensor)
    if sharded.device.type != "cpu" or [placement.is_shard(0) for placement in sharded.placements] != [True]:
        return sharded.full_tensor()
    ranks, own = sharded.device_mesh.size(), sharded.to_local()
    rows = -(-len(sharded) // ranks)  # Each rank has this many, until they run out.
    sent, parts = own.new_zeros(rows, *sharded.shape[1:]), own.new_empty(ranks, rows, *sharded.shape[1:])
    sent[: len(own)] = own
    dist.all_gather(list(parts), sent, sharded.device_mesh.get_group())
    return parts.flatten(0, 1)[: len(sharded)]
