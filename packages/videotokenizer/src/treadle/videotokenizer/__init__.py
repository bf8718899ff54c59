"""Causal video and image tokenizers that load NVIDIA Cosmos checkpoints and stream clips of any length."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .architecture import Architecture, LatentStats
    from .networks.autoencoder import Reconstruction
    from .presets import PRESETS
    from .token_file import TokenFile
    from .tokenizer import Tokenizer

__all__ = ["PRESETS", "Architecture", "LatentStats", "Reconstruction", "TokenFile", "Tokenizer"]

_HOMES = {
    "PRESETS": "presets",
    "Architecture": "architecture",
    "Reconstruction": "networks.autoencoder",
    "LatentStats": "architecture",
    "TokenFile": "token_file",
    "Tokenizer": "tokenizer",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)
