"""Norms over channels-last video (batch, frames, height, width, channels), which leave it channels-last."""

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.videotokenizer.kernels.memory import empty
from treadle.videotokenizer.kernels.switch import reuses_memory

_RMS_EPSILON = 1e-20  # Next to nothing, as in Wan's own norm, but its gradient stays finite in float32.


def rms_norm(x: Tensor, gain: Tensor) -> Tensor:
    """Divide each position's channels by their root mean square, and multiply them by `gain`."""
    channels = x.shape[4]
    if not reuses_memory(x):
        return F.rms_norm(x, (channels,), gain.to(x.dtype), _RMS_EPSILON)
    # On a CPU, torch's own norm makes three tensors of x's size, and fresh pages cost more than the arithmetic.
    scale = torch.linalg.vector_norm(x, dim=4, keepdim=True).square_().div_(channels).add_(_RMS_EPSILON).rsqrt_()
    return torch.mul(x, scale, out=empty(*x.shape)).mul_(gain)


def group_norm(x: Tensor, groups: int, weight: Tensor, bias: Tensor, epsilon: float) -> Tensor:
    """Normalise each group of channels in each frame alone."""
    if not x.is_cpu:
        return group_norm_by_moments(x, groups, weight, bias, epsilon)
    if groups == 1 and reuses_memory(x):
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
