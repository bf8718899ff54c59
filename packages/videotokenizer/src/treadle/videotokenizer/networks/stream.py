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


def with_past(x: Tensor, layer: nn.Module, stream: Stream | None, *, keep: int) -> Tensor:
    """Put the frames that `layer` kept before x's, or two copies of the clip's first frame; then keep the last `keep`."""
    if stream is None or not stream.started:
        joined = torch.cat([x[:, :1], x[:, :1], x], dim=1)
    else:
        joined = torch.cat([stream.past[layer], x], dim=1)
    if stream is not None:
        stream.past[layer] = joined[:, -keep:].clone()  # A view would keep the whole chunk alive.
    return joined
