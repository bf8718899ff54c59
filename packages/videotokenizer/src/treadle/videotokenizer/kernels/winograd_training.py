"""The convolutions of `winograd` for training, with both gradients from as few products as the output.

A scheme is three small matrices. With d the inputs that one tile reads and w the kernel's taps, the tile's outputs are

    collect @ ((kernel @ w) * (spread @ d))

where * is a matrix product over channels. That is linear in d and in w, so each gradient is the same formula read
backwards. Whole layers are transformed at once, which is too much memory for coding but little beside the activations
that training keeps.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.videotokenizer.kernels.memory import fresh
from treadle.videotokenizer.kernels.transforms import KERNEL_TRANSFORM

# Kernels are transformed for at least this many output channels at a time.
MIN_BLOCK = 32


class _Scheme(NamedTuple):
    """The matrices that make a `tile` of outputs from a `patch` of inputs. Both sizes are (rows, columns)."""

    patch: tuple[int, int]
    tile: tuple[int, int]
    spread: Tensor
    kernel: Tensor
    collect: Tensor


def _scheme_over_rows(*matrices: list[list[float]]) -> _Scheme:
    spread, kernel, collect = (torch.tensor(rows, dtype=torch.float32, device="cpu") for rows in matrices)
    return _Scheme((spread.shape[1], 1), (len(collect), 1), spread, kernel, collect)


with torch.inference_mode(False):  # Or a first import in that mode would make tensors that autograd cannot keep.
    _FOUR_FRAMES = _scheme_over_rows(
        [
            [4, 0, -5, 0, 1, 0],
            [0, -4, -4, 1, 1, 0],
            [0, 4, -4, -1, 1, 0],
            [0, -2, -1, 2, 1, 0],
            [0, 2, -1, -2, 1, 0],
            [0, 4, 0, -5, 0, 1],
        ],
        KERNEL_TRANSFORM,
        [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]],
    )
    _FOUR_BY_FOUR = _Scheme((6, 6), (4, 4), *(torch.kron(matrix, matrix) for matrix in _FOUR_FRAMES[2:]))
    # A clip starts with copies of its first frame. So every output is the sum of the taps times that frame, plus taps
    # times the later frames' differences from it: 1, 2 and 4 products in place of 3, 6 and 9.
    _FIRST_FRAMES = {
        1: _scheme_over_rows([[1]], [[1, 1, 1]], [[1]]),
        2: _scheme_over_rows([[1, 0], [-1, 1]], [[1, 1, 1], [0, 0, 1]], [[1, 0], [1, 1]]),
        3: _scheme_over_rows(
            [[1, 0, 0], [-1, 1, 0], [-1, 1, 0], [-1, 0, 1]],
            [[1, 1, 1], [0, 0, 1], [0, 1, 0], [0, 0, 1]],
            [[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 1]],
        ),
    }


def convolve_frames(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Convolve x (frames, height, width, inputs), padded with zeros, with weight (outputs, inputs, 3, 3)."""
    height, width = x.shape[1:3]
    padded = F.pad(x, (0, 0, 1, 1 + -width % 4, 1, 1 + -height % 4))
    return _convolve(padded, weight.flatten(2), bias, _FOUR_BY_FOUR)[:, :height, :width].contiguous()


