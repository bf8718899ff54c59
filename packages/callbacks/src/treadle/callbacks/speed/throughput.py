import operator
import resource
import sys
import time
from typing import Any

import torch

from treadle.callbacks.checks import check_integer
from treadle.trainloop import Callback, Run, StepResult


class Throughput(Callback, stored_as="throughput"):
    """Logs the run's speed and peak memory, under names that begin with `throughput/`.

    Rates and waiting times cover the time since the last report, including validation and saves. Waiting times and
    memory are those of the worst rank.

    | name | meaning |
    |---|---|
    | `steps_per_s` | steps per second |
    | `samples_per_s` | samples per second, over all ranks |
    | `data_wait_fraction` | the share of the time that the loop waited for batches |
    | `checkpoint_stall_s` | the seconds that the loop waited for saves |
    | `peak_memory_bytes` | the largest resident size of the training process so far |
    | `peak_device_memory_bytes` | on CUDA, the most memory that tensors have taken so far |

    Args:
        every: The number of steps between reports. The default is the run's `log_every`. The last step reports too.
    """

    draws_random = False
    makes_requests = False
    in_replay = False
    _at_last_report: tuple[float, ...]

    def __init__(self, every: int | None = None) -> None:
        self._every = None if every is None else check_integer("every", every)

    def on_restore(self, run: Run) -> None:
        self._at_last_report = _counters(run)

    def on_fit_start(self, run: Run) -> None:
        self._at_last_report = _counters(run)

    def on_step_end(self, run: Run, batch: Any, result: StepResult) -> None:
        if run.step % (self._every or run.log_every) and run.step != run.steps:
            return
        before, self._at_last_report = self._at_last_report, _counters(run)
        seconds, steps, samples, waited, stalled = map(operator.sub, self._at_last_report, before)
        worst = {
            "data_wait_fraction": waited / seconds,
            "checkpoint_stall_s": stalled,
            "peak_memory_bytes": _peak_resident_bytes(),
        }
        if run.device.type == "cuda":
            worst["peak_device_memory_bytes"] = torch.cuda.max_memory_allocated(run.device)
        by_rank = run.ranks.gather(worst)
        report = {"steps_per_s": steps / seconds, "samples_per_s": samples / seconds}
        report |= {name: max(each[name] for each in by_rank) for name in worst}
        run.log({f"throughput/{name}": value for name, value in report.items()})


def _counters(run: Run) -> tuple[float, ...]:
    return time.perf_counter(), run.step, run.samples, run.data_wait_s, run.checkpoint_stall_s


def _peak_resident_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
