"""Residual blocks, and the stages that halve or double the resolution."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.videotokenizer.kernels.elementwise import activate, add_skip, doubled
from treadle.videotokenizer.networks.cosmos.layers import ImageConv, LayerFactory, SpatialConv, TemporalConv
from treadle.videotokenizer.networks.interface import StreamState, is_first_chunk


class CosmosResBlock(nn.Module):
    """A residual block: twice a norm, SiLU and a convolution, added to the input."""

    def __init__(self, inputs: int, outputs: int, layers: LayerFactory) -> None:
        super().__init__()
        self.norm1, self.conv1 = layers.norm(inputs), layers.conv(inputs, outputs)
        self.norm2, self.conv2 = layers.norm(outputs), layers.conv(outputs, outputs)
        self.nin_shortcut = nn.Identity() if inputs == outputs else layers.pointwise(inputs, outputs)

    def forward(self, x: Tensor, stream: StreamState | None = None) -> Tensor:
        y = self.conv1(activate(self.norm1(x)), stream)
        y = self.conv2(activate(self.norm2(y)), stream)
        return add_skip(y, self.nin_shortcut(x))


class VideoDown(nn.Module):
    """Halves space, and time if asked: each by a strided convolution plus a mean."""

    def __init__(self, channels: int, *, temporal: bool) -> None:
        super().__init__()
        self.conv1 = SpatialConv(channels, channels, 3, stride=2)
        self.conv2 = TemporalConv(channels, stride=2) if temporal else None
        self.conv3 = SpatialConv(channels, channels, 1)

    def forward(self, x: Tensor, stream: StreamState | None = None) -> Tensor:
        mean = F.avg_pool2d(x.flatten(0, 1).permute(0, 3, 1, 2), 2).permute(0, 2, 3, 1)
        x = self.conv1(x) + mean.unflatten(0, (x.shape[0], -1))
        if self.conv2 is not None:
            pairs = torch.cat([x[:, :1], x], dim=1) if is_first_chunk(stream) else x
            x = self.conv2(x, stream) + pairs.unflatten(1, (-1, 2)).mean(2)
        y: Tensor = self.conv3(x)
        return y


class VideoUp(nn.Module):
    """Doubles time if asked, then space: each by repetition plus a convolution of the result."""

    def __init__(self, channels: int, *, temporal: bool) -> None:
        super().__init__()
        self.conv1 = TemporalConv(channels) if temporal else None
        self.conv2 = SpatialConv(channels, channels, 3)
        self.conv3 = SpatialConv(channels, channels, 1)

    def forward(self, x: Tensor, stream: StreamState | None = None) -> Tensor:
        if self.conv1 is not None:
            x = doubled(x, 1)[:, int(is_first_chunk(stream)) :]  # The frame that is coded alone stays single.
            x = add_skip(self.conv1(x, stream), x)
        x = doubled(x, 3, 2)
        y: Tensor = self.conv3(add_skip(self.conv2(x), x))
        return y


class ImageResample(nn.Module):
    """Halves a picture by a strided convolution, or with `up` doubles it by repetition and a convolution."""

    def __init__(self, channels: int, *, up: bool) -> None:
        super().__init__()
        self.up, self.conv = up, ImageConv(channels, channels, 3, stride=1 if up else 2)

    def forward(self, x: Tensor, stream: StreamState | None = None) -> Tensor:
        y: Tensor = self.conv(doubled(x, 3, 2) if self.up else x)
        return y
