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
from treadle.videotokenizer.loading.weights import (
    FoundWeights,
    describe,
    is_custom,
    mismatches,
    network_class,
    without_other_half,
)
from treadle.videotokenizer.networks.config import CONTEXT_FRAMES, NetworkConfig
from treadle.videotokenizer.networks.interface import HALVES, Half, Network, Reconstruction
from treadle.videotokenizer.networks.latent_stats import LatentStats
from treadle.videotokenizer.networks.posterior import Posterior, posterior_of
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
    """A model that encodes video or images as tokens, and decodes tokens back to pixels.

    `Tokenizer.from_pretrained` loads a trained model, and `Tokenizer(config)` builds an untrained one. `encode`,
    `decode` and the streaming methods move their input to the model's device, and keep no gradients by default. To
    train the model, call it like any other module.

    Pixels are floats in [-1, 1] with the shape (batch, 3, frames, height, width). They may have any size. The tokens of
    a continuous model are latents with the shape (batch, channels, latent frames, rows, columns). The tokens of a
    discrete model are int32 indices with the shape (batch, latent frames, rows, columns), and residual FSQ adds its
    stages as axis 1. Images have no frame axis, and neither do their tokens.

    Args:
        config: An `Architecture` for a Cosmos network, a `WanArchitecture` for a Wan VAE, or the config of your own
            `Network`. `PRESETS` has the published architectures.

    Attributes:
        config: The config that the model was built from. It gives the compression and the shape of the tokens.
        latent_stats: The statistics of this encoder's latents, or None if they are unknown. Only `normalize` and
            `denormalize` apply them.
        card: A `ModelCard` that says where the weights came from and what their licence is. `save_pretrained` writes it
            to the model folder.
    """

    config: NetworkConfig
    latent_stats: LatentStats | None = None
    card = ModelCard()
    # The statistics that the model was loaded with, and a sample of the encoder's weights at that time.
    _loaded_with: tuple[LatentStats, Tensor] | None = None

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.network: Network
        self.encoder: nn.Module
        self.decoder: nn.Module
        network = network_class(config)(config)
        if is_custom(config):
            network._check_contract()
        self._hold(network)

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
        """Load a trained model, in eval mode. No code in its files is run.

        Args:
            source: A Hugging Face hub id, the name of a published preset, a folder or a file. A folder may be a model
                folder, a run folder or one of its checkpoints, a diffusers VAE or pipeline, or a download of NVIDIA's
                or Wan's. A file may be NVIDIA's `.jit` archive or training checkpoint, Wan's `.pth`, or a state dict.
            preset: The architecture, as a config or a name in `PRESETS`. You need it for a custom `Network`, and for a
                file that neither states its architecture nor fits a preset.
            part: "encoder" or "decoder" loads only that half, to save memory.
            ema: Take the averaged (EMA) weights. False takes the raw weights, which only runs and training checkpoints
                have.
            device: Where to put the model. "auto" takes a GPU if there is one.
            dtype: The dtype of the loaded weights, whatever dtype they are stored in.
            revision: A branch, tag or commit of a hub repository. Without it, a cached download is used without
                connecting to the hub.

        Raises:
            FileNotFoundError: If `source` does not exist, or holds no tokenizer.
            ValueError: If the weights do not fit the architecture. The message names the keys.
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
        """Build a float32 model on the CPU, in eval mode, from a copy of a state dict.

        Args:
            state: The weights, under the keys of `Tokenizer.state_dict()`. For Cosmos and Wan these are the published
                keys. NVIDIA's constant buffers are ignored.
            preset: The architecture, as a config or a name in `PRESETS`. By default it is recognised from the keys and
                shapes.

        Raises:
            ValueError: If a key is missing, unknown or of the wrong shape. The message names the keys.
        """
        config = preset_named(preset) if isinstance(preset, str) else preset
        weights = dict(state) if config and is_custom(config) else nvidia.published_weights(state, ema=True)
        return cls._build(FoundWeights(weights), config, None, torch.float32, copy=True)

    @classmethod
    def _build(
        cls, found: FoundWeights, preset: str | NetworkConfig | None, half: Half | None, dtype: torch.dtype, copy: bool
    ) -> Self:
        half = half or found.half
        config = found.architecture(preset_named(preset) if isinstance(preset, str) else preset, half)
        # Initialising takes time. But a custom network may have tied weights, or tensors outside its state dict.
        on_meta = not is_custom(config)
        with torch.device("meta" if on_meta else "cpu"), torch.random.fork_rng(devices=[]):
            model = cls(config)
        if half is not None:
            for child in model.network._halves["decoder" if half == "encoder" else "encoder"]:
                delattr(model, child)
        weights = without_other_half(found.weights, type(model.network), half)
        if mismatched := mismatches(weights, model.state_dict()):
            raise ValueError(f"The weights do not fit the architecture: {describe(mismatched)}.")
        if on_meta:
            weights = {key: value.detach().to("cpu", dtype, copy=copy).contiguous() for key, value in weights.items()}
            model.load_state_dict(weights, assign=True)
        else:
            model.to(dtype).load_state_dict(weights)
        model.card = found.card or ModelCard()
        if found.latent_stats is not None:
            model.latent_stats = found.latent_stats
            model._loaded_with = found.latent_stats, sample_encoder(model.network, weights)
        return model.eval()

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write a model folder that `from_pretrained` loads.

        The folder gets `config.json`, `model.safetensors` in the model's dtype, and a model card. If the encoder has
        changed since the model was loaded, its old `latent_stats` are left out, with a warning.

        Args:
            folder: The folder to write. It is created if needed, and a model in it is replaced.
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
        """Wrap the model so that a diffusers pipeline can use it as its `vae`.

        The wrapper shares this model's weights, and processes a video a few frames at a time. Its config holds the
        current `latent_stats`, which the pipeline uses to normalise.

        Args:
            context_frames: How far back attention looks, as in `encode_stream`. None matches diffusers' own VAE, which
                has no limit.

        Raises:
            ImportError: If the `diffusers` extra is not installed.
            ValueError: If the model is discrete.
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
        """Compile the encoder and the decoder in place, for training and for every method.

        The arguments are passed to `torch.compile`.
        """
        for name, child in self.named_children():
            if name in HALVES:
                child.compile(*args, **kwargs)

    def checkpoint_activations(self, enabled: bool = True) -> None:
        """Save memory in training by recomputing each block's activations in the backward pass.

        Args:
            enabled: False turns activation checkpointing off again.
        """
        self.network.checkpoint_activations(enabled)

    def forward(self, video: Tensor, *, latent_mask: Tensor | None = None) -> Reconstruction:
        """Encode and decode a batch with gradients, for training.

        In training mode a VAE decodes a sample of its posterior. In eval mode it decodes the mean.

        Args:
            video: (batch, 3, frames, height, width) or (batch, 3, height, width), in [-1, 1], on the model's device.
            latent_mask: For LFQ, the weight of each latent position in the entropy over the batch, with the shape
                (batch, 1, latent frames, rows, columns). It does not mask the loss maps that are returned.

        Returns:
            The decoded pixels, the latents, and the KL or quantizer loss at each latent position.
        """
        clip = video.unsqueeze(FRAMES) if video.ndim == 4 else video
        frames, height, width = clip.shape[2:]
        result = self.network._reconstruct(pad_clip(self.config, clip), latent_mask)
        fields = [result.video[:, :, :frames, :height, :width], *result[1:]]
        if video.ndim == 4:
            fields = [None if field is None else field.squeeze(FRAMES) for field in fields]
        return Reconstruction._make(fields)

    def encode(
        self, video: Tensor, *, window: int | None = None, tile: int | None = None, grad: bool = False
    ) -> Tensor:
        """Encode a batch of whole clips or images as tokens.

        The last frame, row and column are repeated as needed to fill the last tokens. Attention sees all earlier
        frames, so use `encode_stream` for a long video.

        Args:
            video: (batch, 3, frames, height, width) or (batch, 3, height, width), as floats in [-1, 1].
            window: Encode independent windows of this many frames, as in `encode_stream`.
            tile: Encode overlapping tiles with sides of this many pixels, as in `encode_stream`.
            grad: Keep gradients to the pixels and to the weights that require them. A discrete model refuses this.

        Returns:
            Latents, or int32 indices for a discrete model. A VAE returns its posterior's mean. Latents are not
            normalised. Without `window`, there are `config.latent_frames(frames)` latent frames.
        """
        if video.ndim == 4:
            return self.encode(video.unsqueeze(FRAMES), window=window, tile=tile, grad=grad).squeeze(FRAMES)
        if grad and self.config.is_discrete:
            raise ValueError("Indices have no gradients. Call the model itself: its `codes` and `latents` have them.")
        options = self._options("encoder", None, window, tile)
        video = not_empty(self._checked_pixels(video))
        return self.network._to_tokens(encode_whole(self.network, video, options, grad=grad))

    def posterior(
        self, video: Tensor, *, window: int | None = None, tile: int | None = None, grad: bool = False
    ) -> Posterior:
        """Return a VAE's distribution over the latents of a batch of clips or images.

        The arguments are those of `encode`, which returns the mean of this distribution.

        Raises:
            ValueError: If the model's bottleneck is not `vae`.
        """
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
        """Decode the tokens of a batch of whole clips or images.

        Args:
            tokens: Tokens as `encode` returns them. Latents must not be normalised.
            shape: The shape of the original pixels, or its (frames, height, width). The padding that `encode` added is
                then cropped off.
            window: The `window` that the tokens were encoded with.
            tile: Decode overlapping tiles with sides of this many pixels, as in `encode_stream`.
            grad: Keep gradients to the latents and to the weights that require them.

        Returns:
            Pixels with the shape (batch, 3, frames, height, width), or (batch, 3, height, width) for images. They are
            not clamped to [-1, 1].

        Raises:
            ValueError: If the tokens do not fit this model, or do not fit `shape` and `window`.
        """
        if are_of_stills(self.config, tokens):
            shape = None if shape is None else (1, *shape[-2:])
            clip = self.decode(tokens.unsqueeze(FRAMES), shape=shape, window=window, tile=tile, grad=grad)
            return clip.squeeze(FRAMES)
        options = self._options("decoder", None, window, tile)
        tokens = not_empty(self._checked_tokens(tokens))
        return join(decode_chunks(self.network, [tokens], options, checked_shape(shape), streamed=False, grad=grad))

    def normalize(self, latents: Tensor, *, first_frame: int = 0) -> Tensor:
        """Return `(latents − mean) / std`, using the model's `latent_stats`.

        Args:
            latents: A batch of latents, as `encode` returns them.
            first_frame: For a chunk of a stream, the number of latent frames before it. It matters only for statistics
                that differ by frame.

        Raises:
            ValueError: If `latent_stats` is None.
        """
        return self._known_stats().normalize(latents, first_frame=first_frame)

    def denormalize(self, latents: Tensor, *, first_frame: int = 0) -> Tensor:
        """Undo `normalize`, so that `decode` can take a generator's output.

        The arguments are those of `normalize`.
        """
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
        """Encode a long video chunk by chunk, in memory that does not grow with its length.

        The tokens do not depend on how the video is cut into chunks. For the first `context_frames` frames they equal
        those of `encode`, up to rounding. The iterator holds the state, so several streams can share one model.

        Args:
            chunks: Tensors with the shape (batch, 3, frames, height, width), in order. Only their lengths may differ.
            context_frames: How many frames back attention looks. None removes the limit, and memory then grows with the
                video. Wan's VAEs have no attention over time, and ignore this.
            window: Encode independent windows of this many frames, padded as in NVIDIA's tools, which use 17.
            tile: Encode overlapping square tiles with sides of this many pixels, and blend them. It must be a multiple
                of the spatial compression, and at least twice that. Tiles save memory on large frames, but change the
                result.

        Returns:
            An iterator that yields tokens as soon as their frames have arrived. Concatenate them along axis -3.
        """
        options = self._options("encoder", context_frames, window, tile)
        chunks = checked_chunks(chunks, self._checked_pixels)
        return (self.network._to_tokens(latents) for latents in encode_chunks(self.network, chunks, options))

    def decode_stream(
        self,
        chunks: Iterable[Tensor],
        *,
        shape: Sequence[int] | None = None,
        context_frames: int | None = CONTEXT_FRAMES,
        window: int | None = None,
        tile: int | None = None,
    ) -> Iterator[Tensor]:
        """Decode a long video's tokens chunk by chunk, in memory that does not grow with its length.

        For the first `context_frames` frames the pixels equal those of `decode`, up to rounding.

        Args:
            chunks: Tokens with a frame axis, in order. They may have any numbers of latent frames.
            shape: The shape of the whole original video, or its (frames, height, width). The padding is then cropped
                off.
            context_frames: How many frames back attention looks, as in `encode_stream`.
            window: The `window` that the tokens were encoded with.
            tile: The side of the tiles in pixels, as in `encode_stream`. It may differ from the one used to encode.

        Returns:
            An iterator of pixels with the shape (batch, 3, frames, height, width). They are not clamped.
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
