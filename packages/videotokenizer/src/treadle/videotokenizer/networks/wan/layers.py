"""Convolutions and a norm for channels-last activations. The torch modules that they extend only hold parameters."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.videotokenizer.kernels.convolution import convolve, convolve_3d
from treadle.videotokenizer.kernels.elementwise import kept
from treadle.videotokenizer.kernels.norms import activated_rms_norm, rms_norm
from treadle.videotokenizer.networks.interface import StreamState


def swap_past(layer: nn.Module, x: Tensor, stream: StreamState | None) -> Tensor | None:
    """Return the two frames that `layer` saw before x, if it saw any, and keep the last two for the next chunk."""
    if stream is None:
        return None
    past = stream.past.get(layer)
    if x.shape[1] >= 2:
        stream.past[layer] = kept(x[:, -2:])
    else:
        stream.past[layer] = F.pad(x, (0, 0, 0, 0, 0, 0, 1, 0)) if past is None else torch.cat([past[:, 1:], x], 1)
    return past


class CausalConv(nn.Conv3d):
    """A 3×3×3 convolution that reads each frame and the two before it. Zeros come before the clip."""

    bias: nn.Parameter

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 3)

    def forward(self, x: Tensor, stream: StreamState | None = None) -> Tensor:
        return convolve_3d(x, self.weight, self.bias, swap_past(self, x, stream))


class Pointwise(nn.Conv3d):
    """A 1×1×1 convolution."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        return convolve(x, self.weight.squeeze(2), self.bias)


class FrameConv(nn.Conv2d):
    """A convolution of each frame alone."""

    def forward(self, x: Tensor) -> Tensor:
        return convolve(x, self.weight, self.bias, self.stride[0])


class RMSNorm(nn.Module):
    """A norm over the channels of each position."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(channels, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.gamma.flatten())


class ActivatedNorm(nn.Module):
    """The same norm, and then SiLU."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(channels, 1, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        return activated_rms_norm(x, self.gamma.flatten())
