"""A PyTorch training loop that can be killed at any instant and resumes bit for bit."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from treadle.trainloop.callback import Callback, Media
    from treadle.trainloop.gathering import full_tensor
    from treadle.trainloop.loader import Loader
    from treadle.trainloop.metrics import Binned, Metrics
    from treadle.trainloop.order import Mix
    from treadle.trainloop.parameters import freeze, parameter_groups
    from treadle.trainloop.preemption import Preempted
    from treadle.trainloop.ranks import Ranks, choose_device
    from treadle.trainloop.run import Requests, Run
    from treadle.trainloop.schedules import schedule
    from treadle.trainloop.step import Phase, StepResult
    from treadle.trainloop.trainer import Trainer

__all__ = [
    "Binned",
    "Callback",
    "Loader",
    "Media",
    "Metrics",
    "Mix",
    "Phase",
    "Preempted",
    "Ranks",
    "Requests",
    "Run",
    "StepResult",
    "Trainer",
    "choose_device",
    "freeze",
    "full_tensor",
    "parameter_groups",
    "schedule",
]

_MODULES = {
    "Binned": "metrics",
    "Callback": "callback",
    "Loader": "loader",
    "Media": "callback",
    "Metrics": "metrics",
    "Mix": "order",
    "Phase": "step",
    "Preempted": "preemption",
    "Ranks": "ranks",
    "Requests": "run",
    "Run": "run",
    "StepResult": "step",
    "Trainer": "trainer",
    "choose_device": "ranks",
    "freeze": "parameters",
    "full_tensor": "gathering",
    "parameter_groups": "parameters",
    "schedule": "schedules",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Import on first use, so that a command's `--help` does not wait for torch."""
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__]
