"""The stages that keep the resolution."""

import torch.nn.functional as F
from torch import Tensor, nn

from treadle.videotokenizer.kernels.elementwise import add_skip
from treadle.videotokenizer.networks.interface import StreamState
from treadle.videotokenizer.networks.wan.layers import ActivatedNorm, CausalConv, FrameConv, Pointwise, RMSNorm


class WanResBlock(nn.Module):
    """A residual block: twice a norm, SiLU and a convolution, added to the input."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        layers = (
            ActivatedNorm(inputs),
            CausalConv(inputs, outputs),
            ActivatedNorm(outputs),
            CausalConv(outputs, outputs),
        )
        # Wan numbers its activations and its dropout too.
        self.residual = nn.ModuleDict(dict(zip("0236", layers, strict=True)))
        self.shortcut = nn.Identity() if inputs == outputs else Pointwise(inputs, outputs)

    def forward(self, x: Tensor, stream: StreamState | None = None) -> Tensor:
        first_norm, first_conv, second_norm, second_conv = self.residual.values()
        y = first_conv(first_norm(x), stream)
        y = second_norm(y)
        return add_skip(second_conv(y, stream), self.shortcut(x))


class FrameAttention(nn.Module):
    """Single-head attention over the positions of one frame."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = RMSNorm(channels)
        self.to_qkv, self.proj = FrameConv(channels, 3 * channels, 1), FrameConv(channels, channels, 1)

    def forward(self, x: Tensor, stream: StreamState | None = None) -> Tensor:
        q, k, v = self.to_qkv(self.norm(x)).flatten(2, 3).chunk(3, dim=3)  # Frames stand as heads.
        return add_skip(self.proj(F.scaled_dot_product_attention(q, k, v).reshape(x.shape)), x)


class Head(nn.ModuleDict):
    """The end of a half: a norm, SiLU and a convolution."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__({"0": ActivatedNorm(inputs), "2": CausalConv(inputs, outputs)})

    def forward(self, x: Tensor, stream: StreamState | None = None) -> Tensor:
        norm, conv = self.values()
        y: Tensor = conv(norm(x), stream)
        return y
