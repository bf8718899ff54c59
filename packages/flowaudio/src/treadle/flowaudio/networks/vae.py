"""MMAudio's VAE between log-mel frames and latents, made of magnitude-preserving layers (arXiv 2312.02696)."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.flowaudio.networks.weights import filled, look_up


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


def _unit(x: Tensor) -> Tensor:
    return x / (1e-4 + x.square().mean(1, keepdim=True).sqrt())


def _act(x: Tensor) -> Tensor:
    return F.silu(x) / 0.596


def _mix(skip: Tensor, branch: Tensor) -> Tensor:
    return torch.lerp(skip, branch, 0.3) / math.sqrt(0.58)


class UnitConv(nn.Module):
    """A convolution whose filters act at unit length. The stored weights stay raw, as in the checkpoints."""

    def __init__(self, inputs: int, outputs: int, kernel: int):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, inputs, kernel).normal_())

    def forward(self, x: Tensor) -> Tensor:
        # Scaling the output instead of the filters saves a copy of weights that are far larger than it.
        filters = self.weight.flatten(1)
        length = torch.linalg.vector_norm(filters, dim=1, keepdim=True) + 1e-4 * math.sqrt(filters.shape[1])
        scaled: Tensor = F.conv1d(x, self.weight, padding=self.weight.shape[2] // 2) / length
        return scaled


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int):
        super().__init__()
        self.conv1 = UnitConv(inputs, outputs, 3)
        self.conv2 = UnitConv(outputs, outputs, 3)
        self.nin_shortcut = nn.Identity() if inputs == outputs else UnitConv(inputs, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        x = _unit(x)
        return _mix(self.nin_shortcut(x), self.conv2(_act(self.conv1(_act(x)))))


class Attention(nn.Module):
    def __init__(self, width: int):
        super().__init__()
        self.qkv = UnitConv(width, 3 * width, 1)
        self.proj_out = UnitConv(width, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = _unit(self.qkv(x).unflatten(1, (-1, 3))).permute(2, 0, 3, 1).contiguous()
        return _mix(x, self.proj_out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2)))


class Middle(nn.Module):
    def __init__(self, width: int):
        super().__init__()
        self.block_1 = Block(width, width)
        self.attn_1 = Attention(width)
        self.block_2 = Block(width, width)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.block_2(self.attn_1(self.block_1(x)))
        return out.clamp(-256, 256)


class Downsample(nn.Module):
    def __init__(self, width: int):
        super().__init__()
        self.conv1 = UnitConv(width, width, 1)
        self.conv2 = UnitConv(width, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.conv2(F.avg_pool1d(self.conv1(x), 2))
        return out


class Upsample(nn.Module):
    def __init__(self, width: int):
        super().__init__()
        self.conv = UnitConv(width, width, 3)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.conv(x.repeat_interleave(2, dim=2))
        return out


class Level(nn.Module):
    def __init__(self, inputs: int, outputs: int, blocks: int, *, down: bool = False, up: bool = False):
        super().__init__()
        self.block = nn.ModuleList(Block(outputs if i else inputs, outputs) for i in range(blocks))
        self.downsample = Downsample(outputs) if down else nn.Identity()
        self.upsample = Upsample(outputs) if up else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        for block in self.block:
            x = block(x).clamp(-256, 256)
        out: Tensor = self.upsample(self.downsample(x))
        return out


class Encoder(nn.Module):
    def __init__(self, shape: VAEShape):
        super().__init__()
        w = shape.width
        self.conv_in = UnitConv(shape.mel_bands, w, 3)
        self.down = nn.Sequential(Level(w, w, 2, down=True), Level(w, 2 * w, 2), Level(2 * w, 4 * w, 2))
        self.mid = Middle(4 * w)
        self.conv_out = UnitConv(4 * w, 2 * shape.latent_dim, 3)
        self.learnable_gain = nn.Parameter(torch.zeros(()))

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.conv_out(_act(self.mid(self.down(self.conv_in(x))))) * (1 + self.learnable_gain)
        return out


class Decoder(nn.Module):
    def __init__(self, shape: VAEShape):
        super().__init__()
        w = shape.width
        self.conv_in = UnitConv(shape.latent_dim, 4 * w, 3)
        self.mid = Middle(4 * w)
        self.up = nn.ModuleList([Level(2 * w, w, 3), Level(4 * w, 2 * w, 3, up=True), Level(4 * w, 4 * w, 3)])
        self.conv_out = UnitConv(w, shape.mel_bands, 3)
        self.learnable_gain = nn.Parameter(torch.zeros(()))

    def forward(self, x: Tensor) -> Tensor:
        x = self.mid(self.conv_in(x))
        for level in reversed(self.up):
            x = level(x)
        out: Tensor = self.conv_out(_act(x)) * (1 + self.learnable_gain)
        return out


class AudioVAE(nn.Module):
    """Log-mel (batch, bands, 2N) to latents (batch, channels, N) and back. Either half can be left out."""

    data_mean: Tensor
    data_std: Tensor

    def __init__(self, shape: VAEShape, *, encoder: bool = True, decoder: bool = True):
        super().__init__()
        self.shape = shape
        if encoder:
            self.encoder = Encoder(shape)
        if decoder:
            self.decoder = Decoder(shape)
        self.register_buffer("data_mean", torch.zeros(1, shape.mel_bands, 1))
        self.register_buffer("data_std", torch.ones(1, shape.mel_bands, 1))

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor], *, preset: str) -> "AudioVAE":
        """A float32 CPU model in eval mode, from MMAudio's keys."""
        return filled(lambda: cls(look_up(PRESETS, preset)), state)

    def encode(self, mel: Tensor) -> tuple[Tensor, Tensor]:
        """The posterior's mean and log-variance."""
        mean, logvar = self.encoder(((mel - self.data_mean) / self.data_std).to(self.data_std.dtype)).chunk(2, dim=1)
        return mean, logvar.clamp(-30, 20)

    def decode(self, latent: Tensor) -> Tensor:
        mel: Tensor = self.decoder(latent.to(self.data_std.dtype)) * self.data_std + self.data_mean
        return mel
