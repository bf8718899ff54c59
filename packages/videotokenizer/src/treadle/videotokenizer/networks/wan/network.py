from collections.abc import Callable

import torch
from torch import Tensor

from treadle.videotokenizer.networks.interface import Network, StreamState, is_first_chunk
from treadle.videotokenizer.networks.wan.architecture import WanArchitecture
from treadle.videotokenizer.networks.wan.blocks import WanResBlock
from treadle.videotokenizer.networks.wan.halves import WanDecoder, WanEncoder, WanHalf
from treadle.videotokenizer.networks.wan.layers import Pointwise

# The pixels of one pass without gradients, unless a single latent frame has more. It is 8 frames of 256×256.
PASS_PIXELS = 2**19


class WanNetwork(Network):
    """An encoder and a decoder, with a 1×1×1 convolution on each side of the posterior between them."""

    halves = {"encoder": ("encoder", "conv1"), "decoder": ("conv2", "decoder")}  # noqa: RUF012
    block_type = WanResBlock
    attends_over_time = False
    config: WanArchitecture

    def __init__(self, config: WanArchitecture) -> None:
        super().__init__(config)
        self.encoder = WanEncoder(config)
        self.conv1 = Pointwise(2 * config.latent_channels, 2 * config.latent_channels)
        self.quantizer = None
        self.conv2 = Pointwise(config.latent_channels, config.latent_channels)
        self.decoder = WanDecoder(config)

    def encode(self, video: Tensor, stream: StreamState | None = None) -> Tensor:
        time = self.config.frames_per_token
        return _in_passes(self._encode, video, stream, unit=time, unit_pixels=time * video[:, 0, 0].numel())

    def decode(self, codes: Tensor, stream: StreamState | None = None) -> Tensor:
        cell = self.config.frames_per_token * self.config.spatial_compression**2
        return _in_passes(self._decode, codes, stream, unit=1, unit_pixels=cell * codes[:, 0, 0].numel())

    def checkpoint_activations(self, enabled: bool) -> None:
        for half in self.children():
            if isinstance(half, WanHalf):
                half.checkpoint_activations = enabled

    def _encode(self, video: Tensor, stream: StreamState | None) -> Tensor:
        latents: Tensor = self.conv1(self.encoder(video) if stream is None else self.encoder(video, stream))
        return latents.movedim(4, 1)

    def _decode(self, codes: Tensor, stream: StreamState | None) -> Tensor:
        features = self.conv2(codes.movedim(1, 4))
        pixels: Tensor = self.decoder(features) if stream is None else self.decoder(features, stream)
        return pixels


def _in_passes(
    run: Callable[[Tensor, StreamState | None], Tensor],
    x: Tensor,
    stream: StreamState | None,
    *,
    unit: int,
    unit_pixels: int,
) -> Tensor:
    """Run a long input through a half as a stream, unless gradients are on.

    Wan is wide at full resolution: whole, one activation of 81 frames at 720p would take 29 GB.

    Args:
        unit: How many of x's frames belong to one latent frame.
        unit_pixels: How many pixels those stand for, in the whole batch.
    """
    step = unit * max(1, PASS_PIXELS // max(1, unit_pixels))
    first = step + is_first_chunk(stream)
    if torch.is_grad_enabled() or x.shape[2] <= first:
        return run(x, stream)
    stream, outputs = stream or StreamState(), []
    for part in (x[:, :, :first], *x[:, :, first:].split(step, dim=2)):
        outputs.append(run(part, stream))
        stream.started = True
    return torch.cat(outputs, dim=2)
