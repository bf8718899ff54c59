"""Swapping a network's wide layers for faster ones, which prepare their weights once for all steps of a solver."""

import copy
from collections.abc import Iterable
from itertools import accumulate
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.flowaudio.kernels.switch import use_tuned_kernels
from treadle.flowaudio.kernels.winograd import WinogradConv

_MAX_BYTES = 2 << 30  # Of prepared weights. Layers past this budget stay plain.
_MIN_ROWS = 16  # With fewer, a product's time goes into reading the weights, in any layout.

Network = TypeVar("Network", bound=nn.Module)


def with_prepared_layers(network: Network, layers: Iterable[nn.Conv1d | nn.Linear]) -> Network:
    """Return a copy of `network` in which those of `layers` that gain from it are `WinogradConv`s or `PackedLinear`s.

    The copy shares the network's tensors. If no layer gains, the network itself is returned.
    """
    wide = [layer for layer in layers if use_tuned_kernels("prepared", layer.weight)]
    if not wide or not _operators_work():
        return network
    wide.sort(key=lambda layer: isinstance(layer, nn.Linear))  # Convolutions gain more, so they have the budget first.
    sizes = accumulate(layer.weight.nbytes * (1 if isinstance(layer, nn.Linear) else 2) for layer in wide)
    swapped = {id(layer): _prepared(layer) for layer, size in zip(wide, sizes, strict=True) if size <= _MAX_BYTES}
    shared = {id(tensor): tensor for tensor in (*network.parameters(), *network.buffers())}
    return copy.deepcopy(network, {**shared, **swapped})


def _prepared(layer: nn.Conv1d | nn.Linear) -> nn.Module:
    return PackedLinear(layer) if isinstance(layer, nn.Linear) else WinogradConv(layer)


def _operators_work() -> bool:
    """Return whether both layers are correct here. A torch build may lack or change its private operators."""
    generator = torch.Generator().manual_seed(0)
    weight, x = torch.randn(2, 16, 16, 7, generator=generator, dtype=torch.float32, device="cpu")
    conv, linear = nn.Conv1d(16, 16, 7, padding=3, bias=False, device="meta"), nn.Linear(7, 16, False, device="meta")
    conv.weight, linear.weight = (nn.Parameter(each, requires_grad=False) for each in (weight, weight[0]))
    try:
        pairs = (WinogradConv(conv)(x.mT), conv(x).mT), (PackedLinear(linear)(x), linear(x))
    except (AttributeError, RuntimeError, TypeError):
        return False
    return all(torch.allclose(fast, plain, rtol=0, atol=1e-3) for fast, plain in pairs)


class PackedLinear(nn.Module):
    """A stand-in for `nn.Linear` that multiplies with oneDNN. torch uses MKL, which is half as fast on AMD's CPUs."""

    def __init__(self, linear: nn.Linear):
        super().__init__()
        self.weight = linear.weight.detach()
        self.bias = None if linear.bias is None else linear.bias.detach()
        self.packed: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        if (rows := x.shape[:-1].numel()) < _MIN_ROWS:
            return F.linear(x, self.weight, self.bias)
        if self.packed is None:
            self.packed = torch.ops.mkldnn._reorder_linear_weight(self.weight, rows)
        out: Tensor = torch.ops.mkldnn._linear_pointwise(x, self.packed, self.bias, "none", [], "")
        return out
