"""The interface between a network and the rest of the package."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from torch import Tensor, nn

from treadle.videotokenizer.networks.config import NetworkConfig
from treadle.videotokenizer.networks.quantizers import Quantizer

Half = Literal["encoder", "decoder"]
HALVES: tuple[Half, ...] = ("encoder", "decoder")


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


class Network(nn.Module, ABC):
    """A causal autoencoder, built from its config alone. It codes a clip's first frame alone, and the rest in groups.

    A `Tokenizer` takes the network's children as its own. So they hold every weight and buffer, their names begin the
    keys, and their order is that of an optimizer's state. Two are called `encoder` and `decoder`: those are compiled.

    Attributes:
        halves: The names of the children that each half needs. A quantizer belongs to both, and is not listed.
        block_type: The kind of module that FSDP shards one at a time.
        quantizer: The bottleneck of a discrete network.
    """

    halves: ClassVar[Mapping[Half, tuple[str, ...]]]
    block_type: ClassVar[type[nn.Module]]
    quantizer: Quantizer | None

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.config = config

    @abstractmethod
    def encode(self, video: Tensor, stream: StreamState | None = None) -> Tensor:
        """Map pixels (batch, 3, frames, height, width) to latents (batch, channels, frames', height', width').

        The pixels fill whole tokens. They are a whole clip, or with `stream` its next chunk. The latents have not
        passed the bottleneck: a VAE gives its means, then as many channels of log variances.
        """

    @abstractmethod
    def decode(self, codes: Tensor, stream: StreamState | None = None) -> Tensor:
        """Map latents that have passed the bottleneck back to pixels. The shapes and `stream` are as in `encode`."""

    @abstractmethod
    def checkpoint_activations(self, enabled: bool) -> None:
        """Recompute each block in the backward pass, in place of keeping its activations."""

    def fingerprint_settings(self) -> list[int | str]:
        """Return the settings that change the tokens but no weight's shape. Token files store a hash of them."""
        return [self.config.bottleneck, self.config.spatial_compression, self.config.frames_per_token]

    def fit_linear_start(self, video: Tensor) -> None:
        """Set the weights of a new network to a linear codec, fitted to a batch of clips that fill whole tokens."""
        raise ValueError("This network has no linear start. Set init=random.")

    @classmethod
    def key_prefixes(cls, half: Half | None = None) -> tuple[str, ...]:
        """Return how the keys of one half begin, or those of both."""
        children = [child for each in HALVES if half in (None, each) for child in cls.halves[each]]
        return tuple(f"{child}." for child in (*children, "quantizer"))
