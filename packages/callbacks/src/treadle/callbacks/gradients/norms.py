"""Arithmetic that is the same for whole and for sharded tensors."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer


def is_sharded(tensor: Tensor) -> bool:
    # Importing DTensor to ask would cost every run most of a second.
    return hasattr(tensor, "to_local")


def local(tensor: Any) -> Tensor:
    """This rank's part, sharing its memory."""
    part: Tensor = tensor.to_local() if is_sharded(tensor) else tensor
    return part


def with_gradients(optimizer: Optimizer) -> tuple[list[nn.Parameter], list[Tensor]]:
    """The optimizer's parameters that have a gradient, and those gradients. Sparse ones are coalesced first."""
    parameters = [each for group in optimizer.param_groups for each in group["params"] if each.grad is not None]
    for parameter in parameters:
        if parameter.grad.is_sparse:
            parameter.grad = parameter.grad.coalesce()
    return parameters, [parameter.grad for parameter in parameters]


def elements(tensor: Tensor) -> Tensor:
    """This rank's elements as a dense, real tensor that shares their memory."""
    part = local(tensor)
    part = part.values() if part.is_sparse else part
    return torch.view_as_real(part) if part.is_complex() else part


@torch.no_grad()
def norms(tensors: Sequence[Any], order: float, device: torch.device) -> Tensor:
    """The norm of each whole tensor, as [len(tensors)] in float32 or wider. It does not wait for the device.

    Shards are combined with one message for all tensors that are split alike, so every rank must call it.
    """
    groups: dict[Any, list[int]] = defaultdict(list)
    for index, tensor in enumerate(tensors):
        layout = (tensor.device_mesh, tensor.placements) if is_sharded(tensor) else None
        groups[tensor.device, tensor.dtype, layout].append(index)

    found: dict[int, Tensor] = {}
    for (_, dtype, layout), indices in groups.items():
        parts = [elements(tensors[index]) for index in indices]
        parts = [part if part.numel() else part.new_zeros(1) for part in parts]  # A rank's shard may be empty.
        wide = torch.promote_types(dtype.to_real(), torch.float32)
        stacked = torch.stack(torch._foreach_norm(parts, order, dtype=wide)).to(device)
        if layout is not None:
            stacked = _over_shards(stacked, order, *layout)
        if len(groups) == 1:
            return stacked
        found.update(zip(indices, stacked, strict=True))
    return torch.stack([found[index] for index in range(len(tensors))])


def _over_shards(own: Tensor, order: float, mesh: Any, placements: Sequence[Any]) -> Tensor:
    if order == math.inf:
        # A maximum between ranks may drop a NaN, but keeps an infinity.
        total, operation = own.nan_to_num(math.inf, math.inf), dist.ReduceOp.MAX
    else:
        total, operation = own**order, dist.ReduceOp.SUM
    for dimension, placement in enumerate(placements):
        if not placement.is_replicate():
            dist.all_reduce(total, operation, mesh.get_group(dimension))
    return total if order == math.inf else total ** (1 / order)
