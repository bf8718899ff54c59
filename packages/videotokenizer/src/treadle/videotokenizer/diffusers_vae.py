"""A tokenizer in the place of a diffusers pipeline's VAE. Only `Tokenizer.as_diffusers` imports this, and diffusers."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from diffusers import AutoencoderKLWan, ModelMixin
from diffusers.configuration_utils import FrozenDict
from diffusers.models.autoencoders.vae import DecoderOutput, DiagonalGaussianDistribution, IdentityDistribution
from diffusers.models.modeling_outputs import AutoencoderKLOutput
from diffusers.utils.accelerate_utils import apply_forward_hook
from torch import Tensor, nn

from treadle.videotokenizer.loading.diffusers import is_wan, pipeline_config
from treadle.videotokenizer.networks.interface import Network
from treadle.videotokenizer.networks.latent_stats import LatentStats
from treadle.videotokenizer.tokens.checks import checked_pixels, not_empty
from treadle.videotokenizer.tokens.chunks import FRAMES, passes
from treadle.videotokenizer.tokens.coding import CodingOptions, encode_chunks, encode_whole

_FRAMES_PER_PASS = 8


class DiffusersVAE(ModelMixin):  # type: ignore[misc]
    """What a pipeline asks of its `vae`, done by a `Tokenizer`.

    A clip goes through in passes of a few frames. If its gradient is wanted, or in training mode, it goes whole.
    """

    def __init__(self, tokenizer: nn.Module, stats: LatentStats | None, context_frames: int | None) -> None:
        ModelMixin.__init__(self)  # Not that of diffusers' class, which would build its own network.
        self.tokenizer: Any = tokenizer
        if self._network.config.is_discrete:
            raise ValueError("A pipeline's VAE gives latents, and this model gives indices. Take a continuous one.")
        CodingOptions(context_frames).check(self._network.config)
        self._config = FrozenDict(pipeline_config(self._network.config, stats))
        self._context_frames = context_frames
        self._tile: int | None = None
        self.use_slicing = False

    @property
    def config(self) -> FrozenDict:
        return self._config

    @property
    def _network(self) -> Network:
        network: Network = self.tokenizer.network
        return network

    @apply_forward_hook  # type: ignore[untyped-decorator]
    def encode(self, x: Tensor, return_dict: bool = True) -> Any:
        """Return the distribution over the latents of (batch, 3, frames, height, width) pixels, not normalised."""
        is_vae = self._network.config.bottleneck == "vae"
        distribution = (DiagonalGaussianDistribution if is_vae else IdentityDistribution)(self._encode(x))
        return AutoencoderKLOutput(latent_dist=distribution) if return_dict else (distribution,)

    @apply_forward_hook  # type: ignore[untyped-decorator]
    def decode(self, z: Tensor, return_dict: bool = True) -> Any:
        """Return the pixels of (batch, channels, frames, height, width) latents."""
        pixels = self._pixels(z)
        return DecoderOutput(sample=pixels) if return_dict else (pixels,)

    def forward(
        self,
        sample: Tensor,
        sample_posterior: bool = False,
        return_dict: bool = True,
        generator: torch.Generator | None = None,
    ) -> Any:
        """Encode and decode."""
        posterior = self.encode(sample).latent_dist
        return self.decode(posterior.sample(generator) if sample_posterior else posterior.mode(), return_dict)

    @property
    def use_tiling(self) -> bool:
        return self._tile is not None

    def enable_tiling(
        self,
        tile_sample_min_height: int | None = None,
        tile_sample_min_width: int | None = None,
        *more: Any,
        **others: Any,
    ) -> None:
        """Code large frames as blended square tiles, whose side is the smaller of those given, or 512."""
        if any(value is not None for value in (*more, *others.values())):
            warnings.warn("Tiles overlap by a quarter and span all frames, so only their size is used.", stacklevel=2)
        tile = min(filter(None, (tile_sample_min_height, tile_sample_min_width)), default=512)
        CodingOptions(tile=tile).check(self._network.config)
        self._tile = tile

    def disable_tiling(self) -> None:
        self._tile = None

    def enable_slicing(self) -> None:
        """Code the clips of a batch one after another."""
        self.use_slicing = True

    def disable_slicing(self) -> None:
        self.use_slicing = False

    def save_pretrained(self, *args: Any, **options: Any) -> NoReturn:
        raise ValueError(
            "A pipeline cannot be saved with as_diffusers() as its vae. Write the tokenizer with "
            "`videotokenizer export --formats diffusers`, and set the VAE that diffusers opens from that folder."
        )

    def _encode(self, x: Tensor) -> Tensor:
        """Return the latents, and after them a VAE's log variances. Some pipelines call this, by this name."""
        x = not_empty(checked_pixels(x))
        return self._coded(x, self._latent_chunks, self._network.config.latent_frames(x.shape[FRAMES]))

    def _pixels(self, z: Tensor) -> Tensor:
        if z.ndim != 5:
            raise ValueError(f"Latents must be (batch, channels, frames, height, width), not {tuple(z.shape)}.")
        frames = 1 + (not_empty(z).shape[FRAMES] - 1) * self._network.config.frames_per_token
        return self._coded(z, self._pixel_chunks, frames)

    def _coded(self, x: Tensor, code: Callable[[Tensor], Iterator[Tensor]], frames: int) -> Tensor:
        """Return all that `code` yields, which is `frames` long. Joining at the end would need it twice in memory."""
        if any(weight.is_meta for weight in self.parameters()):
            raise ValueError("as_diffusers() cannot be offloaded layer by layer. Use enable_model_cpu_offload().")
        result = None
        rows = [slice(row, row + 1) for row in range(len(x))] if self.use_slicing else [slice(None)]
        for clips in rows:
            done = 0
            for chunk in code(x[clips]):
                if result is None:
                    result = chunk.new_empty(len(x), chunk.shape[1], frames, *chunk.shape[3:])
                result[clips, :, done : done + chunk.shape[FRAMES]] = chunk
                done += chunk.shape[FRAMES]
        assert result is not None
        return result

    def _latent_chunks(self, video: Tensor) -> Iterator[Tensor]:
        network, options = self._network, CodingOptions(self._context_frames, tile=self._tile)
        if not hasattr(network, "encoder"):
            raise ValueError("This pipeline encodes, but the tokenizer was loaded without its encoder.")
        weight = next(self.parameters())
        if self._wants_gradients(video):
            return iter([encode_whole(network, video.to(weight), options, grad=True, moments=True)])
        chunks = (chunk.to(weight) for chunk in passes(video, self._latent_step * network.config.frames_per_token))
        return encode_chunks(network, chunks, options, moments=True)

    def _pixel_chunks(self, latents: Tensor) -> Iterator[Tensor]:
        if self._wants_gradients(latents):
            return iter([self.tokenizer.decode(latents, tile=self._tile, grad=True)])
        options = {"context_frames": self._context_frames, "tile": self._tile}
        pixels: Iterator[Tensor] = self.tokenizer.decode_stream(passes(latents, self._latent_step), **options)
        return pixels

    @property
    def _latent_step(self) -> int:
        return max(1, _FRAMES_PER_PASS // self._network.config.frames_per_token)

    def _wants_gradients(self, x: Tensor) -> bool:
        return torch.is_grad_enabled() and (x.requires_grad or self.training)


class DiffusersWanVAE(DiffusersVAE, AutoencoderKLWan):  # type: ignore[misc]
    """A Wan model in that place. It is an `AutoencoderKLWan`, since some pipelines normalise only for that class."""

    def __init__(self, tokenizer: nn.Module, stats: LatentStats | None, context_frames: int | None) -> None:
        super().__init__(tokenizer, stats, context_frames)
        self.z_dim, self.spatial_compression_ratio = self.config["z_dim"], self.config["scale_factor_spatial"]
        self.temperal_downsample = self.config["temperal_downsample"]
        self.temperal_upsample = self.temperal_downsample[::-1]

    def _encode(self, x: Tensor) -> Tensor:
        """Drop last frames that fill no token. Pipelines count on that."""
        frames = not_empty(checked_pixels(x)).shape[FRAMES]
        return super()._encode(x[:, :, : frames - (frames - 1) % self._network.config.frames_per_token])

    def _pixels(self, z: Tensor) -> Tensor:
        return super()._pixels(z).clamp_(-1, 1)


def stand_in(tokenizer: Any, stats: LatentStats | None, context_frames: int | None) -> DiffusersVAE:
    """Return the stand-in for the VAE of this tokenizer's pipelines."""
    return (DiffusersWanVAE if is_wan(tokenizer.config) else DiffusersVAE)(tokenizer, stats, context_frames)