def convolve_time(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Convolve a whole clip x (batch, frames, positions, channels) causally with weight (outputs, inputs, 3)."""
    first = x.shape[1] % 4
    parts = [_convolve(x[:, :first], weight, bias, _FIRST_FRAMES[first])] if first else []
    if x.shape[1] > first:
        padded = torch.cat([x[:, :1], x[:, :1], x], dim=1)
        parts.append(_convolve(padded[:, first:], weight, bias, _FOUR_FRAMES))
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, scheme: _Scheme) -> Tensor:
    y: Tensor = _Convolve.apply(x, weight, scheme)  # type: ignore[no-untyped-call,unused-ignore]
    return y if bias is None else y.add_(bias)


class _Convolve(torch.autograd.Function):
    """Convolves pictures (count, rows, columns, inputs) of whole patches with a weight (outputs, inputs, taps)."""

    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")  # type: ignore[attr-defined,untyped-decorator,unused-ignore]
    def forward(ctx: Any, x: Tensor, weight: Tensor, scheme: _Scheme) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.scheme = scheme
        factors = _gather(x, scheme.spread, scheme.patch, scheme.tile)
        products = [factors @ kernels.mT for _, kernels in _kernels(weight, scheme, factors.shape[1])]
        rows, columns = (x.shape[1 + axis] - scheme.patch[axis] + scheme.tile[axis] for axis in (0, 1))
        y = x.new_zeros(len(x), rows, columns, len(weight))
        joined = products[0] if len(products) == 1 else torch.cat(products, dim=2)
        return _scatter(y, joined, scheme.collect, scheme.tile, scheme.tile)

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")  # type: ignore[attr-defined,untyped-decorator,unused-ignore]
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), scheme = ctx.saved_tensors, ctx.scheme
        product_grad = _gather(grads[0], scheme.collect.T, scheme.tile, scheme.tile)
        count, tiles = product_grad.shape[:2]
        x_grad = weight_grad = None
        if ctx.needs_input_grad[0]:
            factor_grad = x.new_zeros(count, tiles, x.shape[3])
            for block, kernels in _kernels(weight, scheme, tiles):
                factor_grad.baddbmm_(product_grad[:, :, block], kernels)
            x_grad = _scatter(x.new_zeros(x.shape), factor_grad, scheme.spread.T, scheme.patch, scheme.tile)
        if ctx.needs_input_grad[1]:
            factors, weight_grad = _gather(x, scheme.spread, scheme.patch, scheme.tile), fresh(*weight.shape)
            for block in _blocks(weight, tiles):
                weight_grad[block] = _mix(scheme.kernel.T, product_grad[:, :, block].mT @ factors).movedim(0, 2)
        return x_grad, weight_grad, None


def _mix(matrix: Tensor, stack: Tensor) -> Tensor:
    """Multiply along the first of three axes. Many small products stay in the cache, and beat a single wide one."""
    return torch.bmm(matrix.expand(stack.shape[1], -1, -1), stack.transpose(0, 1)).transpose(0, 1)


def _cells(pictures: Tensor, size: tuple[int, int], step: tuple[int, int]) -> Iterator[Tensor]:
    """Yield, for each place in a patch of `size`, a view of that place in all patches, which are `step` apart."""
    rows, columns = (pictures.shape[1 + axis] - size[axis] + 1 for axis in (0, 1))
    for i in range(size[0]):
        for j in range(size[1]):
            yield pictures[:, i : i + rows : step[0], j : j + columns : step[1]]


def _gather(pictures: Tensor, matrix: Tensor, size: tuple[int, int], step: tuple[int, int]) -> Tensor:
    """Return `matrix` times each patch, as (matrix rows, patches, channels)."""
    return _mix(matrix, torch.stack(list(_cells(pictures, size, step))).flatten(1, 3))


def _scatter(pictures: Tensor, stack: Tensor, matrix: Tensor, size: tuple[int, int], step: tuple[int, int]) -> Tensor:
    """Add `matrix` times `stack` to the patches of `pictures`: the reverse of `_gather`."""
    for cell, values in zip(_cells(pictures, size, step), _mix(matrix, stack), strict=True):
        cell.add_(values.view(cell.shape))
    return pictures


def _blocks(weight: Tensor, tiles: int) -> list[slice]:
    """Split the output channels into blocks that fit the cache, if tiles are so few that kernels are most data."""
    step = max(MIN_BLOCK, tiles) if 2 * tiles < len(weight) else len(weight)
    return [slice(start, start + step) for start in range(0, len(weight), step)]


def _kernels(weight: Tensor, scheme: _Scheme, tiles: int) -> Iterator[tuple[slice, Tensor]]:
    """Yield each block of output channels, and its transformed kernels (products, outputs, inputs)."""
    for block in _blocks(weight, tiles):
        yield block, _mix(scheme.kernel, weight[block].movedim(2, 0))
