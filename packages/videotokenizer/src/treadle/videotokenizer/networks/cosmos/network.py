from torch import Tensor

from treadle.videotokenizer.networks.cosmos.architecture import Architecture
from treadle.videotokenizer.networks.cosmos.blocks import CosmosResBlock
from treadle.videotokenizer.networks.cosmos.halves import CosmosDecoder, CosmosEncoder
from treadle.videotokenizer.networks.cosmos.layers import LayerFactory
from treadle.videotokenizer.networks.cosmos.linear_start import fit_linear_start
from treadle.videotokenizer.networks.interface import Network, StreamState
from treadle.videotokenizer.networks.quantizers import FSQ, LFQ, VQ, Quantizer, ResidualFSQ


class CosmosNetwork(Network):
    """An encoder and a decoder, with a 1×1 convolution on each side of the bottleneck between them."""

    _halves = {"encoder": ("encoder", "quant_conv"), "decoder": ("post_quant_conv", "decoder")}  # noqa: RUF012
    _block_type = CosmosResBlock
    _attends_over_time = True
    config: Architecture

    def __init__(self, config: Architecture) -> None:
        super().__init__(config)
        layers = LayerFactory(video=config.is_video, groups=config.num_groups)
        moments = 2 if config.bottleneck == "vae" else 1
        self.encoder = CosmosEncoder(config, moments * config.z_channels, layers)
        self.quant_conv = layers.pointwise(moments * config.z_channels, moments * config.latent_channels)
        self.quantizer = _quantizer(config)
        self.post_quant_conv = layers.pointwise(config.latent_channels, config.z_channels)
        self.decoder = CosmosDecoder(config, layers)

    def encode(self, video: Tensor, stream: StreamState | None = None) -> Tensor:
        # A stream is passed only if there is one, so a user's own module of one argument can stand in for a half.
        latents: Tensor = self.quant_conv(self.encoder(video) if stream is None else self.encoder(video, stream))
        return latents.movedim(4, 1)

    def decode(self, codes: Tensor, stream: StreamState | None = None) -> Tensor:
        features = self.post_quant_conv(codes.movedim(1, 4))
        pixels: Tensor = self.decoder(features) if stream is None else self.decoder(features, stream)
        return pixels

    def checkpoint_activations(self, enabled: bool) -> None:
        for half in self.children():
            if isinstance(half, CosmosEncoder | CosmosDecoder):
                half.checkpoint_activations = enabled

    def _fingerprint_settings(self) -> list[int | str]:
        levels = self.config.levels if self.config.bottleneck in ("fsq", "residual_fsq") else ()
        return [*super()._fingerprint_settings(), self.config.num_groups, *levels]

    def fit_linear_start(self, video: Tensor) -> None:
        """Set the weights of a new network to a linear codec, fitted to a batch of clips that fill whole tokens."""
        bottleneck = (self.quant_conv, self.quantizer, self.post_quant_conv)
        fit_linear_start(self.config, self.encoder, bottleneck, self.decoder, video)


def _quantizer(config: Architecture) -> Quantizer | None:
    match config.bottleneck:
        case "fsq":
            return FSQ(config.levels)
        case "residual_fsq":
            return ResidualFSQ(config.levels, config.num_quantizers)
        case "lfq":
            return LFQ(config.latent_channels)
        case "vq":
            return VQ(config.codebook_size, config.latent_channels)
    return None
