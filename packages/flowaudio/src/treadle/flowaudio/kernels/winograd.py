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


def _evaluation_matrix(points: int, terms: int) -> Tensor:
    """Return the matrix that evaluates a polynomial at the points. At infinity, that takes its last coefficient."""
    finite = torch.tensor(_POINTS[: points - 1], dtype=torch.float64)[:, None] ** torch.arange(terms)
    return torch.cat([finite, torch.eye(terms, dtype=torch.float64)[-1:]])


class WinogradConv(nn.Module):
    """A faster stand-in for an undilated `nn.Conv1d` that keeps the length. It takes (batch, length, channels).

    Its first call makes a transformed copy of the weights, about twice their size, in oneDNN's layout.
    """

    def __init__(self, conv: nn.Conv1d):
        super().__init__()
        self.weight, self.kernel = conv.weight.detach(), conv.weight.shape[2]
        self.taps = min(self.kernel, _TILE)
        self.sections = -(-self.kernel // self.taps)
        self.points = _TILE + self.taps - 1
        self.bias = None if conv.bias is None else conv.bias.detach()
        self.to_points = torch.linalg.inv(_evaluation_matrix(self.points, self.points)).T.float().contiguous()
        self.from_points = _evaluation_matrix(self.points, _TILE).T.float().contiguous()
        self.filters: Tensor | None = None

    def _transformed_weight(self) -> Tensor:
        weight = self.weight
        if short := self.sections * self.taps - self.kernel:
            weight = F.pad(weight, (0, short))
        weight = _evaluation_matrix(self.points, self.taps).float() @ weight.reshape(-1, self.taps).T
        return weight.view(-1, self.weight.shape[1], 1, self.sections)

    def forward(self, x: Tensor) -> Tensor:
        batch, length, channels = x.shape
        tiles, left = -(-length // _TILE), self.kernel // 2
        read = _TILE * (tiles + self.sections - 2) + self.points
        tile_inputs = F.pad(x, (0, 0, left, read - left - length)).unfold(1, self.points, _TILE).mT
        values = _matmul_each(self.to_points, tile_inputs).view(batch, 1, -1, self.points * channels)
        products = self._convolve_tiles(values.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        y = _matmul_each(self.from_points, products.unflatten(3, (self.points, -1))).view(batch, _TILE * tiles, -1)
        return y[:, :length] if self.bias is None else y[:, :length] + self.bias

    def _convolve_tiles(self, values: Tensor) -> Tensor:
        # torch's public convolution lays the filters out anew on every call, which costs as much as is saved here.
        # These are the two operators that its compiler uses instead. The best layout depends on the input's shape.
        settings = ([0, 0], [1, 1], [1, 1], self.points)  # Padding, stride, dilation and groups.
        if self.filters is None:
            weight = self._transformed_weight()
            self.filters = torch.ops.mkldnn._reorder_convolution_weight(weight, *settings, list(values.shape))
        out: Tensor = torch.ops.mkldnn._convolution_pointwise(values, self.filters, None, *settings, "none", [], "")
        return out


def _matmul_each(matrix: Tensor, stacks: Tensor) -> Tensor:
    """Return `matrix @ stacks`, flattened to three axes, without the transposed copy that `matmul` would make."""
    stacks = stacks.flatten(0, -3)
    return torch.bmm(matrix.expand(len(stacks), -1, -1), stacks)
