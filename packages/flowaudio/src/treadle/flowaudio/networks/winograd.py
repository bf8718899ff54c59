"""Wide convolutions with half the multiplications, for inference on x86 CPUs (Lavin and Gray, arXiv 1509.09308).

Four outputs of a filter of r ≤ 4 taps are a product of polynomials, which is fixed by its values at r + 3 points:
r + 3 multiplications instead of 4r. A longer filter is a sum of 4-tap ones, each a whole tile of four further on.
Between the two small transforms, what is left is therefore one grouped convolution over tiles, with a group per
point. The result differs from the plain one by about 2e-6 of its largest value.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_TILE = 4
_POINTS = (0.0, 1.0, -1.0, 2.0, -0.5, 0.5)  # And infinity. Small and reciprocal ones keep the rounding low.
_MIN_CHANNELS = 128  # With fewer, the transforms cost what the multiplications save.


def pays_off(conv: nn.Conv1d) -> bool:
    """Whether a `WinogradConv` can stand in for `conv` here and now, and would be faster."""
    return (
        min(conv.in_channels, conv.out_channels) >= _MIN_CHANNELS
        and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
        and (conv.weight.device.type, conv.weight.dtype) == ("cpu", torch.float32)
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    )


def is_supported() -> bool:
    """Try a `WinogradConv` against the plain one: it uses private operators, which a torch build may lack or change."""
    generator = torch.Generator().manual_seed(0)
    conv = nn.Conv1d(16, 16, 7, padding=3, bias=False, device="meta")
    weight, x = torch.randn(2, 16, 16, 7, generator=generator, dtype=torch.float32, device="cpu")
    conv.weight = nn.Parameter(weight, requires_grad=False)
    try:
        return torch.allclose(WinogradConv(conv)(x.mT), conv(x).mT, rtol=0, atol=1e-3)
    except (AttributeError, RuntimeError, TypeError):
        return False


def _powers(points: int, terms: int) -> Tensor:
    """The matrix that evaluates a polynomial of `terms` coefficients. At infinity, that is taking the last one."""
    finite = torch.tensor(_POINTS[: points - 1], dtype=torch.float64)[:, None] ** torch.arange(terms)
    return torch.cat([finite, torch.eye(terms, dtype=torch.float64)[-1:]])


class WinogradConv(nn.Module):
    """A length-keeping, undilated `nn.Conv1d` with its weights as they are now, on (batch, length, channels).

    It holds a transformed copy of the weights, about twice their size, in the layout of oneDNN's kernels.
    """

    def __init__(self, conv: nn.Conv1d):
        super().__init__()
        outputs, inputs, self.kernel = conv.weight.shape
        taps = min(self.kernel, _TILE)
        self.sections = -(-self.kernel // taps)
        self.points = _TILE + taps - 1
        self.bias = None if conv.bias is None else conv.bias.detach()
        self.to_points = torch.linalg.inv(_powers(self.points, self.points)).T.float().contiguous()
        self.from_points = _powers(self.points, _TILE).T.float().contiguous()
        weight = conv.weight.detach()
        if short := self.sections * taps - self.kernel:
            weight = F.pad(weight, (0, short))
        weight = _powers(self.points, taps).float() @ weight.reshape(-1, taps).T
        self.filters = weight.view(self.points * outputs, inputs, 1, self.sections)

    def forward(self, x: Tensor) -> Tensor:
        batch, length, channels = x.shape
        tiles, left = -(-length // _TILE), self.kernel // 2
        read = _TILE * (tiles + self.sections - 2) + self.points
        windows = F.pad(x, (0, 0, left, read - left - length)).unfold(1, self.points, _TILE).mT
        values = _each(self.to_points, windows).view(batch, 1, -1, self.points * channels)
        products = self._multiplied(values.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        y = _each(self.from_points, products.unflatten(3, (self.points, -1))).view(batch, _TILE * tiles, -1)
        return y[:, :length] if self.bias is None else y[:, :length] + self.bias

    def _multiplied(self, values: Tensor) -> Tensor:
        # torch's public convolution lays the filters out anew on every call, which costs as much as is saved here.
        # These are the two operators that its compiler uses instead. The best layout depends on the input's shape.
        settings = ([0, 0], [1, 1], [1, 1], self.points)  # Padding, stride, dilation and groups.
        if not self.filters.is_mkldnn:
            self.filters = torch.ops.mkldnn._reorder_convolution_weight(self.filters, *settings, list(values.shape))
        out: Tensor = torch.ops.mkldnn._convolution_pointwise(values, self.filters, None, *settings, "none", [], "")
        return out


def _each(matrix: Tensor, stacks: Tensor) -> Tensor:
    """`matrix @ stacks`, flattened to three axes, without the transposed copy that `matmul` would make."""
    stacks = stacks.flatten(0, -3)
    return torch.bmm(matrix.expand(len(stacks), -1, -1), stacks)
