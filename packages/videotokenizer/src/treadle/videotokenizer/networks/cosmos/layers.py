"""Convolutions and norms over (batch, frames, height, width, channels).

The torch modules inside them only hold parameters, under the published names. The arithmetic is 2D and channels-last,
which is several times faster than 3D kernels and exists in every dtype.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.videotokenizer.kernels import winograd, winograd_training
from treadle.videotokenizer.networks.stream import Stream, exchange_past, with_past


def convolve_frames(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
    """Apply an (out, in, k, k) kernel to each frame. Stride 1 pads all round, stride 2 at the bottom and right."""
    if weight.shape[-1] == 1:
        return (winograd.linear if winograd.suits(x, weight) else F.linear)(x, weight.flatten(1), bias)
    frames = x.flatten(0, 1)
    if stride == 1 and winograd.suits(x, weight):
        return torch.unflatten(winograd.convolve_frames(frames, weight, bias), 0, (x.shape[0], -1))
    if stride == 1 and winograd.suits_training(x, weight):
        return torch.unflatten(winograd_training.convolve_frames(frames, weight, bias), 0, (x.shape[0], -1))
    if stride == 2:
        frames = F.pad(frames, (0, 0, 0, 1, 0, 1))
    y = F.conv2d(frames.permute(0, 3, 1, 2), weight, bias, stride, padding=int(stride == 1))
    return torch.unflatten(y.permute(0, 2, 3, 1), 0, (x.shape[0], -1))


def normalize_frames(x: Tensor, norm: nn.GroupNorm) -> Tensor:
    """Normalise each frame alone: statistics over time would leak the future."""
    y = F.group_norm(x.flatten(0, 1).permute(0, 3, 1, 2), norm.num_groups, norm.weight, norm.bias, norm.eps)
    return torch.unflatten(y.permute(0, 2, 3, 1), 0, (x.shape[0], -1))


def activate(fresh: Tensor) -> Tensor:
    """SiLU. Without gradients it overwrites `fresh`: on a CPU, new memory costs more than the arithmetic."""
    return F.silu(fresh, inplace=not torch.is_grad_enabled())


def add_skip(fresh: Tensor, skip: Tensor) -> Tensor:
    """The sum. Without gradients it overwrites `fresh`."""
    return fresh + skip if torch.is_grad_enabled() or fresh.dtype != skip.dtype else fresh.add_(skip)


class ImageConv(nn.Conv2d):
    """A k×k convolution of the image network."""

    def forward(self, x: Tensor, stream: Stream | None = None) -> Tensor:
        return convolve_frames(x, self.weight, self.bias, self.stride[0])


class SpatialConv(nn.Module):
    """A 1×k×k convolution of the video network."""

    def __init__(self, inputs: int, outputs: int, size: int, stride: int = 1) -> None:
        super().__init__()
        self.conv3d = nn.Conv3d(inputs, outputs, (1, size, size), (1, stride, stride))

    def forward(self, x: Tensor) -> Tensor:
        return convolve_frames(x, self.conv3d.weight.squeeze(2), self.conv3d.bias, self.conv3d.stride[1])


class TemporalConv(nn.Module):
    """A causal 3×1×1 convolution. `past` is the frames before x, or None at the clip's start."""

    def __init__(self, channels: int, stride: int = 1) -> None:
        super().__init__()
        self.conv3d = nn.Conv3d(channels, channels, (3, 1, 1), (stride, 1, 1))

    def forward(self, x: Tensor, past: Tensor | None) -> Tensor:
        weight, bias, stride = self.conv3d.weight, self.conv3d.bias, self.conv3d.stride[0]
        if stride == 1 and winograd.suits(x, weight):
            past = None if past is None else past.flatten(2, 3)
            return winograd.convolve_time(x.flatten(2, 3), past, weight.flatten(2), bias).view(x.shape)
        if stride == 1 and past is None and winograd.suits_training(x, weight):
            return winograd_training.convolve_time(x.flatten(2, 3), weight.flatten(2), bias).view(x.shape)
        # A picture whose rows are frames and whose columns are positions.
        rows = with_past(x, past).flatten(2, 3).permute(0, 3, 1, 2)
        y = F.conv2d(rows, weight.squeeze(4), bias, (stride, 1))
        return torch.unflatten(y.permute(0, 2, 3, 1), 2, (x.shape[2], -1))


class ConvPair(nn.ModuleList):
    """A 1×3×3 convolution, then a causal 3×1×1 one."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__([SpatialConv(inputs, outputs, 3), TemporalConv(outputs)])

    def forward(self, x: Tensor, stream: Stream | None = None) -> Tensor:
        spatial, temporal = self
        x = spatial(x)
        y: Tensor = temporal(x, exchange_past(x, self, stream, keep=2))
        return y


class ImageNorm(nn.GroupNorm):
    def forward(self, x: Tensor) -> Tensor:
        return normalize_frames(x, self)


class VideoNorm(nn.Module):
    def __init__(self, groups: int, channels: int, eps: float) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(groups, channels, eps)

    def forward(self, x: Tensor) -> Tensor:
        return normalize_frames(x, self.norm)


class Layers:
    """Makes the video or the image form of each layer, so that one plan builds both networks."""

    def __init__(self, *, video: bool, groups: int) -> None:
        self.video, self.groups = video, groups

    def conv(self, inputs: int, outputs: int) -> nn.Module:
        return ConvPair(inputs, outputs) if self.video else ImageConv(inputs, outputs, 3)

    def pointwise(self, inputs: int, outputs: int) -> nn.Module:
        return SpatialConv(inputs, outputs, 1) if self.video else ImageConv(inputs, outputs, 1)

    def norm(self, channels: int) -> nn.Module:
        return (VideoNorm if self.video else ImageNorm)(self.groups, channels, 1e-6)
