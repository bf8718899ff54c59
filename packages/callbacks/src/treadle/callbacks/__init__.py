"""Everything optional in a training run. Each callback resumes exactly, and works alone, under DDP and FSDP."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from treadle.callbacks.bar import progress_bar
    from treadle.callbacks.compile import Compile
    from treadle.callbacks.ema import EMA
    from treadle.callbacks.every_n import EveryN
    from treadle.callbacks.grad_clip import GradClip
    from treadle.callbacks.json_lines import JSONLines
    from treadle.callbacks.logger import Logger
    from treadle.callbacks.norm_monitor import NormMonitor
    from treadle.callbacks.post_hoc_ema import PostHocEMA
    from treadle.callbacks.profiler import Profiler
    from treadle.callbacks.progress import Progress
    from treadle.callbacks.spike_rollback import SpikeRollback
    from treadle.callbacks.stopping import EarlyStopping, TimeLimit
    from treadle.callbacks.tensor_board import TensorBoard
    from treadle.callbacks.throughput import Throughput
    from treadle.callbacks.watchdog import Watchdog

__all__ = [
    "EMA",
    "Compile",
    "EarlyStopping",
    "EveryN",
    "GradClip",
    "JSONLines",
    "Logger",
    "NormMonitor",
    "PostHocEMA",
    "Profiler",
    "Progress",
    "SpikeRollback",
    "TensorBoard",
    "Throughput",
    "TimeLimit",
    "Watchdog",
    "progress_bar",
]

_MODULES = {
    "Compile": "compile",
    "EMA": "ema",
    "EarlyStopping": "stopping",
    "EveryN": "every_n",
    "GradClip": "grad_clip",
    "JSONLines": "json_lines",
    "Logger": "logger",
    "NormMonitor": "norm_monitor",
    "PostHocEMA": "post_hoc_ema",
    "Profiler": "profiler",
    "Progress": "progress",
    "SpikeRollback": "spike_rollback",
    "TensorBoard": "tensor_board",
    "Throughput": "throughput",
    "TimeLimit": "stopping",
    "Watchdog": "watchdog",
    "progress_bar": "bar",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Import on first use, so that a command's `--help` does not wait for torch."""
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__]
