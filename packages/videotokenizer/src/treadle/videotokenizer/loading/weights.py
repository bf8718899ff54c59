import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from treadle.checkpointing import ModelCard
from treadle.videotokenizer.loading import wan
from treadle.videotokenizer.networks.config import NetworkConfig
from treadle.videotokenizer.networks.cosmos.architecture import Architecture
from treadle.videotokenizer.networks.cosmos.network import CosmosNetwork
from treadle.videotokenizer.networks.interface import HALVES, Half, Network
from treadle.videotokenizer.networks.latent_stats import LatentStats
from treadle.videotokenizer.networks.wan.architecture import WanArchitecture
from treadle.videotokenizer.networks.wan.network import WanNetwork
from treadle.videotokenizer.presets import PRESETS

# The network that each built-in config builds.
NETWORKS: dict[type, type[Network]] = {Architecture: CosmosNetwork, WanArchitecture: WanNetwork}


@dataclass(frozen=True)
class StoredCustomConfig(NetworkConfig):
    """What a file says of a custom network's config. It is text for an error message, and nothing is built from it."""

    description: str


@dataclass
class FoundWeights:
    """Weights under the published keys, with whatever else their source says."""

    weights: dict[str, Tensor]
    config: NetworkConfig | None = None  # The architecture, where the source states it.
    # Fields of `Architecture` that no shape shows, but the source does. They win over a preset's.
    corrections: dict[str, Any] = field(default_factory=dict)
    half: Half | None = None  # The only half that the source has, as with `encoder.jit`.
    latent_stats: LatentStats | None = None
    offers_raw: bool = False  # Whether the source keeps raw weights apart from their average.
    card: ModelCard | None = None

    def architecture(self, asked: NetworkConfig | None, half: Half | None) -> NetworkConfig:
        """Return the architecture asked for, else the one stated, else the preset that fits the weights of `half`."""
        if half and self.half not in (None, half):
            raise ValueError(f"The {half} was asked for, but there is only the {self.half}.")
        if asked and isinstance(self.config, StoredCustomConfig) and repr(asked) != self.config.description:
            warnings.warn(
                f"These weights were saved with {self.config.description!r}, but are loaded with {asked!r}. If the two "
                "compute differently, the results will be wrong.",
                stacklevel=4,
            )
        config = asked or self.config
        if isinstance(config, StoredCustomConfig):
            raise ValueError(
                f"These are the weights of a custom network, saved with {config.description!r}. Loading never imports "
                "code, so pass that config in Python: Tokenizer.from_pretrained(path, preset=config)."
            )
        if config is None and wan.is_wan(self.weights):
            return wan.architecture_of(self.weights)
        config = config or _recognise(without_other_half(self.weights, CosmosNetwork, half), half)
        return replace(config, **self.corrections) if isinstance(config, Architecture) else config


def network_class(config: object) -> type[Network]:
    """Return the kind of network that `config` describes."""
    built_in = next((network for kind, network in NETWORKS.items() if isinstance(config, kind)), None)
    custom: type[Network] | None = config._custom_network if isinstance(config, NetworkConfig) else None
    if built_in and custom:
        raise TypeError(f"The config of {custom.__name__} is a built-in network's. Derive your own from NetworkConfig.")
    if network := built_in or custom:
        return network
    raise TypeError(
        f"{config!r} is not an Architecture. Pass one, such as PRESETS['tiny-CV'], or the config of a custom network, "
        "which is declared as `class MyNetwork(Network, config=MyConfig)`."
    )


def is_custom(config: NetworkConfig) -> bool:
    """Tell whether `config` describes a network of the user's, which no file can rebuild."""
    return not isinstance(config, tuple(NETWORKS))


def only_half(weights: Mapping[str, Tensor]) -> Half | None:
    """Return the half that `weights` hold, or None if they hold both or neither."""
    halves = [half for half in HALVES if any(key.startswith(f"{half}.") for key in weights)]
    return halves[0] if len(halves) == 1 else None


def without_other_half(weights: Mapping[str, Tensor], network: type[Network], half: Half | None) -> dict[str, Tensor]:
    """Drop the weights that `half` does not need. Unknown keys stay, to be named in an error."""
    unwanted = tuple(set(network._key_prefixes()) - set(network._key_prefixes(half)))
    return {key: value for key, value in weights.items() if not key.startswith(unwanted)}


def _recognise(weights: Mapping[str, Tensor], half: Half | None) -> Architecture:
    """Return the Cosmos preset that has the keys and shapes of `weights`."""
    if not any(key.startswith(CosmosNetwork._key_prefixes()) for key in weights):
        keys = _first_few(list(weights))
        raise ValueError(f"These are not a Cosmos tokenizer's weights, nor a Wan VAE's. The keys are {keys}.")
    if any(".mid_block." in key for key in weights):
        raise ValueError("These weights have diffusers' keys. Load them from their folder, with its config.json.")
    video = any(".conv3d." in key for key in weights)
    misfits = {}
    # Building a network to compare with takes a moment, so those of the right width go first.
    widths = {len(value) for key, value in weights.items() if ".mid." in key and value.ndim}
    presets = [(name, config) for name, config in PRESETS.items() if isinstance(config, Architecture)]
    for name, config in sorted(presets, key=lambda it: it[1].channels * it[1].channels_mult[-1] not in widths):
        if config.is_video == video:
            with torch.device("meta"):
                expected = without_other_half(CosmosNetwork(config).state_dict(), CosmosNetwork, half)
            misfits[name] = mismatches(weights, expected)
            if not misfits[name]:
                return config
    nearest = min(misfits, key=lambda name: sum(map(len, misfits[name].values())))
    raise ValueError(
        f"The weights fit no preset. Against the nearest, {nearest}: {describe(misfits[nearest])}. "
        "For a custom model, pass preset=Architecture(...)."
    )


def mismatches(weights: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> dict[str, list[str]]:
    """Return the keys that are "missing", "unknown" or "misshapen". It is empty if the weights fit."""
    found = {
        "missing": [key for key in expected if key not in weights],
        "unknown": [key for key in weights if key not in expected],
        "misshapen": [
            f"{key} ({list(weights[key].shape)}, not {list(value.shape)})"
            for key, value in expected.items()
            if key in weights and weights[key].shape != value.shape
        ],
    }
    return {kind: names for kind, names in found.items() if names}


def describe(mismatched: Mapping[str, list[str]]) -> str:
    """Return the result of `mismatches` as a phrase for an error message."""
    return "; ".join(f"{kind} {_first_few(names)}" for kind, names in mismatched.items())


def _first_few(names: list[str]) -> str:
    return (", ".join(names[:5]) or "none") + (f" and {len(names) - 5} more" if len(names) > 5 else "")
