"""The norms of gradients and weights, whether they are whole, sharded, sparse or complex."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from treadle.callbacks.sharding import is_dtensor, local_shard


def parameters_and_gradients(optimizer: Optimizer) -> tuple[list[nn.Parameter], list[Tensor]]:
    """Return the optimizer's parameters that have a gradient, and those gradients. Sparse ones are coalesced."""
    parameters = [each for group in optimizer.param_groups for each in group["params"] if each.grad is not None]
    for parameter in parameters:
        if parameter.grad.is_sparse:
            parameter.grad = parameter.grad.coalesce()
    return parameters, [parameter.grad for parameter in parameters]


def local_elements(tensor: Tensor) -> Tensor:
    """Return this rank's elements as a dense tensor that shares their memory. A complex number counts as two."""
    shard = local_shard(tensor)
    dense = shard.values() if shard.is_sparse else shard
    return torch.view_as_real(dense) if dense.is_complex() else dense


@torch.no_grad()
def norms(tensors: Sequence[Any], order: float, device: torch.device) -> Tensor:
    """Return the norm of each whole tensor, as [len(tensors)] in float32 or wider, without waiting for the device.

    Shards are combined with one message for all tensors that are split alike, so every rank must call it.
    """
    groups: dict[Any, list[int]] = defaultdict(list)
    for index, tensor in enumerate(tensors):
        layout = (tensor.device_mesh, tensor.placements) if is_dtensor(tensor) else None
        groups[tensor.device, tensor.dtype, layout].append(index)

    by_index: dict[int, Tensor] = {}
    for (_, dtype, layout), indices in groups.items():
        parts = [local_elements(tensors[index]) for index in indices]
        parts = [part if part.numel() else part.new_zeros(1) for part in parts]  # A rank's shard may be empty.
        wide = torch.promote_types(dtype.to_real(), torch.float32)
        stacked = torch.stack(torch._foreach_norm(parts, order, dtype=wide)).to(device)
        if layout is not None:
            stacked = _combine_shard_norms(stacked, order, *layout)
        if len(groups) == 1:  # The usual case, in which the norms are in order already.
            return stacked
        by_index.update(zip(indices, stacked, strict=True))
    return torch.stack([by_index[index] for index in range(len(tensors))])


def _combine_shard_norms(own: Tensor, order: float, mesh: Any, placements: Sequence[Any]) -> Tensor:
    if order == math.inf:
        # A maximum between ranks may drop a NaN, but keeps an infinity.
        total, operation = own.nan_to_num(math.inf, math.inf), dist.ReduceOp.MAX
    else:
        total, operation = own**order, dist.ReduceOp.SUM
    for dimension, placement in enumerate(placements):
        if not placement.is_replicate():
            dist.all_reduce(total, operation, mesh.get_group(dimension))
    return total if order == math.inf else total ** (1 / order)
