"""Causal video and image tokenizers that load NVIDIA Cosmos checkpoints and stream clips of any length."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from treadle.videotokenizer.architecture import Architecture, LatentStats
    from treadle.videotokenizer.networks.autoencoder import Reconstruction
    from treadle.videotokenizer.presets import PRESETS
    from treadle.videotokenizer.token_file import TokenFile
    from treadle.videotokenizer.tokenizer import Tokenizer

__all__ = ["PRESETS", "Architecture", "LatentStats", "Reconstruction", "TokenFile", "Tokenizer"]

_MODULES = {
    "Architecture": "architecture",
    "LatentStats": "architecture",
    "PRESETS": "presets",
    "Reconstruction": "networks.autoencoder",
    "TokenFile": "token_file",
    "Tokenizer": "tokenizer",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Import on first use, so that a command's `--help` does not wait for torch."""
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__]
