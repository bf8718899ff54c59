import random

import pytest
import torch
from callbacks_parts import Clock, fit, follow, network, pairs, same_bits
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from treadle.callbacks import EMA, EveryN, every_n

ROWS = torch.zeros(12, 1)


def noting(fired, *arguments, **options):
    return EveryN(*arguments, function=lambda run, batch, result: fired.append(run.step), **options)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"every": 5}, [5, 10]),
        ({"at_start": True}, [1]),
        ({"every": 5, "at_start": True, "at_end": True}, [1, 5, 10, 12]),
        ({"every": 1, "at_start": True, "at_end": True}, list(range(1, 13))),
        ({"every": 10, "step_size": 3}, [4, 7, 10]),
    ],
)
def test_when_it_fires(options, expected):
    fired = []
    follow([noting(fired, **options)], ROWS)
    assert fired == expected


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.integers(1, 20), st.integers(1, 9), st.integers(1, 11))
def test_fires_once_at_each_crossing_wherever_the_run_is_cut(period, step_size, cut):
    fired = []
    _, state = follow([noting(fired, period, step_size=step_size, at_start=True)], ROWS[:cut])
    follow([noting(fired, period, step_size=step_size, at_start=True)], ROWS, cut, state)
    assert fired == [n for n in range(1, 13) if n == 1 or n * step_size // period > (n - 1) * step_size // period]


def test_seconds_count_across_a_resume_but_not_the_time_between(monkeypatch):
    clock, fired = Clock(), []
    monkeypatch.setattr(every_n, "time", clock)
    _, state = follow([clock.ticking(lambda step: 3), noting(fired, every_s=10)], ROWS[:6])
    clock.now += 1000
    follow([clock.ticking(lambda step: 3), noting(fired, every_s=10)], ROWS, 6, state)
    assert fired == [4, 8, 12]


def test_a_function_gets_the_batch_outputs_and_loss():
    seen = []
    fit([EveryN(2, lambda run, batch, result: seen.append((batch, result)))], 2)
    ((batch, result),) = seen
    same_bits(batch[0], pairs()[4:8][0])
    same_bits(result.loss, (result.outputs - batch[1]).square().mean())


def test_work_never_changes_training(device):
    class Sample(EveryN):
        def work(self, run, batch, result):
            run.model(torch.randn(4, 3, device=run.device) * random.random())

    def train(callbacks):
        model = nn.Sequential(network(), nn.BatchNorm1d(1), nn.Dropout(0.5))
        return fit([EMA(), *callbacks], 6, model, device=device).full_weights()

    same_bits(train([Sample(1), Sample(2, weights="ema")]), train([]))


def test_a_function_that_cannot_take_the_arguments_is_refused_at_once():
    class Short(EveryN):
        def work(self, run):
            pass

    for function in (lambda run: None, lambda run, batch, outputs, loss: None):
        with pytest.raises(ValueError, match=r"\(run, batch, result\)"):
            EveryN(50_000, function)
    with pytest.raises(ValueError, match=r"Short\.work"):
        Short(50_000)
    EveryN(1, max)  # A built-in may have no signature to check.


def test_mistakes_show_before_the_first_step():
    for arguments, message in [((), "period"), ((5,), "function"), ((0, print), "every"), ((2.5, print), "whole")]:
        with pytest.raises(ValueError, match=message):
            EveryN(*arguments)
    with pytest.raises(ValueError, match="weights is 'ema'"):
        fit([EveryN(1000, print, weights="ema")], 1)
    with pytest.raises(ValueError, match="last step"):
        follow([EveryN(1000, print, at_end=True)], ROWS, steps=None)
