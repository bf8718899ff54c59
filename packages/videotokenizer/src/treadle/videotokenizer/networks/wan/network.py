from torch import Tensor

from treadle.videotokenizer.networks.interface import Network, StreamState
from treadle.videotokenizer.networks.wan.architecture import WanArchitecture
from treadle.videotokenizer.networks.wan.blocks import WanResBlock
from treadle.videotokenizer.networks.wan.halves import WanDecoder, WanEncoder, WanHalf
from treadle.videotokenizer.networks.wan.layers import Pointwise


class WanNetwork(Network):
    """An encoder and a decoder, with a 1×1×1 convolution on each side of the posterior between them."""

    _halves = {"encoder": ("encoder", "conv1"), "decoder": ("conv2", "decoder")}  # noqa: RUF012
    _block_type = WanResBlock
    _pass_pixels = 2**19  # 8 frames of 256×256. Whole, one activation of 81 frames at 720p would take 29 GB.
    config: WanArchitecture

    def __init__(self, config: WanArchitecture) -> None:
        super().__init__(config)
        self.encoder = WanEncoder(config)
        self.conv1 = Pointwise(2 * config.latent_channels, 2 * config.latent_channels)
        self.conv2 = Pointwise(config.latent_channels, config.latent_channels)
        self.decoder = WanDecoder(config)

    def encode(self, video: Tensor, stream: StreamState | None = None) -> Tensor:
        latents: Tensor = self.conv1(self.encoder(video) if stream is None else self.encoder(video, stream))
        return latents.movedim(4, 1)

    def decode(self, codes: Tensor, stream: StreamState | None = None) -> Tensor:
        features = self.conv2(codes.movedim(1, 4))
        pixels: Tensor = self.decoder(features) if stream is None else self.decoder(features, stream)
        return pixels

    def checkpoint_activations(self, enabled: bool) -> None:
        for half in self.children():
            if isinstance(half, WanHalf):
                half.checkpoint_activations = enabled
