"""Training a causal 3×3×3 layer through `winograd`, band by band. It keeps no more than a plain layer does."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_weight

from treadle.videotokenizer.kernels import plain
from treadle.videotokenizer.kernels.memory import empty
from treadle.videotokenizer.kernels.transforms import spread_tiles
from treadle.videotokenizer.kernels.winograd import as_picture, bands, convolve_clips, tile_transform


def two_blank_frames(x: Tensor) -> Tensor:
    """Return two frames of zeros for the clips x. They take no memory."""
    return x.new_zeros(()).expand(len(x), 2, *x.shape[2:])


def convolve(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Convolve whole clips x (batch, frames, height, width, inputs), with zeros before them and round their frames."""
    y: Tensor = _Convolve.apply(x, weight, bias)  # type: ignore[no-untyped-call,unused-ignore]
    return y


class _Convolve(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")  # type: ignore[attr-defined,untyped-decorator,unused-ignore]
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return convolve_clips([two_blank_frames(x), x], weight, bias).detach()  # A view could not be changed in place.

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")  # type: ignore[attr-defined,untyped-decorator,unused-ignore]
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), grad = ctx.saved_tensors, grads[0]
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        bias_grad = grad.sum((0, 1, 2, 3)) if needs_bias else None
        if torch.is_grad_enabled():  # A second derivative is wanted, which only plain torch can give.
            _, pull_back = torch.func.vjp(lambda x, weight: plain.over_both(x, None, weight, None), x, weight)[:2]
            return *pull_back(grad), bias_grad
        x_grad = None
        if needs_x:  # It is the same convolution, mirrored in time and space, from the outputs to the inputs.
            mirrored = weight.transpose(0, 1).flip(2, 3, 4).contiguous()
            x_grad = convolve_clips([grad, two_blank_frames(grad)], mirrored, None)
        return x_grad, _weight_gradient(x, grad) if needs_weight else None, bias_grad


def _weight_gradient(x: Tensor, grad: Tensor) -> Tensor:
    """Sum the gradients of the 36 transformed kernels over all tiles, and transform them back."""
    (height, width, outputs), inputs = grad.shape[2:], x.shape[4]
    if height % 4 or width % 4:
        grad = F.pad(grad, (0, 0, 0, -width % 4, 0, -height % 4))
    tiles = grad.unflatten(3, (-1, 4)).unflatten(2, (-1, 4))
    sums = empty(36, outputs, 3, 1, inputs).zero_()
    kernel_grads = sums.permute(0, 1, 4, 2, 3)
    for blank, clip, clip_tiles in zip(two_blank_frames(x), x, tiles, strict=True):
        for rows, band in bands([blank, clip], times=3):
            product_grads = _product_gradients(clip_tiles[:, rows])
            for total, factor, product_grad in zip(kernel_grads, spread_tiles(band), product_grads, strict=True):
                total += conv2d_weight(as_picture(factor), total.shape, as_picture(product_grad))
    taps = tile_transform(x).T @ sums.view(36, -1)
    return taps.view(3, 3, outputs, 3, inputs).permute(2, 4, 3, 0, 1).contiguous()


def _product_gradients(tiles: Tensor) -> Iterator[Tensor]:
    """Yield the gradients of the 36 products, from those of the tiles (frames, down, 4, across, 4, channels)."""
    for row in _collect_backward(tiles.unbind(2)):
        yield from _collect_backward(row.unbind(3))


def _collect_backward(g: Sequence[Tensor]) -> list[Tensor]:
    """Return the gradients of the six products that `collect` takes, from those of its four outputs."""
    near_even, near_odd = g[0] + g[2], g[1] + g[3]
    far_even, far_odd = g[0].add(g[2], alpha=4), g[1].add(g[3], alpha=4)
    near = [near_even + near_odd, near_even.sub_(near_odd)]
    return [g[0], *near, far_even.add(far_odd, alpha=2), far_even.sub_(far_odd, alpha=2), g[3]]
