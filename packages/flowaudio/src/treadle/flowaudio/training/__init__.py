"""Training and fine-tuning: `train(TrainConfig.from_arguments("run_dir=runs/a", "steps=500"))`."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from treadle.flowaudio.training.config import TrainConfig
    from treadle.flowaudio.training.recipe import train

__all__ = ["TrainConfig", "train"]

_MODULES = {
    "TrainConfig": "config",
    "train": "recipe",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Import on first use, so that a command's `--help` does not wait for torch."""
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__]
