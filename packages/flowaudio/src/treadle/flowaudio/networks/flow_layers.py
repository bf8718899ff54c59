"""The layers of the flow network. Sequences are (batch, length, channels) throughout."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.flowaudio.kernels.switch import use_tuned_kernels


class SequenceConv(nn.Conv1d):
    """A convolution along the sequence that keeps its length."""

    def __init__(self, inputs: int, outputs: int, kernel: int, *, bias: bool = True):
        super().__init__(inputs, outputs, kernel, padding=kernel // 2, bias=bias)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.transpose(1, 2)).transpose(1, 2)


def projection(inputs: int, outputs: int, kernel: int, *, bias: bool = True) -> nn.Module:
    return nn.Linear(inputs, outputs, bias=bias) if kernel == 1 else SequenceConv(inputs, outputs, kernel, bias=bias)


class GatedMLP(nn.Module):
    def __init__(self, width: int, kernel: int):
        super().__init__()
        hidden = -(-(8 * width // 3) // 256) * 256
        self.w1 = projection(width, hidden, kernel, bias=False)
        self.w2 = projection(hidden, width, kernel, bias=False)
        self.w3 = projection(width, hidden, kernel, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.w2(F.silu(self.w1(x)) * self.w3(x))
        return out


class TimeEmbedding(nn.Module):
    def __init__(self, width: int, features: int, scale: float):
        super().__init__()
        self.features = features
        self.scale = scale
        self.mlp = nn.Sequential(nn.Linear(features, width), nn.SiLU(), nn.Linear(width, width))

    def forward(self, t: Tensor, dtype: torch.dtype) -> Tensor:
        """Embed (batch,) times as (batch, width)."""
        # Always float32, and in this order: version 2's angles reach 10,000, where every rounding shows.
        exponents = torch.arange(0, self.features, 2, dtype=torch.float32, device=t.device) / self.features
        angles = t.float()[:, None] * (self.scale * (1.0 / 10_000**exponents))
        out: Tensor = self.mlp(torch.cat([angles.cos(), angles.sin()], dim=-1).to(dtype))
        return out


def rotations(length: int, head_width: int, step: float, device: torch.device) -> Tensor:
    """Return RoPE's float32 (2, length, head_width / 2) cosines and sines, for tokens `step` latents apart."""
    exponents = torch.arange(0, head_width, 2, dtype=torch.float32, device=device) / head_width
    angles = torch.arange(length, dtype=torch.float32, device=device)[:, None] * (step / 10_000**exponents)
    return torch.stack([angles.cos(), angles.sin()])


def modulate(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return torch.addcmul(shift, F.layer_norm(x, x.shape[-1:]), 1 + scale)


class HeadNorm(nn.Module):
    """Applies RMSNorm to each attention head, and then RoPE, both in float32."""

    def __init__(self, head_width: int):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(head_width))

    def forward(self, x: Tensor, rotation: Tensor | None) -> Tensor:
        y = F.rms_norm(x.float(), x.shape[-1:], self.weight.float(), eps=2**-23)
        if rotation is not None and use_tuned_kernels("rotation", y):
            pairs = torch.view_as_complex(y.unflatten(-1, (-1, 2)))
            y = torch.view_as_real(pairs * torch.complex(*rotation)).flatten(-2)
        elif rotation is not None:
            (a, b), (cos, sin) = y.unflatten(-1, (-1, 2)).unbind(-1), rotation
            y = torch.stack([a * cos - b * sin, a * sin + b * cos], dim=-1).flatten(-2)
        return y.to(x.dtype)


