import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from treadle.checkpointing import ModelCard
from treadle.trainloop import choose_device
from treadle.videotokenizer.loading import model_folder, nvidia, sources
from treadle.videotokenizer.loading.encoder_sample import encoder_changed, sample_encoder
from treadle.videotokenizer.loading.weights import FoundWeights, describe, mismatches, network_class, without_other_half
from treadle.videotokenizer.networks.config import CONTEXT_FRAMES, NetworkConfig
from treadle.videotokenizer.networks.cosmos.architecture import Architecture
from treadle.videotokenizer.networks.interface import HALVES, Half, Network, Reconstruction
from treadle.videotokenizer.networks.latent_stats import LatentStats
from treadle.videotokenizer.networks.posterior import Posterior, posterior_of
from treadle.videotokenizer.networks.wan.architecture import WanArchitecture
from treadle.videotokenizer.presets import preset as preset_named
from treadle.videotokenizer.tokens.checks import (
    are_of_stills,
    checked_chunks,
    checked_pixels,
    checked_shape,
    checked_tokens,
    not_empty,
)
from treadle.videotokenizer.tokens.chunks import FRAMES, join
from treadle.videotokenizer.tokens.coding import CodingOptions, decode_chunks, encode_chunks, encode_whole
from treadle.videotokenizer.tokens.padding import pad_clip

log = logging.getLogger(__name__)


