"""Elementwise steps that reuse memory where they can."""

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.videotokenizer.kernels.memory import also_in_graphs, empty
from treadle.videotokenizer.kernels.switch import reuses_memory


def activate(x: Tensor) -> Tensor:
    """Apply SiLU, in place if gradients are off: on a CPU, new memory costs more than the arithmetic."""
    return F.silu(x, inplace=not torch.is_grad_enabled())


def add_skip(x: Tensor, skip: Tensor) -> Tensor:
    """Add a skip connection to x, in place if gradients are off."""
    if torch.compiler.is_compiling() and reuses_memory(x) and x.dtype == skip.dtype:
        return _sum(x, skip)
    return x + skip if torch.is_grad_enabled() or x.dtype != skip.dtype else x.add_(skip)


def kept(x: Tensor) -> Tensor:
    """Return a copy of a few frames, for a stream to keep. A view would keep their whole chunk alive."""
    return _copy(x, True) if reuses_memory(x) else x.clone()


def doubled(x: Tensor, *dims: int) -> Tensor:
    """Repeat each element twice along each of `dims`, given in falling order, with one copy."""
    shape = list(x.shape)
    for dim in dims:
        x = x.unsqueeze(dim + 1)
        x = x.expand(*x.shape[: dim + 1], 2, *x.shape[dim + 2 :])
        shape[dim] = shape[dim] * 2
    return _copy(x, False).view(shape) if reuses_memory(x) else x.reshape(shape)


@also_in_graphs
def _copy(x: Tensor, lasting: bool) -> Tensor:
    return empty(*x.shape, lasting=lasting).copy_(x)


@also_in_graphs
def _sum(x: Tensor, y: Tensor) -> Tensor:
    return torch.add(x, y, out=empty(*x.shape))
