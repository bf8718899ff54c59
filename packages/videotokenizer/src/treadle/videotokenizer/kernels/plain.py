"""The convolutions of `convolution.py` in plain torch. Tensors are (batch, frames, height, width, channels)."""

import torch
import torch.nn.functional as F
from torch import Tensor


def with_past(x: Tensor, past: Tensor | None) -> Tensor:
    """Put the past frames before x. At the clip's start they are two copies of its first frame."""
    return torch.cat([x[:, :1], x[:, :1], x] if past is None else [past, x], dim=1)


def over_space(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int = 1) -> Tensor:
    frames = x.flatten(0, 1)
    frames = F.pad(frames, (0, 0, 0, 1, 0, 1)) if stride == 2 else frames
    y = F.conv2d(frames.permute(0, 3, 1, 2), weight, bias, stride, padding=int(stride == 1))
    return torch.unflatten(y.permute(0, 2, 3, 1), 0, (x.shape[0], -1))


def over_time(x: Tensor, past: Tensor | None, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
    # A picture whose rows are frames and whose columns are positions.
    rows = with_past(x, past).flatten(2, 3).permute(0, 3, 1, 2)
    y = F.conv2d(rows, weight.squeeze(4), bias, (stride, 1))
    return torch.unflatten(y.permute(0, 2, 3, 1), 2, (x.shape[2], -1))


def over_both(x: Tensor, past: Tensor | None, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Apply a 3×3×3 kernel. Without `past`, zeros come before x."""
    x = F.pad(x, (0, 0, 0, 0, 0, 0, 2, 0)) if past is None else torch.cat([past, x], dim=1)
    if not x.is_cpu:
        return F.conv3d(x.movedim(4, 1), weight, bias, padding=(0, 1, 1)).movedim(1, 4)
    # torch's 3D convolution is slow on a CPU, so the three frames that an output reads become channels.
    stacked = torch.cat([x[:, :-2], x[:, 1:-1], x[:, 2:]], dim=4)
    return over_space(stacked, weight.transpose(1, 2).flatten(1, 2), bias)


def over_doubled(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Apply a 3×3 kernel to x with its pixels repeated 2×2, without making that picture.

    Taps that read copies of one pixel are added up first, which leaves 4 products for each output in place of 9.
    """
    for dim in (2, 3):
        before, middle, after = weight.unbind(dim)
        weight = torch.stack([after, after + middle, middle + before, before], dim)
    y = F.conv_transpose2d(x.flatten(0, 1).permute(0, 3, 1, 2), weight.transpose(0, 1), bias, stride=2, padding=1)
    return torch.unflatten(y.permute(0, 2, 3, 1), 0, (x.shape[0], -1))
