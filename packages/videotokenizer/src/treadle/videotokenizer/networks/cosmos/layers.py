"""Convolutions and norms for channels-last activations.

The torch modules inside them only hold parameters, under the published names.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.videotokenizer.kernels.convolution import convolve, with_past
from treadle.videotokenizer.networks.stream import StreamState


def exchange_past(x: Tensor, layer: nn.Module, stream: StreamState | None, *, keep: int) -> Tensor | None:
    """Store the clip's last `keep` frames for `layer`, and return those stored before: None at the clip's start."""
    if stream is None:
        return None
    past = stream.past.get(layer)
    latest = x if x.shape[1] >= keep else with_past(x, past)
    stream.past[layer] = latest[:, -keep:].clone()  # A view would keep the whole chunk alive.
    return past


def normalize_frames(x: Tensor, norm: nn.GroupNorm) -> Tensor:
    """Normalise each frame alone: statistics over time would leak the future."""
    y = F.group_norm(x.flatten(0, 1).permute(0, 3, 1, 2), norm.num_groups, norm.weight, norm.bias, norm.eps)
    return torch.unflatten(y.permute(0, 2, 3, 1), 0, (x.shape[0], -1))


def activate(x: Tensor) -> Tensor:
    """Apply SiLU, in place if gradients are off: on a CPU, new memory costs more than the arithmetic."""
    return F.silu(x, inplace=not torch.is_grad_enabled())


def add_skip(x: Tensor, skip: Tensor) -> Tensor:
    """Add a skip connection to x, in place if gradients are off."""
    return x + skip if torch.is_grad_enabled() or x.dtype != skip.dtype else x.add_(skip)


class ImageConv(nn.Conv2d):
    """A k×k convolution of the image network."""

    def forward(self, x: Tensor, stream: StreamState | None = None) -> Tensor:
        return convolve(x, self.weight, self.bias, self.stride[0])


class SpatialConv(nn.Module):
    """A 1×k×k convolution of the video network."""

    def __init__(self, inputs: int, outputs: int, size: int, stride: int = 1) -> None:
        super().__init__()
        self.conv3d = nn.Conv3d(inputs, outputs, (1, size, size), (1, stride, stride))

    def forward(self, x: Tensor) -> Tensor:
        return convolve(x, self.conv3d.weight.squeeze(2), self.conv3d.bias, self.conv3d.stride[1])


class TemporalConv(nn.Module):
    """A causal 3×1×1 convolution. `past` is the frames before x, or None at the clip's start."""

    def __init__(self, channels: int, stride: int = 1) -> None:
        super().__init__()
        self.conv3d = nn.Conv3d(channels, channels, (3, 1, 1), (stride, 1, 1))

    def forward(self, x: Tensor, past: Tensor | None) -> Tensor:
        return convolve(x, self.conv3d.weight, self.conv3d.bias, self.conv3d.stride[0], past)


class ConvPair(nn.ModuleList):
    """A 1×3×3 convolution, then a causal 3×1×1 one."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__([SpatialConv(inputs, outputs, 3), TemporalConv(outputs)])

    def forward(self, x: Tensor, stream: StreamState | None = None) -> Tensor:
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


class LayerFactory:
    """Makes the video or the image form of each layer, so that the same code builds both networks."""

    def __init__(self, *, video: bool, groups: int) -> None:
        self.video, self.groups = video, groups

    def conv(self, inputs: int, outputs: int) -> nn.Module:
        return ConvPair(inputs, outputs) if self.video else ImageConv(inputs, outputs, 3)

    def pointwise(self, inputs: int, outputs: int) -> nn.Module:
        return SpatialConv(inputs, outputs, 1) if self.video else ImageConv(inputs, outputs, 1)

    def norm(self, channels: int) -> nn.Module:
        return (VideoNorm if self.video else ImageNorm)(self.groups, channels, 1e-6)
