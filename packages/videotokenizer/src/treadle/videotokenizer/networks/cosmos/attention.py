"""The single-head attention in the middle of the encoder and the decoder."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.videotokenizer.kernels.convolution import convolve
from treadle.videotokenizer.networks.cosmos.layers import LayerFactory, SpatialConv
from treadle.videotokenizer.networks.interface import StreamState


class SpatialAttention(nn.Module):
    """Attention over the positions of one frame."""

    def __init__(self, channels: int, layers: LayerFactory) -> None:
        super().__init__()
        self.norm = layers.norm(channels)
        self.q, self.k, self.v, self.proj_out = (layers.pointwise(channels, channels) for _ in range(4))

    def forward(self, x: Tensor, stream: StreamState | None = None) -> Tensor:
        normed = self.norm(x)
        q, k, v = (project(normed).flatten(2, 3) for project in (self.q, self.k, self.v))  # Frames stand as heads.
        y: Tensor = x + self.proj_out(F.scaled_dot_product_attention(q, k, v).reshape(x.shape))
        return y


class TemporalAttention(nn.Module):
    """Causal attention over time at one position.

    Keys and values are both linear in the normed input n, so q·(Kn) is computed as (qK)·n, and V is applied after the
    mixing. The work is the same, and a stream keeps n alone: half the memory of keys and values.
    """

    def __init__(self, channels: int, layers: LayerFactory) -> None:
        super().__init__()
        self.norm = layers.norm(channels)
        self.q, self.k, self.v, self.proj_out = (SpatialConv(channels, channels, 1) for _ in range(4))

    def forward(self, x: Tensor, stream: StreamState | None = None) -> Tensor:
        seen = self.norm(x).permute(0, 2, 3, 1, 4).contiguous()  # (batch, height, width, frames, channels)
        q = self.q(seen) * x.shape[4] ** -0.5
        context = None if stream is None else stream.context
        if stream is not None:
            if stream.started:
                seen = torch.cat([stream.past.pop(self), seen], dim=3)
            stream.past[self] = seen if context is None else seen[:, :, :, max(seen.shape[3] - context + 1, 0) :]

        key = self.k.conv3d
        # The key's bias shifts a whole row of scores, which the softmax undoes. It stays in so that every parameter
        # gets a gradient, as DDP requires.
        scores = convolve(q, key.weight.squeeze(2).transpose(0, 1), None) @ seen.mT
        scores = scores + (q * key.bias).sum(4, keepdim=True)
        times = torch.arange(seen.shape[3], device=x.device)
        age = times[-x.shape[1] :, None] - times
        hidden = age < 0 if context is None else (age < 0) | (age >= context)
        mixed = scores.masked_fill(hidden, -torch.inf).softmax(4).to(seen.dtype) @ seen
        y: Tensor = x + self.proj_out(self.v(mixed)).permute(0, 3, 1, 2, 4)
        return y


class VideoAttention(nn.ModuleList):
    """Attention over space, then over time."""

    def __init__(self, channels: int, layers: LayerFactory) -> None:
        super().__init__([SpatialAttention(channels, layers), TemporalAttention(channels, layers)])

    def forward(self, x: Tensor, stream: StreamState | None = None) -> Tensor:
        for attention in self:
            x = attention(x, stream)
        return x
