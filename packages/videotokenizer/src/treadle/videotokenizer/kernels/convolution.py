"""Convolutions over channels-last video. They run as 2D ones, which are several times faster than torch's 3D ones."""

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.videotokenizer.kernels import winograd, winograd_training
from treadle.videotokenizer.kernels.switch import use_tuned_kernels


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int = 1, past: Tensor | None = None) -> Tensor:
    """Convolve x (batch, frames, height, width, channels) over space or over time, as the shape of `weight` says.

    Args:
        weight: (out, in, k, k) for each frame, with k 1 or 3; or (out, in, 3, 1, 1) for a causal filter over time.
        stride: Over space, 1 pads with zeros all round, and 2 at the bottom and right.
        past: Over time, the frames before x. None is the clip's start, where copies of the first frame stand in.
    """
    tuned = stride == 1 and use_tuned_kernels(x, weight)
    if weight.ndim == 5:
        return _over_time(x, past, weight, bias, stride, tuned)
    if weight.shape[-1] == 1:
        return (winograd.linear if tuned and not torch.is_grad_enabled() else F.linear)(x, weight.flatten(1), bias)
    frames = x.flatten(0, 1)
    if tuned:
        y = (winograd_training if torch.is_grad_enabled() else winograd).convolve_frames(frames, weight, bias)
    else:
        frames = F.pad(frames, (0, 0, 0, 1, 0, 1)) if stride == 2 else frames
        y = F.conv2d(frames.permute(0, 3, 1, 2), weight, bias, stride, padding=int(stride == 1)).permute(0, 2, 3, 1)
    return torch.unflatten(y, 0, (x.shape[0], -1))


def with_past(x: Tensor, past: Tensor | None) -> Tensor:
    """Put the past frames before x. At the clip's start they are two copies of its first frame."""
    return torch.cat([x[:, :1], x[:, :1], x] if past is None else [past, x], dim=1)


def _over_time(x: Tensor, past: Tensor | None, weight: Tensor, bias: Tensor | None, stride: int, tuned: bool) -> Tensor:
    if tuned and not torch.is_grad_enabled():
        past = None if past is None else past.flatten(2, 3)
        return winograd.convolve_time(x.flatten(2, 3), past, weight.flatten(2), bias).view(x.shape)
    if tuned and past is None:
        return winograd_training.convolve_time(x.flatten(2, 3), weight.flatten(2), bias).view(x.shape)
    # A picture whose rows are frames and whose columns are positions.
    rows = with_past(x, past).flatten(2, 3).permute(0, 3, 1, 2)
    y = F.conv2d(rows, weight.squeeze(4), bias, (stride, 1))
    return torch.unflatten(y.permute(0, 2, 3, 1), 2, (x.shape[2], -1))
