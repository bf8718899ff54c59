"""BigVGAN and BigVGAN-v2 (arXiv 2206.04658): log-mel frames to samples.

Signals are (batch, channels, 1, length) with the channels last in memory. The late stages have few channels
and many samples, and in that layout their convolutions and filters are much faster.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.flowaudio.networks.weights import filled, look_up


@dataclass(frozen=True)
class VocoderShape:
    """Version 1 ends in a bias and a tanh, version 2 in a clamp. A stage's kernel is twice its rate."""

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
_CACHED_VALUES = 1 << 18  # How much of a signal an activation can work on inside a CPU's cache.


def lowpass_filter() -> Tensor:
    """The 12 taps that every activation resamples with."""
    window = torch.kaiser_window(12, periodic=False, beta=4.6638, dtype=torch.float64, device="cpu")
    taps = torch.sinc((torch.arange(12, device="cpu") - 5.5) / 2) * window
    return (taps / taps.sum()).float()


class Conv(nn.Conv1d):
    def __init__(self, inputs: int, outputs: int, kernel: int, dilation: int = 1, *, bias: bool = True):
        super().__init__(inputs, outputs, kernel, dilation=dilation, bias=bias)

    def forward(self, input: Tensor) -> Tensor:
        (kernel,), (dilation,) = self.kernel_size, self.dilation
        padding = (0, kernel // 2 * dilation)
        return F.conv2d(input, self.weight[:, :, None], self.bias, padding=padding, dilation=(1, dilation))


class Upsample(nn.ConvTranspose1d):
    def __init__(self, inputs: int, rate: int):
        super().__init__(inputs, inputs // 2, 2 * rate, stride=rate)

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        (rate,) = self.stride
        return F.conv_transpose2d(input, self.weight[:, :, None], self.bias, stride=(1, rate), padding=(0, rate // 2))


class Activation(nn.Module):
    """Snake, u + sin²(αu)/β, at twice the rate so that its harmonics do not alias.

    The doubled signal is never interleaved: its odd and even samples are two signals at the plain rate, each made
    and consumed by six of the twelve taps. The taps that make them carry the factor α, and the others undo it.
    """

    def __init__(self, channels: int):
        super().__init__()
        self.act = nn.ParameterDict({"alpha": torch.zeros(channels), "beta": torch.zeros(channels)})

    def forward(self, x: Tensor, taps: Tensor) -> Tensor:
        batch, channels, _, length = x.shape
        alpha, beta = (self.act[name].float().exp()[:, None, None] for name in ("alpha", "beta"))
        gain = (alpha / (beta + 1e-9)).to(x.dtype)
        halves = taps.view(6, 2).T[:, None, None, None]
        up, down = ((halves * scale[:, None]).to(x.dtype) for scale in (2 * alpha, 1 / alpha))

        def snake(signal: Tensor, six_taps: Tensor) -> Tensor:
            u: Tensor = F.conv2d(signal, six_taps, groups=channels)
            if torch.is_grad_enabled():
                return u.addcmul(u.sin().square(), gain)
            return u.addcmul_(u.sin().square_(), gain)

        padded, out = F.pad(x, (5, 5, 0, 0), mode="replicate"), torch.empty_like(x)
        step = max(16, _CACHED_VALUES // (batch * channels)) if x.is_cpu else length
        for start in range(0, length, step):
            # From the start of the piece, position p holds doubled sample 2p − 5 in `odd`, and 2p − 4 in `even`.
            piece = padded[..., start : start + step + 10]
            odd, even = snake(piece, up[1]), snake(piece, up[0])
            if start == 0:
                odd[..., :3] = even[..., :2] = even[..., 2:3].clone()
            if (last := length - start + 2) < odd.shape[3]:
                odd[..., last + 1 :] = even[..., last:] = odd[..., last : last + 1].clone()
            filtered = F.conv2d(odd, down[0], groups=channels).add_(F.conv2d(even, down[1], groups=channels))
            out[..., start : start + step] = filtered
        return out


class ResBlock(nn.Module):
    def __init__(self, channels: int, kernel: int):
        super().__init__()
        self.convs1 = nn.ModuleList(Conv(channels, channels, kernel, dilation) for dilation in _DILATIONS)
        self.convs2 = nn.ModuleList(Conv(channels, channels, kernel) for _ in _DILATIONS)
        self.activations = nn.ModuleList(Activation(channels) for _ in range(2 * len(_DILATIONS)))

    def forward(self, x: Tensor, taps: Tensor) -> Tensor:
        for i, (first, second) in enumerate(zip(self.convs1, self.convs2, strict=True)):
            x = second(self.activations[2 * i + 1](first(self.activations[2 * i](x, taps)), taps)).add_(x)
        return x


class Vocoder(nn.Module):
    """Log-mel (batch, bands, frames) to samples (batch, 1, frames · hop) in [-1, 1]."""

    # No sample depends on a frame further away than this.
    context_frames = 48

    def __init__(self, shape: VocoderShape):
        super().__init__()
        self.shape = shape
        widths = [shape.width >> stage for stage in range(len(shape.upsample_rates) + 1)]
        self.conv_pre = Conv(shape.mel_bands, shape.width, 7)
        self.ups = nn.ModuleList(
            nn.Sequential(Upsample(width, rate)) for width, rate in zip(widths, shape.upsample_rates, strict=False)
        )
        self.resblocks = nn.ModuleList(ResBlock(width, kernel) for width in widths[1:] for kernel in _BLOCK_KERNELS)
        self.activation_post = Activation(widths[-1])
        self.conv_post = Conv(widths[-1], 1, 7, bias=shape.version == 1)

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor], *, preset: str) -> "Vocoder":
        """A float32 CPU model in eval mode. Weight normalisation may be in either of torch's forms, or folded."""
        return filled(lambda: cls(look_up(PRESETS, preset)), _folded(state))

    def forward(self, mel: Tensor) -> Tensor:
        taps = lowpass_filter().to(mel.device)
        x = self.conv_pre(mel.to(self.conv_pre.weight.dtype)[:, :, None].contiguous(memory_format=torch.channels_last))
        for stage, upsample in enumerate(self.ups):
            x = upsample(x)
            x = sum(self.resblocks[3 * stage + i](x, taps) for i in range(3)) / 3
        wave: Tensor = self.conv_post(self.activation_post(x, taps))[:, :, 0]
        return wave.tanh() if self.shape.version == 1 else wave.clamp(-1, 1)


def _folded(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The state with plain `weight`s and without the constant filters."""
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
