"""What a causal network remembers between the chunks of one clip."""

from dataclasses import dataclass, field

from torch import Tensor, nn


@dataclass
class StreamState:
    """The state of one clip on its way through an encoder or a decoder. Layers hold none, so streams share a model.

    Attributes:
        context: How many latent frames attention over time sees, the current one included. None is all of them.
        started: Whether a chunk has gone through. The network's caller sets it.
        past: The frames that each layer has kept for the next chunk.
    """

    context: int | None = None
    started: bool = False
    past: dict[nn.Module, Tensor] = field(default_factory=dict)


def is_first_chunk(stream: StreamState | None) -> bool:
    """Return whether the input begins with the clip's first frame. A whole clip, which has no stream, does."""
    return stream is None or not stream.started
