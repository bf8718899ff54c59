"""Convolutions and norms for channels-last activations.

The torch modules inside them only hold parameters, under the published names.
"""

from collections import OrderedDict

from torch import Tensor, nn

from treadle.videotokenizer.kernels.convolution import convolve
from treadle.videotokenizer.kernels.norms import group_norm
from treadle.videotokenizer.kernels.plain import with_past
from treadle.videotokenizer.networks.interface import StreamState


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
    """A causal 3×1×1 convolution. In a stream, it keeps the frames that the next chunk's first output reads."""

    def __init__(self, channels: int, stride: int = 1) -> None:
        super().__init__()
        self.conv3d = nn.Conv3d(channels, channels, (3, 1, 1), (stride, 1, 1))

    def forward(self, x: Tensor, stream: StreamState | None = None) -> Tensor:
        stride, past = self.conv3d.stride[0], None
        if stream is not None:
            past, keep = stream.past.get(self), 3 - stride
            # A copy, as a view would keep the whole chunk alive.
            stream.past[self] = (x if x.shape[1] >= keep else with_past(x, past))[:, -keep:].clone()
        return convolve(x, self.conv3d.weight, self.conv3d.bias, stride, past)


class ConvPair(nn.ModuleList):
    """A 1×3×3 convolution, then a causal 3×1×1 one."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__([SpatialConv(inputs, outputs, 3), TemporalConv(outputs)])

    def forward(self, x: Tensor, stream: StreamState | None = None) -> Tensor:
        spatial, temporal = self
        y: Tensor = temporal(spatial(x), stream)
        return y


class FrameNorm(nn.GroupNorm):
    """A group norm of each frame alone: statistics over time would leak the future."""

    def forward(self, x: Tensor) -> Tensor:
        return group_norm(x, self.num_groups, self.weight, self.bias, self.eps)


class LayerFactory:
    """Makes the video or the image form of each layer, so that the same code builds both networks."""

    def __init__(self, *, video: bool, groups: int) -> None:
        self.video, self.groups = video, groups

    def conv(self, inputs: int, outputs: int) -> nn.Module:
        return ConvPair(inputs, outputs) if self.video else ImageConv(inputs, outputs, 3)

    def pointwise(self, inputs: int, outputs: int) -> nn.Module:
        return SpatialConv(inputs, outputs, 1) if self.video else ImageConv(inputs, outputs, 1)

    def norm(self, channels: int) -> nn.Module:
        norm = FrameNorm(self.groups, channels, 1e-6)
        return nn.Sequential(OrderedDict(norm=norm)) if self.video else norm  # The video keys are one level deeper.
