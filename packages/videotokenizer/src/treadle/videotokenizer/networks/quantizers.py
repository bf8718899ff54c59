"""Bottlenecks that turn latents (..., channels) into integer indices.

They compute in float32 and integers whatever the model's dtype: bfloat16 cannot count past 256.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

COMMITMENT_WEIGHT = 0.25
ENTROPY_WEIGHT = 0.1
ENTROPY_TEMPERATURE = 0.01


class Quantized(NamedTuple):
    """A quantizer's result: `codes` (..., channels) that pass gradients, and int32 `indices` (..., [stages])."""

    codes: Tensor
    indices: Tensor


class Quantizer(nn.Module):
    """The base of the discrete bottlenecks. Called on float32 latents, one returns `Quantized`."""

    def to_codes(self, indices: Tensor) -> Tensor:
        """Return the float32 codes that indices stand for."""
        raise NotImplementedError

    def loss(self, latents: Tensor, indices: Tensor, weight: Tensor | None) -> Tensor | None:
        """Return the training loss at each position (...), if any. `weight` (...) weighs positions in batch terms."""
        return None


def straight_through(value: Tensor, carrier: Tensor) -> Tensor:
    """Return exactly `value`, with the gradient of `carrier`."""
    return value.detach() + (carrier - carrier.detach())


class FSQ(Quantizer):
    """Finite scalar quantization (arXiv 2309.15505): each channel is squashed and rounded to one of a few levels."""

    levels: Tensor
    radix: Tensor

    def __init__(self, levels: tuple[int, ...]) -> None:
        super().__init__()
        # Integer buffers, which `.to(dtype)` leaves alone. The first channel is the least significant digit.
        radix = [math.prod(levels[:channel]) for channel in range(len(levels))]
        self.register_buffer("levels", torch.tensor(levels, device="cpu"), persistent=False)
        self.register_buffer("radix", torch.tensor(radix, device="cpu"), persistent=False)

    def forward(self, latents: Tensor) -> Quantized:
        reach = (self.levels - 1).float() * 1.001 / 2
        offset = (1 - self.levels % 2).float() / 2
        bounded = reach * torch.tanh(latents + torch.atanh(offset / reach)) - offset
        codes = straight_through(bounded.round(), bounded) / (self.levels // 2)
        return Quantized(codes, self.to_indices(codes.detach()))

    def to_indices(self, codes: Tensor) -> Tensor:
        half = self.levels // 2
        digits = (codes.float() * half).round().long() + half
        return (digits * self.radix).sum(-1).int()

    def to_codes(self, indices: Tensor) -> Tensor:
        half = self.levels // 2
        return (indices.long().unsqueeze(-1) // self.radix % self.levels - half).float() / half


class ResidualFSQ(Quantizer):
    """FSQ in stages: each quantizes what the earlier ones left, and the codes are summed."""

    def __init__(self, levels: tuple[int, ...], stages: int) -> None:
        super().__init__()
        self.stage, self.stages = FSQ(levels), stages

    def forward(self, latents: Tensor) -> Quantized:
        results = []
        for _ in range(self.stages):
            results.append(self.stage(latents))
            latents = latents - results[-1].codes.detach()
        codes, indices = zip(*results, strict=True)
        return Quantized(torch.stack(codes, dim=-2).sum(-2), torch.stack(indices, dim=-1))

    def to_codes(self, indices: Tensor) -> Tensor:
        return self.stage.to_codes(indices).sum(-2)


class LFQ(Quantizer):
    """Lookup-free quantization (arXiv 2310.05737): the sign of each channel is one bit, the first the lowest."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.channels = channels

    def forward(self, latents: Tensor) -> Quantized:
        indices = self.to_indices(latents)
        return Quantized(straight_through(self.to_codes(indices), latents), indices)

    def to_indices(self, codes: Tensor) -> Tensor:
        return ((codes > 0) * 2 ** torch.arange(self.channels, device=codes.device)).sum(-1).int()

    def to_codes(self, indices: Tensor) -> Tensor:
        bits = indices.long().unsqueeze(-1) // 2 ** torch.arange(self.channels, device=indices.device) % 2
        return bits.float() * 2 - 1

    def loss(self, latents: Tensor, indices: Tensor, weight: Tensor | None) -> Tensor:
        """Return commitment, plus each position's entropy over the codes, minus that of the batch's mean use."""
        commitment = (latents - self.to_codes(indices)).square().mean(-1)
        # A softmax of −distance² / temperature over all codes makes the channels independent bits.
        logits = 4 * latents / ENTROPY_TEMPERATURE
        chance_of_one = logits.sigmoid()
        own_entropy = (F.softplus(logits) - logits * chance_of_one).sum(-1)
        # The mean use of all codes is a product of two half-width tables, so positions × codes is never built.
        bits = chance_of_one.reshape(-1, self.channels)
        low, high = _joint(bits[:, : self.channels // 2]), _joint(bits[:, self.channels // 2 :])
        share = torch.ones_like(bits[:, :1]) if weight is None else weight.reshape(-1, 1).float()
        use = (low * share / share.sum().clamp_min(1e-12)).T @ high
        batch_entropy = -(use * use.clamp_min(1e-12).log()).sum()
        return COMMITMENT_WEIGHT * commitment + ENTROPY_WEIGHT * (own_entropy - batch_entropy)


def _joint(bits: Tensor) -> Tensor:
    """Return the probabilities (positions, 2**n) of all outcomes of n independent bits (positions, n)."""
    table = bits.new_ones(bits.shape[0], 1)
    for bit in bits.unbind(1):
        table = torch.cat([table * (1 - bit[:, None]), table * bit[:, None]], dim=1)
    return table


class VQ(Quantizer):
    """Vector quantization (arXiv 1711.00937): the nearest entry of a learned codebook."""

    def __init__(self, size: int, channels: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(size, channels)
        nn.init.uniform_(self.embedding.weight, -1, 1)

    def forward(self, latents: Tensor) -> Quantized:
        indices = self.to_indices(latents.detach())
        return Quantized(straight_through(self.to_codes(indices), latents), indices)

    def to_indices(self, codes: Tensor) -> Tensor:
        book = self.embedding.weight.detach().float()
        lengths = book.square().sum(1)
        # In blocks, to bound the table of distances.
        blocks = codes.float().reshape(-1, book.shape[1]).split(max(1, 2**24 // self.embedding.num_embeddings))
        nearest = [torch.addmm(lengths, block, book.T, alpha=-2).argmin(1) for block in blocks]
        return torch.cat(nearest).view(codes.shape[:-1]).int()

    def to_codes(self, indices: Tensor) -> Tensor:
        return F.embedding(indices.long(), self.embedding.weight).float()

    def loss(self, latents: Tensor, indices: Tensor, weight: Tensor | None) -> Tensor:
        """Return a loss that pulls the entries to the latents, and the latents, more weakly, to the entries."""
        entries = self.to_codes(indices)
        pull = (entries - latents.detach()).square() + COMMITMENT_WEIGHT * (latents - entries.detach()).square()
        return pull.mean(-1)
