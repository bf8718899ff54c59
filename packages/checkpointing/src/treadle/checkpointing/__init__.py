"""Checkpoints for PyTorch that are atomic, checksummed and written in the background."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from treadle.checkpointing.atomic import atomic_output
    from treadle.checkpointing.catalog import list_steps
    from treadle.checkpointing.checkpointer import Checkpointer
    from treadle.checkpointing.entries import PerRank
    from treadle.checkpointing.errors import (
        CheckpointError,
        CheckpointWarning,
        DamagedCheckpointError,
        FolderInUseError,
        NewerFormatError,
    )
    from treadle.checkpointing.hub import fetch_from_hub
    from treadle.checkpointing.model_folder import (
        is_model_folder,
        read_model_config,
        read_model_weights,
        save_model_folder,
    )
    from treadle.checkpointing.reading import Checkpoint, LoadReport, load_weights, read_checkpoint
    from treadle.checkpointing.weights import Weights, read_weights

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
    "fetch_from_hub",
    "is_model_folder",
    "list_steps",
    "load_weights",
    "read_checkpoint",
    "read_model_config",
    "read_model_weights",
    "read_weights",
    "save_model_folder",
]

_MODULES = {
    "Checkpoint": "reading",
    "CheckpointError": "errors",
    "CheckpointWarning": "errors",
    "Checkpointer": "checkpointer",
    "DamagedCheckpointError": "errors",
    "FolderInUseError": "errors",
    "LoadReport": "reading",
    "NewerFormatError": "errors",
    "PerRank": "entries",
    "Weights": "weights",
    "atomic_output": "atomic",
    "fetch_from_hub": "hub",
    "is_model_folder": "model_folder",
    "list_steps": "catalog",
    "load_weights": "reading",
    "read_checkpoint": "reading",
    "read_model_config": "model_folder",
    "read_model_weights": "model_folder",
    "read_weights": "weights",
    "save_model_folder": "model_folder",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Import on first use, so that a command's `--help` does not wait for torch."""
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__]