class Tokenizer(nn.Module):
    """A model that turns video or images into tokens and back. `Tokenizer(Architecture(...))` is untrained.

    Pixels are (batch, 3, frames, height, width) in [-1, 1], of any size. Tokens are latents (batch, channels, frames',
    height', width'), or for a discrete model int32 indices (batch, frames', height', width'); residual FSQ adds its
    stages as axis 1. An image has no frame axis, nor have its tokens. Inputs are moved to the model's device.

    The `encode` and `decode` methods keep no gradients unless asked. Call the model itself to train it.

    Attributes:
        config: The architecture.
        latent_stats: The latents' statistics for these weights, or None. Only `normalize` and `denormalize` apply them.
        card: Where the weights came from, and their licence. `save_pretrained` writes it as the model card.
    """

    config: Architecture | WanArchitecture
    latent_stats: LatentStats | None = None
    card = ModelCard()
    # The statistics that the model was loaded with, and a sample of the encoder's weights at that time.
    _loaded_with: tuple[LatentStats, Tensor] | None = None

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.network: Network
        self.encoder: nn.Module
        self.decoder: nn.Module
        self._hold(network_class(config)(config))

    def _hold(self, network: Network) -> None:
        """Keep `network` for the rest of this package to use, and make its children this module's own.

        As a child itself, it would put "network." before every key. The two share one table of children instead, so
        a child that is replaced or deleted here changes in the network too.
        """
        vars(self).update(network=network, config=network.config, _modules=network._modules)
        self.quantizer = network.quantizer

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # The network reads these too, and the shared table holds only those that are modules.
        if name in ("config", "training", "quantizer", *HALVES) and "network" in vars(self):
            setattr(self.network, name, value)

    def _replicate_for_data_parallel(self) -> Self:
        """Give each of `DataParallel`'s replicas a network that runs that replica's children."""
        replica: Self = super()._replicate_for_data_parallel()  # type: ignore[no-untyped-call]
        replica._hold(self.network._replicate_for_data_parallel())  # type: ignore[no-untyped-call]
        return replica

    @classmethod
    def from_pretrained(
        cls,
        source: str | os.PathLike[str],
        *,
        preset: str | NetworkConfig | None = None,
        part: Half | None = None,
        ema: bool = True,
        device: str | torch.device = "auto",
        dtype: torch.dtype = torch.float32,
        revision: str | None = None,
    ) -> Self:
        """Load a model in eval mode. No code in its files is run.

        Args:
            source: A hub id or a published preset's name; a model, run or diffusers folder; NVIDIA's `.jit` archives
                or training checkpoints, or Wan's `.pth`, as a file or in a folder; or a file that holds a state dict.
            preset: The architecture, for weights that neither state theirs nor fit a preset.
            part: Load this half only.
            ema: Take the averaged weights where the source has them.
            device: "auto" is a GPU if there is one.
            dtype: What the weights are converted to, whatever they are stored as.
            revision: A branch, tag or commit of a hub repo.
        """
        if part is not None and part not in HALVES:
            raise ValueError(f"part is {part!r}; choose 'encoder', 'decoder' or None.")
        if not dtype.is_floating_point:
            raise ValueError(f"dtype is {dtype}; weights need a floating-point one.")
        place = choose_device(device)
        found = sources.read(source, half=part, ema=ema, revision=revision)
        if not ema and not found.offers_raw:
            log.warning("%s has one set of weights only, so --no-ema (ema=False) does nothing.", source)
        try:
            return cls._build(found, preset, part, dtype, copy=False).to(place)
        except ValueError as error:
            raise ValueError(f"{source}: {error}") from None

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor], *, preset: str | NetworkConfig | None = None) -> Self:
        """Return a float32 CPU model in eval mode, with a copy of weights that have the published keys.

        Constant buffers are ignored, and any other key that is missing or unknown is named in a ValueError. Without
        `preset`, the one that fits the keys and shapes is taken.
        """
        found = FoundWeights(nvidia.published_weights(state, ema=True))
        return cls._build(found, preset, None, torch.float32, copy=True)

    @classmethod
    def _build(
        cls, found: FoundWeights, preset: str | NetworkConfig | None, half: Half | None, dtype: torch.dtype, copy: bool
    ) -> Self:
        half = half or found.half
        config = found.architecture(preset_named(preset) if isinstance(preset, str) else preset, half)
        with torch.device("meta"):  # Initialising would take time, and advance the random generator.
            model = cls(config)
        if half is not None:
            for child in model.network.halves["decoder" if half == "encoder" else "encoder"]:
                delattr(model, child)
        weights = without_other_half(found.weights, type(model.network), half)
        if mismatched := mismatches(weights, model.state_dict()):
            raise ValueError(f"The weights do not fit the architecture: {describe(mismatched)}.")
        weights = {key: value.detach().to("cpu", dtype, copy=copy).contiguous() for key, value in weights.items()}
        model.load_state_dict(weights, assign=True)
        model.card = found.card or ModelCard()
        if found.latent_stats is not None:
            model.latent_stats = found.latent_stats
            model._loaded_with = found.latent_stats, sample_encoder(model.network, weights)
        return model.eval()

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write `config.json`, `model.safetensors` in the model's dtype, and a model card.

        Statistics that the model was loaded with are left out, with a warning, if its encoder has changed since.
        """
        weights = self.state_dict()
        model_folder.write(folder, self.config, weights, self._stats_of(weights), self.card)

    def _stats_of(self, weights: Mapping[str, Tensor]) -> LatentStats | None:
        """Return `latent_stats`, unless they belong to another encoder than the one in `weights`."""
        if self.latent_stats is None:
            return None
        if self._loaded_with and self._loaded_with[0] is self.latent_stats:
            measured_for = self._loaded_with[1]
        else:
            measured_for = sample_encoder(self.network, self.state_dict())
        if encoder_changed(measured_for, sample_encoder(self.network, weights)):
            log.warning("The latent statistics belong to other weights, so they are left out.")
            return None
        return self.latent_stats

    def as_diffusers(self, *, context_frames: int | None = CONTEXT_FRAMES) -> nn.Module:
        """Return a module to set as a diffusers pipeline's `vae`. It shares these weights, and codes as a stream.

        Its config has the `latent_stats` that this model has now, by which the pipeline normalises.

        Args:
            context_frames: As in `encode_stream`. diffusers' own VAE has no limit.
        """
        try:
            from treadle.videotokenizer.diffusers_vae import stand_in
        except ModuleNotFoundError as error:
            raise ImportError(
                f"{error}. as_diffusers needs it: pip install 'treadle-videotokenizer[diffusers]'."
            ) from None
        vae: nn.Module = stand_in(self, self._stats_of(self.state_dict()), context_frames)
        vae.training = self.training
        return vae

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Compile the encoder and the decoder in place with `torch.compile`, for training and for every method."""
        for name, child in self.named_children():
            if name in HALVES:
                child.compile(*args, **kwargs)

    def checkpoint_activations(self, enabled: bool = True) -> None:
        """Recompute each block in the backward pass, in place of keeping its activations."""
        self.network.checkpoint_activations(enabled)

    def forward(self, video: Tensor, *, latent_mask: Tensor | None = None) -> Reconstruction:
        """Encode and decode with gradients. A VAE samples in training mode, and uses its mean otherwise.

        Args:
            video: (batch, 3, frames, height, width) or (batch, 3, height, width) in [-1, 1], of any size.
            latent_mask: How much each latent position counts in LFQ's statistics over the batch, shaped as
                `quantizer_loss`. The caller masks the loss maps themselves.
        """
        clip = video.unsqueeze(FRAMES) if video.ndim == 4 else video
        frames, height, width = clip.shape[2:]
        result = self.network.reconstruct(pad_clip(self.config, clip), latent_mask)
        fields = [result.video[:, :, :frames, :height, :width], *result[1:]]
        if video.ndim == 4:
            fields = [None if field is None else field.squeeze(FRAMES) for field in fields]
        return Reconstruction._make(fields)

    def encode(
        self, video: Tensor, *, window: int | None = None, tile: int | None = None, grad: bool = False
    ) -> Tensor:
        """Return the tokens of a whole clip or image: 1 + ceil((frames − 1) / temporal compression) latent frames.

        The last frame, row and column are repeated to fill the last tokens. Attention sees the whole past. With `grad`,
        gradients reach the pixels and the weights that require them. See `encode_stream` for the other options.
        """
        if video.ndim == 4:
            return self.encode(video.unsqueeze(FRAMES), window=window, tile=tile, grad=grad).squeeze(FRAMES)
        if grad and self.config.is_discrete:
            raise ValueError("Indices have no gradients. Call the model itself: its `codes` and `latents` have them.")
        options = self._options("encoder", None, window, tile)
        video = not_empty(self._checked_pixels(video))
        return self.network.to_tokens(encode_whole(self.network, video, options, grad=grad))

    def posterior(
        self, video: Tensor, *, window: int | None = None, tile: int | None = None, grad: bool = False
    ) -> Posterior:
        """Return a VAE's distribution over the latents, whose mean is what `encode` gives. The options are the same."""
        if self.config.bottleneck != "vae":
            raise ValueError(f"Only a VAE has a posterior, and this model is {self.config.bottleneck}. Use encode.")
        options = self._options("encoder", None, window, tile)
        clip = not_empty(self._checked_pixels(video.unsqueeze(FRAMES) if video.ndim == 4 else video))
        moments = encode_whole(self.network, clip, options, grad=grad, moments=True)
        return posterior_of(moments.squeeze(FRAMES) if video.ndim == 4 else moments)

    def decode(
        self,
        tokens: Tensor,
        *,
        shape: Sequence[int] | None = None,
        window: int | None = None,
        tile: int | None = None,
        grad: bool = False,
    ) -> Tensor:
        """Return the pixels of a whole clip or image, not clamped.

        With `grad`, gradients reach the latents and the weights that require them. See `decode_stream` for the rest.
        """
        if are_of_stills(self.config, tokens):
            shape = None if shape is None else (1, *shape[-2:])
            clip = self.decode(tokens.unsqueeze(FRAMES), shape=shape, window=window, tile=tile, grad=grad)
            return clip.squeeze(FRAMES)
        options = self._options("decoder", None, window, tile)
        tokens = not_empty(self._checked_tokens(tokens))
        return join(decode_chunks(self.network, [tokens], options, checked_shape(shape), streamed=False, grad=grad))

    def normalize(self, latents: Tensor, *, first_frame: int = 0) -> Tensor:
        """Return latents with a mean of 0 and a deviation of 1 by `latent_stats`. See `LatentStats.normalize`."""
        return self._known_stats().normalize(latents, first_frame=first_frame)

    def denormalize(self, latents: Tensor, *, first_frame: int = 0) -> Tensor:
        """Undo `normalize`, so that `decode` can take a generator's output."""
        return self._known_stats().denormalize(latents, first_frame=first_frame)

    def _known_stats(self) -> LatentStats:
        if self.latent_stats is None:
            raise ValueError(
                "This model has no latent statistics. Set its `latent_stats` to those of a TokenDataset, "
                "or measure them with `videotokenizer evaluate --save-with-stats`."
            )
        return self.latent_stats

    def encode_stream(
        self,
        chunks: Iterable[Tensor],
        *,
        context_frames: int | None = CONTEXT_FRAMES,
        window: int | None = None,
        tile: int | None = None,
    ) -> Iterator[Tensor]:
        """Encode a clip that arrives in chunks of any lengths, yielding tokens as soon as their frames are in.

        The tokens do not depend on the chunking, and are those of `encode` for the first `context_frames` frames. The
        state lives in the iterator, so any number of streams can share the model.

        Args:
            chunks: (batch, 3, frames, height, width) each.
            context_frames: How far back attention looks, which is what keeps memory flat. None is without limit.
            window: Code windows of this many frames independently, padded as NVIDIA's tools do. Those use 17.
            tile: Code overlapping tiles of this many pixels a side and blend them. It saves memory on large frames
                and changes the result, as norms and attention see one tile.
        """
        options = self._options("encoder", context_frames, window, tile)
        chunks = checked_chunks(chunks, self._checked_pixels)
        return (self.network.to_tokens(latents) for latents in encode_chunks(self.network, chunks, options))

    def decode_stream(
        self,
        chunks: Iterable[Tensor],
        *,
        shape: Sequence[int] | None = None,
        context_frames: int | None = CONTEXT_FRAMES,
        window: int | None = None,
        tile: int | None = None,
    ) -> Iterator[Tensor]:
        """Decode tokens that arrive in chunks of any lengths. The pixels are those of `decode`, as in `encode_stream`.

        Args:
            chunks: Tokens with a frame axis.
            shape: The encoded clip's shape, or its last three numbers. The padding is then cropped off.
            context_frames: As in `encode_stream`.
            window: The `window` that the tokens were encoded with.
            tile: As in `encode_stream`; it need not be the same.
        """
        options = self._options("decoder", context_frames, window, tile)
        chunks = checked_chunks(chunks, self._checked_tokens)
        return decode_chunks(self.network, chunks, options, checked_shape(shape), streamed=True)

    def _options(self, half: Half, context_frames: int | None, window: int | None, tile: int | None) -> CodingOptions:
        if not hasattr(self, half):
            raise ValueError(f"This tokenizer was loaded without its {half}. Load the whole model, or part={half!r}.")
        options = CodingOptions(context_frames, window, tile)
        options.check(self.config)
        return options

    def _checked_pixels(self, video: Tensor) -> Tensor:
        return checked_pixels(video).to(next(self.encoder.parameters()))

    def _checked_tokens(self, tokens: Tensor) -> Tensor:
        return checked_tokens(self.config, tokens).to(next(self.decoder.parameters()).device)
