"""EarlyStopping, TimeLimit and the decisions of SpikeRollback."""

import math
import random

import pytest
import torch
from callbacks_parts import Clock, fit, hooks, network, pairs, regress, trainer_for

from treadle.callbacks import EarlyStopping, SpikeRollback, TimeLimit
from treadle.callbacks.guards import stopping
from treadle.trainloop import Loader, Run, StepResult


def scoring(scores):
    return lambda model, batch, run: torch.tensor(float(scores[run.step - 1]))


@pytest.mark.parametrize(
    ("scores", "options", "stops_at", "best_step"),
    [
        ([5, 4, 4, 6, 1], {}, 4, 2),
        ([5, 6, 4, 6, 3], {}, 5, 5),
        ([5, 4.8, 4.6, 1, 1], {"min_delta": 0.5}, 3, 1),
        ([1, 2, 1, 1, 9], {"mode": "max"}, 4, 2),
        ([math.nan, 3, math.nan, math.nan, 1], {}, 4, 2),
    ],
)
def test_stops_when_patience_runs_out(scores, options, stops_at, best_step):
    callback = EarlyStopping(patience=2, **options)
    run = fit([callback], 5, validation_step=scoring(scores), validate_every=1)
    assert (run.step, callback.best_step, callback.best) == (stops_at, best_step, scores[best_step - 1])


def test_validating_on_the_side_spends_no_patience_and_a_stopped_run_stays_stopped():
    trainer = trainer_for([EarlyStopping(patience=3)], validation_step=scoring([1] * 9), validate_every=1)
    data = Loader(pairs(), 4)
    trainer.fit(data, data, steps=2)
    trainer.validate(data)
    assert [trainer.fit(data, data, steps=9).step for _ in range(2)] == [4, 4]


@pytest.mark.parametrize(("first_budget", "odd_score"), [(3, 9), (3, 0), (4, 9)])
def test_an_extended_run_stops_where_an_unbroken_one_does(first_budget, odd_score):
    def stop(*budgets):
        scores = [odd_score, 5, odd_score, 6, odd_score, 4, *[7] * 9]
        callback, data = EarlyStopping(patience=2), Loader(pairs(), 4)
        trainer = trainer_for([callback], validation_step=scoring(scores), validate_every=2)
        return [trainer.fit(data, data, steps=steps).step for steps in budgets][-1], callback.best_step

    assert stop(first_budget, 15) == stop(15) == (10, 6)


def test_the_best_of_another_metric_is_forgotten():
    first = fit([EarlyStopping()], 1, validate_every=1).callbacks["early_stopping"]
    second = EarlyStopping("val/accuracy", mode="max")
    second.load_state_dict(first.state_dict())
    assert first.best is not None
    assert second.best is None


def test_mistakes_show_early():
    for callback, options, message in [
        (EarlyStopping(), {}, "validation data"),
        (EarlyStopping("val_ema/loss"), {"validate_every": 1000}, "val_ema/loss"),
        (TimeLimit(hours=1), {}, "checkpointer"),
        (SpikeRollback(), {}, "checkpointer"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit([callback], 1, step=lambda model, batch: pytest.fail("It trained."), **options)
    with pytest.raises(ValueError, match=r"'val/psnr', but validation gives \['val/loss'\]"):
        options = {"validate_every": 1000, "validation_step": regress}
        fit([EarlyStopping("val/psnr")], 5, step=lambda model, batch: pytest.fail("It trained."), **options)
    with pytest.raises(ValueError, match="time limit"):
        TimeLimit()


def first_request(callbacks, losses, rollbacks=0):
    """Drives a hand-written loop through the losses. Returns the step of the first request, and the request."""
    model = network()
    with Run(model, torch.optim.SGD(model.parameters()), callbacks=callbacks) as run:
        run.can_checkpoint, run.rollbacks = True, rollbacks
        run.start()
        run.take_requests()
        for loss in torch.tensor(losses):
            run.start_step(loss[None])
            run.approve_update(loss)
            run.end_step(loss[None], StepResult(loss))
            if any(requests := run.take_requests()):
                return run.step, requests
    return None, None


def test_the_time_limit_leaves_room_for_the_longest_gap_but_the_first(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(stopping, "time", clock)
    ticking = clock.ticking(lambda step: {1: 30, 3: 10}.get(step, 1))
    step, requests = first_request([ticking, TimeLimit(minutes=1)], [1.0] * 99)
    assert (step, clock.now, requests.stop, requests.unfinished) == (12, 50, 1, 1)


def falling(count, seed=0):
    generator = random.Random(seed)
    return [math.exp(-step / 100) * generator.lognormvariate(0, 0.3) for step in range(count)]


@pytest.mark.parametrize("seed", range(3))
def test_a_noisy_loss_and_a_spike_that_heals_are_left_alone(seed):
    losses = falling(400, seed)
    losses[200:204] = [50, math.nan, 50, 50]
    assert first_request([SpikeRollback()], losses) == (None, None)


@pytest.mark.parametrize("offset", [0, -100])
@pytest.mark.parametrize("bad", [50.0, math.nan, math.inf, -math.inf])
def test_a_lasting_spike_asks_to_leave_out_its_steps_and_the_one_before(caplog, bad, offset):
    step, requests = first_request([SpikeRollback()], [loss + offset for loss in falling(30) + [bad] * 9])
    assert (step, requests.rollback) == (35, 6)
    assert "rollback 1 of at most 3" in caplog.text


def test_a_flat_loss_may_wobble_and_a_run_may_diverge_at_once():
    assert first_request([SpikeRollback()], [1.0] * 50 + [1.01] * 9) == (None, None)
    assert first_request([SpikeRollback()], [math.nan] * 9)[1].rollback == 5


@pytest.mark.parametrize("nothing", [lambda loss: None, lambda loss: StepResult(loss, weight=0)])
def test_steps_with_nothing_to_learn_from_are_no_divergence(nothing):
    def run_with(losses):
        def step(model, batch, run):
            zero, loss = model(batch[0]).sum() * 0, losses[run.step]
            return nothing(zero / 0) if loss is None else zero + loss

        requests = []
        pretend = hooks(setup=lambda run: setattr(run, "can_checkpoint", True))
        watch = hooks(on_step_end=lambda run, *_: requests.append(run.take_requests().rollback))
        fit([pretend, SpikeRollback(patience=3), watch], len(losses), step=step)
        return requests

    assert run_with([1, None, None, None, None, 1, math.nan, None, None, 1]) == [0] * 10
    # Inside a spike they are left out with it, so that the rollback reaches its beginning.
    assert run_with([1, 1, math.nan, None, None, math.nan]) == [0, 0, 0, 0, 0, 5]


def test_rollbacks_are_bounded():
    with pytest.raises(FloatingPointError, match="max_rollbacks=3"):
        first_request([SpikeRollback()], [math.nan] * 9, rollbacks=3)