class AttentionInputs(nn.Module):
    def __init__(self, width: int, heads: int):
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.q_norm = HeadNorm(width // heads)
        self.k_norm = HeadNorm(width // heads)

    def forward(self, x: Tensor, rotation: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """Return queries, keys and values, each (batch, heads, length, head width)."""
        q, k, v = self.qkv(x).unflatten(-1, (self.heads, -1, 3)).permute(4, 0, 2, 1, 3).contiguous()
        return self.q_norm(q, rotation), self.k_norm(k, rotation), v


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


class ModulatedBlock(nn.Module):
    """A transformer block for one sequence, whose norms and gates are set by a condition (adaLN).

    Called alone, it attends to itself. One that is not `updated` only gives keys and values to a `JointBlock`.
    """

    def __init__(self, width: int, heads: int, kernel: int, *, updated: bool = True):
        super().__init__()
        self.attn = AttentionInputs(width, heads)
        if updated:
            self.linear1 = projection(width, width, kernel)
            self.ffn = GatedMLP(width, kernel)
        self.adaLN_modulation = nn.Sequential(nn.SiLU(), nn.Linear(width, (6 if updated else 2) * width))

    def modulation(self, condition: Tensor, rows: Tensor | None = None) -> tuple[Tensor, ...]:
        """Return the shift, scale and gate of attention and then of the MLP; with `rows`, for `condition[rows]`."""
        out: Tensor = self.adaLN_modulation(condition)
        if rows is not None:
            out = out.index_select(0, rows.flatten()).unflatten(0, rows.shape)
        return tuple(out.split(condition.shape[-1], dim=-1))

    def attention_inputs(
        self, x: Tensor, modulation: tuple[Tensor, ...], rotation: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        qkv: tuple[Tensor, Tensor, Tensor] = self.attn(modulate(x, *modulation[:2]), rotation)
        return qkv

    def update(self, x: Tensor, attended: Tensor, modulation: tuple[Tensor, ...]) -> Tensor:
        attention_gate, shift, scale, gate = modulation[2:]
        x = torch.addcmul(x, attention_gate, self.linear1(attended))
        return torch.addcmul(x, gate, self.ffn(modulate(x, shift, scale)))

    def forward(self, x: Tensor, condition: Tensor, rows: Tensor, rotation: Tensor) -> Tensor:
        modulation = self.modulation(condition, rows)
        return self.update(x, attend(*self.attention_inputs(x, modulation, rotation)), modulation)


class JointBlock(nn.Module):
    """Three blocks, for the latents, the clip tokens and the text, that share one attention.

    The `last` one updates only the latents, since nothing reads the other two after it.
    """

    def __init__(self, width: int, heads: int, *, last: bool):
        super().__init__()
        self.last = last
        self.latent_block = ModulatedBlock(width, heads, 3)
        self.clip_block = ModulatedBlock(width, heads, 3, updated=not last)
        self.text_block = ModulatedBlock(width, heads, 1, updated=not last)

    def forward(
        self,
        streams: tuple[Tensor, Tensor, Tensor],
        overall: Tensor,
        timed: Tensor,
        rows: Tensor,
        stream_rotations: tuple[Tensor, Tensor, None],
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Update (latent, clip, text). Latents are conditioned on `timed[rows]`, the others on `overall`."""
        blocks = (self.latent_block, self.clip_block, self.text_block)
        modulations = (blocks[0].modulation(timed, rows), blocks[1].modulation(overall), blocks[2].modulation(overall))
        inputs = map(ModulatedBlock.attention_inputs, blocks, streams, modulations, stream_rotations)
        q, k, v = (torch.cat(tensors, dim=2) for tensors in zip(*inputs, strict=True))
        latent, clip, text = streams
        if self.last:
            return blocks[0].update(latent, attend(q[:, :, : latent.shape[1]], k, v), modulations[0]), clip, text
        attended = attend(q, k, v).split([x.shape[1] for x in streams], dim=1)
        latent, clip, text = map(ModulatedBlock.update, blocks, streams, attended, modulations)
        return latent, clip, text


class FinalLayer(nn.Module):
    def __init__(self, width: int, outputs: int):
        super().__init__()
        self.adaLN_modulation = nn.Sequential(nn.SiLU(), nn.Linear(width, 2 * width))
        self.conv = SequenceConv(width, outputs, 7)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        out: Tensor = self.conv(modulate(x, *self.adaLN_modulation(condition).chunk(2, dim=-1)))
        return out
