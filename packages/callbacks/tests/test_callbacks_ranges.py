import math

import pytest

from treadle import callbacks

# Each callback, with the arguments that it needs, and the names of its numbers.
NUMBERS = {
    "EMA": ({}, "decay sigma_rel warmup"),
    "PostHocEMA": ({"folder": "unused"}, "update_every snapshot_every start"),
    "EveryN": ({"function": print, "at_start": True}, "every every_s step_size"),
    "GradClip": ({"max_norm": 1}, "max_norm norm_type max_skips"),
    "NormMonitor": ({}, "every depth"),
    "SpikeRollback": ({}, "threshold patience window lookback max_rollbacks"),
    "EarlyStopping": ({}, "patience min_delta"),
    "TimeLimit": ({}, "hours minutes seconds"),
    "Watchdog": ({}, "timeout_s"),
    "Compile": ({}, "start cache_limit"),
    "Profiler": ({"folder": "unused"}, "start steps"),
    "Throughput": ({}, "every"),
}


@pytest.mark.parametrize("kind", NUMBERS)
def test_a_number_that_can_mean_nothing_is_refused(kind):
    needed, names = NUMBERS[kind]
    for name in names.split():
        for value in (math.nan, -math.inf, -1, True):
            with pytest.raises(ValueError, match=f"{name}|time limit"):
                getattr(callbacks, kind)(**{**needed, name: value})


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        ("Watchdog", "timeout_s", math.inf),
        ("SpikeRollback", "window", 10**30),
        ("EMA", "sigma_rel", 1e-300),
        ("EarlyStopping", "min_delta", math.inf),
    ],
)
def test_a_number_that_is_absurd_is_refused(kind, name, value):
    with pytest.raises(ValueError, match=name):
        getattr(callbacks, kind)(**{name: value})
