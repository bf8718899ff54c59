"""Norms over channels-last video (batch, frames, height, width, channels), which leave it channels-last."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.videotokenizer.kernels.elementwise import activate
from treadle.videotokenizer.kernels.memory import also_in_graphs, empty
from treadle.videotokenizer.kernels.switch import is_large, reuses_memory

_RMS_EPSILON = 1e-20  # Next to nothing, as in Wan's own norm, but its gradient stays finite in float32.


def rms_norm(x: Tensor, gain: Tensor) -> Tensor:
    """Divide each position's channels by their root mean square, and multiply them by `gain`."""
    return F.rms_norm(x, (x.shape[4],), gain.to(x.dtype), _RMS_EPSILON)


def activated_rms_norm(x: Tensor, gain: Tensor) -> Tensor:
    """Apply `rms_norm`, and then SiLU."""
    if not is_large(x) or gain.dtype != x.dtype:
        return activate(rms_norm(x, gain))
    if not torch.is_grad_enabled():
        return _activated_norm(x, gain)
    y: Tensor = _ActivatedRMSNorm.apply(x, gain)  # type: ignore[no-untyped-call,unused-ignore]
    return y


@also_in_graphs
def _activated_norm(x: Tensor, gain: Tensor) -> Tensor:
    return F.silu(torch.mul(x, _inverse_rms(x), out=empty(*x.shape)).mul_(gain), inplace=True)


def _inverse_rms(x: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(x, dim=4, keepdim=True)
    return norms.square_().div_(x.shape[4]).add_(_RMS_EPSILON).rsqrt_()


class _ActivatedRMSNorm(torch.autograd.Function):
    """It works in reused memory, and keeps only its input. On a CPU, torch makes a dozen new tensors of that size."""

    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")  # type: ignore[attr-defined,untyped-decorator,unused-ignore]
    def forward(ctx: Any, x: Tensor, gain: Tensor) -> Tensor:
        ctx.save_for_backward(x, gain)
        return _activated_norm(x, gain)

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")  # type: ignore[attr-defined,untyped-decorator,unused-ignore]
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, ...]:
        x, gain = ctx.saved_tensors
        if torch.is_grad_enabled():  # A second derivative is wanted, which only plain torch can give.
            _, pull_back = torch.func.vjp(lambda x, gain: F.silu(rms_norm(x, gain)), x, gain)[:2]
            return tuple(pull_back(grads[0]))
        scale = _inverse_rms(x)
        normed = torch.mul(x, scale, out=empty(*x.shape))
        before_silu = torch.mul(normed, gain, out=empty(*x.shape))
        grad = torch.ops.aten.silu_backward.grad_input(grads[0], before_silu, grad_input=before_silu)
        products = torch.mul(grad, normed, out=empty(*x.shape))
        along_x = (products @ gain).unsqueeze(4) / len(gain)  # The norm takes this part of the gradient away.
        return grad.mul_(gain).addcmul_(normed, along_x, value=-1).mul_(scale), products.sum((0, 1, 2, 3))


def group_norm(x: Tensor, groups: int, weight: Tensor, bias: Tensor, epsilon: float) -> Tensor:
    """Normalise each group of channels in each frame alone."""
    if not x.is_cpu:
        return group_norm_by_moments(x, groups, weight, bias, epsilon)
    if groups == 1 and not torch.compiler.is_compiling() and reuses_memory(x):  # A graph fuses it with SiLU.
        return _frame_norm(x, weight, bias, epsilon)
    frames = x.flatten(0, 1).permute(0, 3, 1, 2)
    if torch.is_grad_enabled() and not x.requires_grad and (weight.requires_grad or bias.requires_grad):
        # After frozen layers. torch's CPU backward pass crashes on a channels-last input that needs no gradient.
        y = F.group_norm(frames.contiguous(), groups, weight, bias, epsilon)
        y = y.contiguous(memory_format=torch.channels_last)
    else:
        y = F.group_norm(frames, groups, weight, bias, epsilon)
    return torch.unflatten(y.permute(0, 2, 3, 1), 0, (x.shape[0], -1))


def group_norm_by_moments(x: Tensor, groups: int, weight: Tensor, bias: Tensor, epsilon: float) -> Tensor:
    """Compute `group_norm` in x's own layout. On CUDA, torch's copies x to channels-first, and returns that."""
    grouped = torch.unflatten(x, 4, (groups, -1))
    precise = grouped.to(torch.promote_types(x.dtype, torch.float32))
    variance, mean = torch.var_mean(precise, (2, 3, 5), correction=0, keepdim=True)
    scale = (variance + epsilon).rsqrt() * weight.view(groups, -1)
    return torch.addcmul(bias.view(groups, -1) - mean * scale, precise, scale).flatten(4).to(x.dtype)


def _frame_norm(x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> Tensor:
    """Compute `group_norm` of one group, into reused memory."""
    y = torch.sub(x, x.mean((2, 3, 4), keepdim=True), out=empty(*x.shape))
    # Summed row by row first, since `vector_norm` loses precision over millions of values.
    variance = torch.linalg.vector_norm(y, dim=4).square_().mean((2, 3)) / x.shape[4]
    return torch.addcmul(bias, y, (variance + epsilon).rsqrt()[..., None, None, None] * weight, out=y)
