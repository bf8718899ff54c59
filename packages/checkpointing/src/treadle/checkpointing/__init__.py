"""Checkpoints for PyTorch that are atomic, checksummed and written in the background."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .atomic import atomic_output
    from .catalog import list_steps
    from .checkpointer import Checkpointer
    from .entries import PerRank
    from .errors import CheckpointError, CheckpointWarning, DamagedCheckpointError, FolderInUseError, NewerFormatError
    from .model_folder import is_model_folder, read_model_config, read_model_weights, save_model_folder
    from .reading import Checkpoint, LoadReport, load_weights, read_checkpoint
    from .weights import Weights, read_weights

__all__ = [
    "Checkpoint",
    "CheckpointError",
    "CheckpointWarning",
    "Checkpointer",
    "DamagedCheckpointError",
    "FolderInUseError",
    "LoadReport",
    "NewerFormatError",
    "PerRank",
    "Weights",
    "atomic_output",
    "is_model_folder",
    "list_steps",
    "load_weights",
    "read_checkpoint",
    "read_model_config",
    "read_model_weights",
    "read_weights",
    "save_model_folder",
]

_EXPORTS = {
    "atomic": ["atomic_output"],
    "catalog": ["list_steps"],
    "checkpointer": ["Checkpointer"],
    "entries": ["PerRank"],
    "errors": [
        "CheckpointError",
        "CheckpointWarning",
        "DamagedCheckpointError",
        "FolderInUseError",
        "NewerFormatError",
    ],
    "model_folder": ["is_model_folder", "read_model_config", "read_model_weights", "save_model_folder"],
    "reading": ["Checkpoint", "LoadReport", "load_weights", "read_checkpoint"],
    "weights": ["Weights", "read_weights"],
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Import on first use, so that `--help` does not wait for torch."""
        for module, names in _EXPORTS.items():
            if name in names:
                return getattr(import_module(f".{module}", __name__), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
