"""BigVGAN and BigVGAN-v2 (arXiv 2206.04658): log-mel frames to samples.

Signals are (batch, channels, 1, length) with the channels last in memory. The late stages have few channels
and many samples, and in that layout their convolutions and filters are much faster.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.flowaudio.kernels.snake import antialiased_snake
from treadle.flowaudio.networks.weights import build_with_weights, preset_named


@dataclass(frozen=True)
class VocoderShape:
    """The sizes of a vocoder. Version 1 ends in a bias and a tanh, and version 2 in a clamp."""

    version: int
    mel_bands: int
    width: int
    upsample_rates: tuple[int, ...]


PRESETS = {
    "vocoder_16k": VocoderShape(1, 80, 1536, (4, 4, 2, 2, 2, 2)),
    "vocoder_44k": VocoderShape(2, 128, 1536, (8, 4, 2, 2, 2, 2)),
    "tiny_vocoder_16k": VocoderShape(1, 80, 128, (4, 4, 2, 2, 2, 2)),
    "tiny_vocoder_44k": VocoderShape(2, 128, 128, (8, 4, 2, 2, 2, 2)),
}
_BLOCK_KERNELS = (3, 7, 11)
_DILATIONS = (1, 3, 5)


def lowpass_filter() -> Tensor:
    """Return the 12 taps of the filter that every activation resamples with."""
    window = torch.kaiser_window(12, periodic=False, beta=4.6638, dtype=torch.float64, device="cpu")
    taps = torch.sinc((torch.arange(12, device="cpu") - 5.5) / 2) * window
    return (taps / taps.sum()).float()


class VocoderConv(nn.Conv1d):
    def __init__(self, inputs: int, outputs: int, kernel: int, dilation: int = 1, *, bias: bool = True):
        super().__init__(inputs, outputs, kernel, dilation=dilation, bias=bias)

    def forward(self, input: Tensor) -> Tensor:
        (kernel,), (dilation,) = self.kernel_size, self.dilation
        padding = (0, kernel // 2 * dilation)
        return F.conv2d(input, self.weight[:, :, None], self.bias, padding=padding, dilation=(1, dilation))


class VocoderUpsample(nn.ConvTranspose1d):
    def __init__(self, inputs: int, rate: int):
        super().__init__(inputs, inputs // 2, 2 * rate, stride=rate)

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        (rate,) = self.stride
        return F.conv_transpose2d(input, self.weight[:, :, None], self.bias, stride=(1, rate), padding=(0, rate // 2))


class SnakeActivation(nn.Module):
    """BigVGAN's periodic activation, with the logarithms of its α and β for each channel."""

    def __init__(self, channels: int):
        super().__init__()
        self.act = nn.ParameterDict({"alpha": torch.zeros(channels), "beta": torch.zeros(channels)})

    def forward(self, x: Tensor, taps: Tensor) -> Tensor:
        return antialiased_snake(x, self.act["alpha"], self.act["beta"], taps)


class VocoderBlock(nn.Module):
    def __init__(self, channels: int, kernel: int):
        super().__init__()
        self.convs1 = nn.ModuleList(VocoderConv(channels, channels, kernel, dilation) for dilation in _DILATIONS)
        self.convs2 = nn.ModuleList(VocoderConv(channels, channels, kernel) for _ in _DILATIONS)
        self.activations = nn.ModuleList(SnakeActivation(channels) for _ in range(2 * len(_DILATIONS)))

    def forward(self, x: Tensor, taps: Tensor) -> Tensor:
        for i, (first, second) in enumerate(zip(self.convs1, self.convs2, strict=True)):
            x = second(self.activations[2 * i + 1](first(self.activations[2 * i](x, taps)), taps)).add_(x)
        return x


class Vocoder(nn.Module):
    """BigVGAN, the vocoder that turns log-mel frames into sound. Build one with `from_state_dict`.

    Args:
        shape: The sizes, as in the attribute `shape` of another `Vocoder`.

    Attributes:
        context_frames: No sample depends on a frame that is further away than this. Use it as the margin if you
            decode a long sound in chunks.
    """

    context_frames = 48

    def __init__(self, shape: VocoderShape):
        super().__init__()
        self.shape = shape
        widths = [shape.width >> stage for stage in range(len(shape.upsample_rates) + 1)]
        self.conv_pre = VocoderConv(shape.mel_bands, shape.width, 7)
        self.ups = nn.ModuleList(
            nn.Sequential(VocoderUpsample(width, rate))
            for width, rate in zip(widths, shape.upsample_rates, strict=False)
        )
        self.resblocks = nn.ModuleList(VocoderBlock(width, kernel) for width in widths[1:] for kernel in _BLOCK_KERNELS)
        self.activation_post = SnakeActivation(widths[-1])
        self.conv_post = VocoderConv(widths[-1], 1, 7, bias=shape.version == 1)

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor], *, preset: str) -> "Vocoder":
        """Return a float32 vocoder on the CPU, in eval mode, that holds the given weights.

        Args:
            state: A state dict with BigVGAN's keys. Weight norm may be in either of torch's forms, or folded in.
            preset: `"vocoder_16k"` or `"vocoder_44k"`.

        Raises:
            ValueError: The weights do not fit the preset. The message names the keys.
        """
        return build_with_weights(lambda: cls(preset_named(PRESETS, preset)), _fold_weight_norm(state))

    def forward(self, mel: Tensor) -> Tensor:
        """Turn log-mel frames, (batch, bands, frames), into samples in [-1, 1], (batch, 1, frames × hop)."""
        taps = lowpass_filter().to(mel.device)
        x = self.conv_pre(mel.to(self.conv_pre.weight.dtype)[:, :, None].contiguous(memory_format=torch.channels_last))
        for stage, upsample in enumerate(self.ups):
            x = upsample(x)
            first, second, third = self.resblocks[3 * stage : 3 * stage + 3]
            x = first(x, taps).add_(second(x, taps)).add_(third(x, taps)).div_(3)
        wave: Tensor = self.conv_post(self.activation_post(x, taps))[:, :, 0]
        return wave.tanh() if self.shape.version == 1 else wave.clamp(-1, 1)


def _fold_weight_norm(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return `state` with plain `weight`s in place of weight norm's pairs, and without the constant filters."""
    folded = {key: value for key, value in state.items() if not key.endswith(".filter")}
    for pair in (("weight_g", "weight_v"), ("parametrizations.weight.original0", "parametrizations.weight.original1")):
        for layer in {key.removesuffix(name) for key in folded for name in pair if key.endswith(name)}:
            for name in pair:
                if layer + name not in folded:
                    raise ValueError(f"These weights do not fit this Vocoder. Keys: {layer}{name} is missing.")
            length, direction = (folded.pop(layer + name).float() for name in pair)
            norm = torch.linalg.vector_norm(direction, dim=(1, 2), keepdim=True)
            folded[layer + "weight"] = direction * (length / norm)
    return folded
