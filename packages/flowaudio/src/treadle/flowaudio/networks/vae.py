"""MMAudio's VAE between log-mel frames and latents, made of magnitude-preserving layers (arXiv 2312.02696)."""

import math
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.flowaudio.networks.weights import build_with_weights, preset_named


@dataclass(frozen=True)
class VAEShape:
    mel_bands: int
    latent_dim: int
    width: int


PRESETS = {
    "vae_16k": VAEShape(80, 20, 384),
    "vae_44k": VAEShape(128, 40, 512),
    "tiny_vae_16k": VAEShape(80, 20, 8),
    "tiny_vae_44k": VAEShape(128, 40, 12),
}


def _unit_rms(x: Tensor) -> Tensor:
    return x / (1e-4 + x.square().mean(1, keepdim=True).sqrt())


def _scaled_silu(x: Tensor) -> Tensor:
    return F.silu(x) / 0.596  # The RMS of SiLU on a unit Gaussian.


def _residual_sum(skip: Tensor, branch: Tensor) -> Tensor:
    return torch.lerp(skip, branch, 0.3) / math.sqrt(0.58)  # 0.7² + 0.3², so that the sum keeps unit variance.


class UnitConv(nn.Module):
    """A convolution that scales each filter to unit length. The stored weights stay raw, as in the checkpoints."""

    def __init__(self, inputs: int, outputs: int, kernel: int):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, inputs, kernel).normal_())

    def forward(self, x: Tensor) -> Tensor:
        # Scaling the output instead of the filters saves a copy of weights that are far larger than it.
        filters = self.weight.flatten(1)
        length = torch.linalg.vector_norm(filters, dim=1, keepdim=True) + 1e-4 * math.sqrt(filters.shape[1])
        scaled: Tensor = F.conv1d(x, self.weight, padding=self.weight.shape[2] // 2) / length
        return scaled


class VAEBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int):
        super().__init__()
        self.conv1 = UnitConv(inputs, outputs, 3)
        self.conv2 = UnitConv(outputs, outputs, 3)
        self.nin_shortcut = nn.Identity() if inputs == outputs else UnitConv(inputs, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        x = _unit_rms(x)
        return _residual_sum(self.nin_shortcut(x), self.conv2(_scaled_silu(self.conv1(_scaled_silu(x)))))


class VAEAttention(nn.Module):
    def __init__(self, width: int):
        super().__init__()
        self.qkv = UnitConv(width, 3 * width, 1)
        self.proj_out = UnitConv(width, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = _unit_rms(self.qkv(x).unflatten(1, (-1, 3))).permute(2, 0, 3, 1).contiguous()
        return _residual_sum(x, self.proj_out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2)))


def _middle(width: int) -> nn.Sequential:
    layers = {"block_1": VAEBlock(width, width), "attn_1": VAEAttention(width), "block_2": VAEBlock(width, width)}
    return nn.Sequential(OrderedDict(layers, clamp=nn.Hardtanh(-256, 256)))


class VAELevel(nn.Module):
    def __init__(self, inputs: int, outputs: int, blocks: int, *, down: bool = False, up: bool = False):
        super().__init__()
        self.block = nn.ModuleList(VAEBlock(outputs if i else inputs, outputs) for i in range(blocks))
        self.downsample, self.upsample = nn.Sequential(), nn.Sequential()
        if down:
            self.downsample.add_module("conv1", UnitConv(outputs, outputs, 1))
            self.downsample.add_module("halve", nn.AvgPool1d(2))
            self.downsample.add_module("conv2", UnitConv(outputs, outputs, 1))
        if up:
            self.upsample.add_module("repeat", nn.Upsample(scale_factor=2))
            self.upsample.add_module("conv", UnitConv(outputs, outputs, 3))

    def forward(self, x: Tensor) -> Tensor:
        for block in self.block:
            x = block(x).clamp(-256, 256)
        out: Tensor = self.upsample(self.downsample(x))
        return out


class VAEEncoder(nn.Module):
    def __init__(self, shape: VAEShape):
        super().__init__()
        w = shape.width
        self.conv_in = UnitConv(shape.mel_bands, w, 3)
        self.down = nn.Sequential(VAELevel(w, w, 2, down=True), VAELevel(w, 2 * w, 2), VAELevel(2 * w, 4 * w, 2))
        self.mid = _middle(4 * w)
        self.conv_out = UnitConv(4 * w, 2 * shape.latent_dim, 3)
        self.learnable_gain = nn.Parameter(torch.zeros(()))

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.conv_out(_scaled_silu(self.mid(self.down(self.conv_in(x))))) * (1 + self.learnable_gain)
        return out


class VAEDecoder(nn.Module):
    def __init__(self, shape: VAEShape):
        super().__init__()
        w = shape.width
        self.conv_in = UnitConv(shape.latent_dim, 4 * w, 3)
        self.mid = _middle(4 * w)
        self.up = nn.ModuleList([VAELevel(2 * w, w, 3), VAELevel(4 * w, 2 * w, 3, up=True), VAELevel(4 * w, 4 * w, 3)])
        self.conv_out = UnitConv(w, shape.mel_bands, 3)
        self.learnable_gain = nn.Parameter(torch.zeros(()))

    def forward(self, x: Tensor) -> Tensor:
        x = self.mid(self.conv_in(x))
        for level in reversed(self.up):
            x = level(x)
        out: Tensor = self.conv_out(_scaled_silu(x)) * (1 + self.learnable_gain)
        return out


class AudioVAE(nn.Module):
    """MMAudio's VAE, which turns log-mel frames into latents and back. Build one with `from_state_dict`.

    Args:
        shape: The sizes, as in the attribute `shape` of another `AudioVAE`.
        encoder: Whether to build the half that `encode` needs.
        decoder: Whether to build the half that `decode` needs.

    Attributes:
        data_mean: The mean of each log-mel band, (1, bands, 1). `encode` and `decode` apply it themselves.
        data_std: The standard deviation of each band, (1, bands, 1).
    """

    data_mean: Tensor
    data_std: Tensor

    def __init__(self, shape: VAEShape, *, encoder: bool = True, decoder: bool = True):
        super().__init__()
        self.shape = shape
        if encoder:
            self.encoder = VAEEncoder(shape)
        if decoder:
            self.decoder = VAEDecoder(shape)
        self.register_buffer("data_mean", torch.zeros(1, shape.mel_bands, 1))
        self.register_buffer("data_std", torch.ones(1, shape.mel_bands, 1))

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor], *, preset: str) -> "AudioVAE":
        """Return a float32 VAE on the CPU, in eval mode, that holds the given weights.

        Args:
            state: A state dict with MMAudio's keys.
            preset: `"vae_16k"` or `"vae_44k"`.

        Raises:
            ValueError: The weights do not fit the preset. The message names the keys.
        """
        return build_with_weights(lambda: cls(preset_named(PRESETS, preset)), state)

    def encode(self, mel: Tensor) -> tuple[Tensor, Tensor]:
        """Turn log-mel frames, (batch, bands, 2N), into a mean and a log-variance, each (batch, channels, N)."""
        mean, logvar = self.encoder(((mel - self.data_mean) / self.data_std).to(self.data_std.dtype)).chunk(2, dim=1)
        return mean, logvar.clamp(-30, 20)

    def decode(self, latent: Tensor) -> Tensor:
        """Turn latents, (batch, channels, N), into log-mel frames, (batch, bands, 2N)."""
        mel: Tensor = self.decoder(latent.to(self.data_std.dtype)) * self.data_std + self.data_mean
        return mel
