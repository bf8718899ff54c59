import difflib
import warnings
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch

from treadle.flowaudio.model_config import ModelConfig, is_custom, network_settings
from treadle.flowaudio.networks.flow_shape import NetworkShape
from treadle.flowaudio.parts.codecs import BandCodec, MelCodec, VAECodec
from treadle.flowaudio.parts.custom_codec import Codec, CustomCodec
from treadle.flowaudio.parts.hub_encoders import HubImageEncoder, HubTextEncoder
from treadle.flowaudio.parts.interfaces import FrozenCodec, TextEncoder, VideoEncoder
from treadle.flowaudio.parts.mmaudio_encoders import ClipFrameEncoder, ClipTextEncoder, SynchformerEncoder
from treadle.flowaudio.parts.small_encoders import SmallClipEncoder, SmallSyncEncoder, SmallTextEncoder
from treadle.flowaudio.parts.tokenizer_encoder import TokenizerEncoder

# The class for each `kind` of each role. Roles and kinds are stored, in configs and in feature stores.
_CLASSES: dict[str, dict[str, Any]] = {
    "codec": {"mel": MelCodec, "bands": BandCodec, "vae": VAECodec},
    "clip": {
        "small": SmallClipEncoder,
        "clip": ClipFrameEncoder,
        "hub": HubImageEncoder,
        "tokenizer": TokenizerEncoder,
    },
    "sync": {"small": SmallSyncEncoder, "synchformer": SynchformerEncoder, "tokenizer": TokenizerEncoder},
    "text": {"small": SmallTextEncoder, "clip": ClipTextEncoder, "hub": HubTextEncoder},
}


@dataclass(frozen=True)
class FrozenParts:
    """A model's codec and its three encoders: everything in it but the flow network."""

    codec: FrozenCodec
    clip: VideoEncoder
    sync: VideoEncoder
    text: TextEncoder

    @classmethod
    def from_config(
        cls,
        config: ModelConfig,
        *,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.float32,
        codec: Codec | None = None,
    ) -> "FrozenParts":
        """Make the four parts. No weights are read yet. `codec` is the user's own, if the config records one."""
        parts: dict[str, Any] = {}
        if codec is not None or is_custom(config.codec):
            parts["codec"] = CustomCodec(config.codec, codec, device=device)
        for role, kinds in _CLASSES.items():
            if role in parts:
                continue
            settings = getattr(config, role)
            if settings.kind not in kinds:
                nearest = difflib.get_close_matches(settings.kind, kinds, n=1)
                hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
                raise ValueError(f"model.{role}.kind is {settings.kind!r}; choose from {', '.join(kinds)}.{hint}")
            parts[role] = kinds[settings.kind](settings, device=device, dtype=dtype)
        return cls(**parts)

    def network_shape(self, config: ModelConfig) -> NetworkShape:
        """Return the shape of a new network of the config's size that fits these parts."""
        return NetworkShape(
            **network_settings(config),
            sample_rate=self.codec.sample_rate,
            latent_dim=self.codec.latent_dim,
            clip_dim=self.clip.dim,
            sync_dim=self.sync.dim,
            text_dim=self.text.dim,
            text_len=self.text.length,
        )

    def identities(self) -> dict[str, str]:
        """Return each part's `identity`, by role. This reads the weights of those that have some."""
        return {role: getattr(self, role).exact().identity for role in _CLASSES}

    def local_digests(self) -> dict[str, str]:
        """Return what `ModelConfig.trained_with` records of these parts."""
        return {role: part.features_digest for role, part in vars(self).items() if part.local_source}

    def changed_since(self, config: ModelConfig, roles: Collection[str] = tuple(_CLASSES)) -> dict[str, str]:
        """Return a sentence, by role, for each of these parts whose weights are not those that `config` records."""
        return {
            role: f"The weights in {part.local_source} are not those that the model's {role} was trained with."
            for role, part in vars(self).items()
            if role in roles and role in config.trained_with and part.local_source
            if part.features_digest != config.trained_with[role]
        }

    def warn_if_changed(self, config: ModelConfig, roles: Collection[str] = tuple(_CLASSES)) -> None:
        for sentence in self.changed_since(config, roles).values():
            warnings.warn(f"{sentence} Put those back, or fine-tune the model on the new ones.", stacklevel=2)
