"""Telling cheaply whether an encoder's weights have changed, since latent statistics hold for one encoder only."""

from collections.abc import Mapping

import torch
from torch import Tensor

from treadle.videotokenizer.networks.interface import Network

_VALUES = 16  # Of each weight.


def sample_encoder(network: Network, weights: Mapping[str, Tensor]) -> Tensor:
    """Return a float32 copy of a few values from each of the encoder's weights in this state dict."""
    prefixes = tuple(f"{child}." for child in network._halves["encoder"])
    chosen = (weights[key].detach().flatten() for key in sorted(weights) if key.startswith(prefixes))
    return torch.cat([torch.empty(0), *(each[:: 1 + len(each) // _VALUES].float().cpu() for each in chosen)])


def encoder_changed(before: Tensor, after: Tensor) -> bool:
    """Compare two samples. Rounding to another precision is no change, nor is leaving the encoder out."""
    roundings = (before.to(dtype).float() for dtype in (torch.float32, torch.bfloat16, torch.float16))
    return len(after) > 0 and not any(torch.equal(rounded, after) for rounded in roundings)
