"""What a causal network remembers between the chunks of one clip."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn


@dataclass
class Stream:
    """The state of one clip on its way through an encoder or a decoder. Layers hold none, so streams share a model.

    Attributes:
        context: How many latent frames temporal attention sees, the current one included. None is all of them.
        started: Whether a chunk has gone through. Only the first chunk holds the frame that is coded alone.
        past: Each temporal layer's latest input frames.
    """

    context: int | None = None
    started: bool = False
    past: dict[nn.Module, Tensor] = field(default_factory=dict)


def is_first_chunk(stream: Stream | None) -> bool:
    """A whole clip, which has no stream, is its own first chunk."""
    return stream is None or not stream.started


def exchange_past(x: Tensor, layer: nn.Module, stream: Stream | None, *, keep: int) -> Tensor | None:
    """Store the clip's last `keep` frames for `layer`, and return those stored before: None at the clip's start."""
    if stream is None:
        return None
    past = stream.past.get(layer)
    latest = x if x.shape[1] >= keep else with_past(x, past)
    stream.past[layer] = latest[:, -keep:].clone()  # A view would keep the whole chunk alive.
    return past


def with_past(x: Tensor, past: Tensor | None) -> Tensor:
    """Put the past frames before x. At the clip's start they are two copies of its first frame."""
    return torch.cat([x[:, :1], x[:, :1], x] if past is None else [past, x], dim=1)
