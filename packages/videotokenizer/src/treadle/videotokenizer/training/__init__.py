"""Training and fine-tuning: `train(TrainConfig.from_arguments("run_dir=runs/a", "steps=500"))`."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .callbacks import ExpandLossMask
    from .config import TrainConfig
    from .recipe import train

__all__ = ["ExpandLossMask", "TrainConfig", "train"]

_HOMES = {"ExpandLossMask": "callbacks", "TrainConfig": "config", "train": "recipe"}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)
