"""The stages that halve or double the resolution. Over time, they leave a clip's first frame as it is."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.videotokenizer.kernels.convolution import convolve, convolve_doubled
from treadle.videotokenizer.networks.interface import StreamState, is_first_chunk
from treadle.videotokenizer.networks.wan.layers import FrameConv, swap_past


def _passed_by(conv: nn.Module, x: Tensor) -> Tensor:
    """Return x, a first frame that `conv` does not touch. Its weights still get zero gradients, as plain DDP needs."""
    nothing = torch.cat([weight.flatten()[:0] for weight in conv.parameters()]).sum()
    return x + nothing if nothing.requires_grad else x


class Downsample(nn.Module):
    """Halves space, then time if asked, each by a strided convolution."""

    def __init__(self, channels: int, *, temporal: bool) -> None:
        super().__init__()
        self.resample = nn.ModuleDict({"1": FrameConv(channels, channels, 3, stride=2)})
        self.time_conv = nn.Conv3d(channels, channels, (3, 1, 1)) if temporal else None

    def forward(self, x: Tensor, stream: StreamState | None = None) -> Tensor:
        smaller: Tensor = self.resample["1"](x)
        return smaller if self.time_conv is None else self._halve_time(self.time_conv, smaller, stream)

    def _halve_time(self, conv: nn.Conv3d, x: Tensor, stream: StreamState | None) -> Tensor:
        starts = is_first_chunk(stream)
        past, later = (x[:, :1], x[:, 1:]) if stream is None or starts else (stream.past[self], x)
        if stream is not None:
            stream.past[self] = x[:, -1:].clone()
        if later.shape[1] == 0:
            return _passed_by(conv, x)
        y = convolve(later, conv.weight, conv.bias, stride=2, past=past)
        return torch.cat([past, y], dim=1) if starts else y


class _DoublingConv(nn.Conv2d):
    def forward(self, x: Tensor) -> Tensor:
        return convolve_doubled(x, self.weight, self.bias)


class Upsample(nn.Module):
    """Doubles time if asked, by a convolution that gives two frames for one. Then doubles space."""

    def __init__(self, inputs: int, outputs: int, *, temporal: bool) -> None:
        super().__init__()
        self.resample = nn.ModuleDict({"1": _DoublingConv(inputs, outputs, 3)})
        self.time_conv = nn.Conv3d(inputs, 2 * inputs, (3, 1, 1)) if temporal else None

    def forward(self, x: Tensor, stream: StreamState | None = None) -> Tensor:
        alone = int(is_first_chunk(stream))
        if self.time_conv is not None and x.shape[1] > alone:
            later = x[:, alone:]
            past = swap_past(self, later, stream)  # The first frame is no part of it: zeros come before the second.
            past = x.new_zeros(len(x), 2, *x.shape[2:]) if past is None else past
            pairs = convolve(later, self.time_conv.weight, self.time_conv.bias, past=past)
            later = pairs.unflatten(4, (2, -1)).movedim(4, 2).flatten(1, 2)
            x = torch.cat([x[:, :1], later], dim=1) if alone else later
        elif self.time_conv is not None:
            x = _passed_by(self.time_conv, x)
        y: Tensor = self.resample["1"](x)
        return y


class AveragingShortcut:
    """Wan 2.2's way around an encoder level: cells fold into channels, and neighbouring channels are averaged."""

    def __init__(self, inputs: int, outputs: int, *, time: int, space: int) -> None:
        if inputs * time * space**2 % outputs:
            raise ValueError(f"channels_mult allows no shortcut from {inputs} channels to {outputs}.")
        self.outputs, self.time, self.space = outputs, time, space

    def __call__(self, x: Tensor, first_chunk: bool) -> Tensor:
        if first_chunk and self.time > 1:
            x = F.pad(x, (0, 0, 0, 0, 0, 0, self.time - 1, 0))
        cells = x.unflatten(3, (-1, self.space)).unflatten(2, (-1, self.space)).unflatten(1, (-1, self.time))
        folded = cells.permute(0, 1, 3, 5, 7, 2, 4, 6).flatten(4)
        return torch.unflatten(folded, 4, (self.outputs, -1)).mean(5)


class RepeatingShortcut:
    """Wan 2.2's way around a decoder level: channels are repeated, and unfold into cells."""

    def __init__(self, inputs: int, outputs: int, *, time: int) -> None:
        if outputs * time * 4 % inputs:
            raise ValueError(f"channels_mult allows no shortcut from {inputs} channels to {outputs}.")
        self.repeats, self.time = outputs * time * 4 // inputs, time

    def __call__(self, x: Tensor, first_chunk: bool) -> Tensor:
        cells = torch.unflatten(x.repeat_interleave(self.repeats, dim=4), 4, (-1, self.time, 2, 2))
        y = cells.permute(0, 1, 5, 2, 6, 3, 7, 4).flatten(5, 6).flatten(3, 4).flatten(1, 2)
        return y[:, self.time - 1 :] if first_chunk else y
