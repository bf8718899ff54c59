"""The loop with a real checkpointer, in one process."""

import itertools
import random
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from resumable import Noisy, assert_same_bits, build, fit, hooks, step
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR, LinearLR, SequentialLR
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from treadle.checkpointing import Checkpointer, list_steps
from treadle.trainloop import Loader, Mix, Phase, Preempted, Trainer, schedule

pytestmark = pytest.mark.filterwarnings("ignore:The run goes on", "ignore:.*Loader (has none|restores)")


class Crash(Exception):
    pass


def crash_after(steps):
    def check(run):
        if run.step == steps:
            raise Crash

    return hooks(on_step_start=check)


class Stream(IterableDataset):
    def __init__(self):
        self.samples, self.next = Noisy(17), 0

    def __iter__(self):
        while self.next < len(self.samples):
            self.next += 1
            yield self.samples[self.next - 1]
        self.next = 0

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


DATA = {
    "loader": lambda: Loader(Noisy(17), 3, shuffle=True),
    "workers": lambda: Loader(Noisy(17), 3, shuffle=True, workers=2),
    "mix": lambda: Loader(Mix([Noisy(4), Noisy(13)], [1, 1]), 3, shuffle=True),
    "iterable": lambda: Loader(Stream(), 3),
    "stateful": lambda: StatefulDataLoader(Noisy(17), 3, shuffle=True),
    "stateful-iterable": lambda: StatefulDataLoader(Stream(), 3),
    "plain": lambda: DataLoader(Noisy(17), 3, shuffle=True),
    "plain-workers": lambda: DataLoader(Noisy(17), 3, shuffle=True, num_workers=1),
    "list": lambda: list(Loader(Noisy(17), 3)),
}


@pytest.mark.parametrize("kind", DATA)
def test_any_data_resumes_inside_an_epoch_and_at_its_end(kind, device, tmp_path):
    options = {"checkpoint_every": 1, "device": device, "deterministic": True}
    unbroken = fit(build(tmp_path / "a", **options), 11, data=DATA[kind]())
    for steps in (2, 3, 7):  # An epoch has three steps.
        with pytest.raises(Crash):
            fit(build(tmp_path / "b", callbacks=[crash_after(steps)], **options), 11, data=DATA[kind]())
        random.random(), np.random.rand(), torch.rand(1)
    assert_same_bits(fit(build(tmp_path / "b", **options), 11, data=DATA[kind]()), unbroken)


def test_the_scaler_and_extra_objects_come_back(device, tmp_path):
    def trainer(folder, *callbacks):
        count = nn.Module()
        count.register_buffer("steps", torch.zeros(()))
        scaler = torch.amp.GradScaler(device.type, init_scale=2.0**18, growth_interval=2)
        callbacks = [hooks(on_step_end=lambda *unused: count.steps.add_(1)), *callbacks]
        options = {"precision": "fp16", "scaler": scaler, "extra": {"count": count}, "device": device}
        return build(tmp_path / folder, callbacks=callbacks, deterministic=True, **options), scaler, count

    unbroken, unbroken_scaler, _ = trainer("a")
    expected = fit(unbroken, 12)
    with pytest.raises(Crash):
        fit(trainer("b", crash_after(8))[0], 12)
    resumed, scaler, count = trainer("b")
    assert_same_bits(fit(resumed, 12), expected)
    assert scaler.state_dict() == unbroken_scaler.state_dict()
    assert count.steps == 12


def test_phases_resume_and_name_checkpoints_by_one_count(tmp_path):
    def trained(folder, *callbacks):
        model = build(tmp_path / "unused").run.model
        phases = [
            Phase(name, model[at], torch.optim.Adam(model[at].parameters()), step, start=start)
            for name, at, start in (("first", 0, 0), ("late", 4, 3))
        ]
        checkpointer = Checkpointer(tmp_path / folder, keep_last=None)
        trainer = Trainer.from_phases(model, phases, checkpointer=checkpointer, checkpoint_every=2, callbacks=callbacks)
        return trainer.fit(Loader(Noisy(), 4, shuffle=True), steps=7).full_weights()

    for steps in (2, 5):
        with pytest.raises(Crash):
            trained("b", crash_after(steps))
    assert_same_bits(trained("b"), trained("a"))
    assert list_steps(tmp_path / "b") == [2, 4, 6, 7]


def test_saving_more_often_and_extending_a_run_change_nothing(tmp_path):
    fit(build(tmp_path / "a", checkpoint_every=1, validate_every=1), 5)
    extended, unbroken = fit(build(tmp_path / "a"), 9), fit(build(tmp_path / "b", checkpoint_every=None), 9)
    assert_same_bits([extended["weights"], extended["ema"]], [unbroken["weights"], unbroken["ema"]])


def rates_used(folder, make_scheduler, steps, *callbacks, rate=1.0):
    model, rates = nn.Linear(1, 1), []
    optimizer = torch.optim.SGD(model.parameters(), rate)
    note = hooks(before_update=lambda run, optimizer: rates.append(float(optimizer.param_groups[0]["lr"])))
    options = {"checkpointer": Checkpointer(folder), "checkpoint_every": 2, "callbacks": [note, *callbacks]}
    trainer = Trainer(model, optimizer, lambda model, x: model(x).sum(), scheduler=make_scheduler(optimizer), **options)
    trainer.fit(Loader(torch.ones(2, 1)), steps=steps)
    return rates


SCHEDULES = {
    "ours": lambda optimizer, steps: schedule(optimizer, "polynomial", steps=steps),
    "lambda": lambda optimizer, steps: LambdaLR(optimizer, lambda step: 1 - step / steps),
    "sequential": lambda optimizer, steps: SequentialLR(
        optimizer, [LinearLR(optimizer), LambdaLR(optimizer, lambda step: 1 - (step + 2) / steps)], [2]
    ),
}


@pytest.mark.parametrize("as_rate", [float, torch.tensor])
@pytest.mark.parametrize("kind", SCHEDULES)
def test_an_extended_run_takes_its_first_step_at_the_new_schedules_rate(kind, as_rate, tmp_path):
    rates_used(tmp_path, lambda optimizer: SCHEDULES[kind](optimizer, 4), 4, rate=as_rate(1.0))
    rates = rates_used(tmp_path, lambda optimizer: SCHEDULES[kind](optimizer, 8), 8, rate=as_rate(1.0))
    assert rates == [0.5, 0.375, 0.25, 0.125]


def test_a_schedule_sets_the_new_rate_without_the_trainer_too(tmp_path):
    def state(steps):
        optimizer = torch.optim.SGD([nn.Parameter(torch.zeros(1))], 1.0)
        return {"optimizer": optimizer, "scheduler": schedule(optimizer, "polynomial", steps=steps)}

    short, long = state(1), state(4)
    short["optimizer"].step(), short["scheduler"].step()
    with Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(1, short)
        checkpoints.load(long)
    assert [each["optimizer"].param_groups[0]["lr"] for each in (short, long)] == [0, 0.75]
    assert long["scheduler"].get_last_lr() == [0.75]


@pytest.mark.parametrize("kind", ["set by a callback", "read from outside"])
def test_a_resume_keeps_a_rate_that_the_step_alone_does_not_give(kind, tmp_path):
    def rates(*callbacks):
        outside = {"factor": 1.0}

        def lower(run, *unused):
            if kind == "set by a callback":
                run.optimizers["main"].param_groups[0]["lr"] = 0.5
            outside["factor"] = 0.25

        make = schedule if kind == "set by a callback" else lambda each: LambdaLR(each, lambda _: outside["factor"])
        return rates_used(tmp_path, make, 3, hooks(on_step_end=lower), *callbacks)

    with pytest.raises(Crash):
        rates(crash_after(2))
    assert rates() == [0.5 if kind == "set by a callback" else 0.25]


@pytest.mark.parametrize("cut", [2, 4])
def test_a_sequence_of_schedules_resumes_in_either_part(cut, tmp_path):
    def make(optimizer):
        return SequentialLR(optimizer, [schedule(optimizer), schedule(optimizer, warmup=3)], [3])

    with pytest.raises(Crash):
        rates_used(tmp_path, make, 6, crash_after(cut))
    assert rates_used(tmp_path, make, 6) == [1, 1, 1, 0.25, 0.5, 0.75][cut:]


def test_a_schedule_that_keeps_its_old_length_is_named(tmp_path):
    rates_used(tmp_path, lambda optimizer: CosineAnnealingLR(optimizer, 2), 2)
    with pytest.warns(UserWarning, match=r"T_max \(which is kept .* was \[2\] and is now \[4\]"):
        assert rates_used(tmp_path, lambda optimizer: CosineAnnealingLR(optimizer, 4), 4)[0] == 0


def test_a_finished_run_does_nothing_more(tmp_path):
    expected = fit(build(tmp_path), 7)
    files = {path: path.stat().st_mtime_ns for path in tmp_path.glob("step_*/*")}

    def forbidden(*unused):
        raise AssertionError

    idle = hooks(on_step_start=forbidden, on_validation_start=forbidden, on_log=forbidden)
    assert_same_bits(fit(build(tmp_path, callbacks=[idle]), 7), expected)
    assert {path: path.stat().st_mtime_ns for path in tmp_path.glob("step_*/*")} == files

    trainer = build(tmp_path)
    assert trainer.restore() == 7
    assert trainer.validate(Loader(Noisy(5), 2))["val_ema/loss"] == expected["logs"][7, "val_ema/loss"]


def test_checkpoints_by_the_clock_and_their_hooks(tmp_path):
    events = []
    callback = hooks(
        on_checkpoint_start=lambda run: events.append(("start", run.step)),
        on_checkpoint_saved=lambda run, step: events.append(("saved", step)),
    )
    fit(build(tmp_path, checkpoint_every=None, checkpoint_every_s=0, callbacks=[callback], keep_last=None), 3)
    assert sorted(events) == [(event, step) for event in ("saved", "start") for step in (1, 2, 3)]
    assert list_steps(tmp_path) == [1, 2, 3]


@pytest.mark.parametrize(
    ("options", "data", "message"),
    [
        ({"seed": 1}, {}, "seed was 0 and is now 1"),
        ({}, {"data": Loader(Noisy(38), 3, shuffle=True)}, "data length was 37 and is now 38"),
        ({}, {"data": Loader(Noisy(), 3)}, "shuffle was True and is now False"),
    ],
)
def test_a_resume_that_would_be_wrong_is_refused(options, data, message, tmp_path):
    fit(build(tmp_path), 3)
    with pytest.raises(ValueError, match=message):
        fit(build(tmp_path, **options), 6, **data)
    assert list_steps(tmp_path) == [3]


def test_new_data_is_allowed_on_request(tmp_path):
    fit(build(tmp_path), 3)
    with pytest.warns(UserWarning, match="data length was 37 and is now 6"):
        run = build(tmp_path, accumulate=1).fit(Loader(Noisy(6), 3), steps=5, new_data=True)
    assert run.callbacks["history"].seen[3:] == [[0, 1, 2], [3, 4, 5]]


def test_other_differences_are_named_and_the_epoch_is_still_seen_once(tmp_path):
    fit(build(tmp_path, accumulate=1), 3)
    with pytest.warns(UserWarning, match="batch size was 3 and is now 7; the list of callbacks was .* now .*'hooks'"):
        outcome = fit(build(tmp_path, accumulate=1, callbacks=[hooks()]), 7, size=7)
    assert sorted(itertools.chain(*outcome["seen"])) == list(range(37))


@pytest.mark.parametrize(("kind", "count"), [("plain", 1), ("list", 1), ("loader", 0), ("iterable", 0)])
def test_the_loop_says_once_what_it_cannot_promise(kind, count, tmp_path):
    with warnings.catch_warnings(record=True, action="always") as caught:
        fit(build(tmp_path), 7, data=DATA[kind]())
    assert ["Loader has none of these limits" in str(warning.message) for warning in caught] == [True] * count


def test_a_rollback_leaves_out_the_bad_batches_even_after_a_crash(tmp_path):
    def judge(run, batch, result):
        if 16 in batch[0] and run.epoch == 0:
            run.request_rollback(bad_steps=2)

    def attempt(folder, *callbacks):
        trainer = build(tmp_path / folder, accumulate=1, callbacks=[hooks(on_step_end=judge), *callbacks])
        return fit(trainer, 8, data=Loader(Noisy(), 4))

    def crash_once_rolled_back(run):
        if run.rollbacks:
            raise Crash

    with pytest.raises(ValueError, match="needs a checkpoint from step 3 or before"):
        trainer = build(tmp_path / "c", accumulate=1, checkpoint_every=4, callbacks=[hooks(on_step_end=judge)])
        fit(trainer, 8, data=Loader(Noisy(), 4))
    with pytest.raises(Crash):
        attempt("b", hooks(on_step_start=crash_once_rolled_back))
    unbroken = attempt("a")
    assert [seen[0] for seen in unbroken["seen"]] == [0, 4, 8, 20, 24, 28, 32, 36]
    assert unbroken["counters"]["rollbacks"] == 1
    assert_same_bits(attempt("b"), unbroken)


@pytest.mark.parametrize("budget", [{"steps": 3}, {"epochs": 1}])
def test_a_script_with_two_stages_resumes_in_the_second(budget, tmp_path):
    def script(folder, *callbacks):
        trainer = build(tmp_path / folder, checkpoint_every=1, callbacks=callbacks)
        trainer.fit(Loader(Noisy(17), 3, shuffle=True), **budget)
        return trainer.fit(Loader(Noisy(), 3, shuffle=True), steps=8, new_data=True).full_weights()

    with pytest.raises(Crash):
        script("b", crash_after(5))
    assert_same_bits(script("b"), script("a"))


def plain_trainer(folder, rate=0.1, callbacks=(), checkpoint_every=2, **keep):
    model = build(folder / "unused").run.model
    return Trainer(
        model,
        torch.optim.SGD(model.parameters(), rate),
        step,
        validation_step=lambda model, batch, run: torch.tensor(abs(run.step - 4.0)),
        callbacks=callbacks,
        checkpointer=Checkpointer(folder, **keep),
        checkpoint_every=checkpoint_every,
        validate_every=2,
    )


def test_best_checkpoints_milestones_and_snapshots_despite_a_preemption(tmp_path):
    keep = {"keep_last": 1, "keep_best": 1, "monitor": "val/loss", "keep_steps": [3], "snapshot_every": 5}
    stop = hooks(on_step_end=lambda run, *unused: run.step == 4 and run.request_stop(unfinished=True))
    with pytest.raises(Preempted):
        plain_trainer(tmp_path, callbacks=[stop], **keep).fit(Loader(Noisy(), 4), Loader(Noisy(1)), steps=8)
    plain_trainer(tmp_path, **keep).fit(Loader(Noisy(), 4), Loader(Noisy(1)), steps=8)
    assert list_steps(tmp_path) == [3, 4, 8]
    assert list_steps(tmp_path, snapshots=True) == [5]


@pytest.mark.parametrize(("checkpoint_every", "kept"), [(None, [13]), (3, [12, 13]), (8, [8, 13]), (2, [4, 8, 12, 13])])
def test_milestones_that_would_not_be_saved_get_a_warning(checkpoint_every, kept, tmp_path, recwarn):
    trainer = plain_trainer(tmp_path, checkpoint_every=checkpoint_every, keep_last=1, keep_every=4)
    trainer.fit(Loader(Noisy(), 4), steps=13)
    assert list_steps(tmp_path) == kept
    warned_at = [each.filename for each in recwarn if "does not save at step 4" in str(each.message)]
    assert warned_at == ([] if 4 in kept else [__file__])


def test_a_changed_learning_rate_is_named(tmp_path):
    plain_trainer(tmp_path).fit(Loader(Noisy(), 4), steps=1)
    with pytest.warns(UserWarning, match=r"lr \(which is kept .* was \[0.1\] and is now \[0.001\]"):
        assert plain_trainer(tmp_path, 0.001).fit(Loader(Noisy(), 4), steps=2).logged["lr"] == 0.1
    with warnings.catch_warnings(action="error"):
        plain_trainer(tmp_path).fit(Loader(Noisy(), 4), steps=3)


def test_a_rollback_to_the_best_checkpoint_keeps_it_the_best(tmp_path):
    once = hooks(on_step_end=lambda run, *unused: (run.step, run.rollbacks) == (5, 0) and run.request_rollback())
    trainer = plain_trainer(tmp_path, callbacks=[once], keep_last=1, keep_best=1, monitor="val/loss")
    assert trainer.fit(Loader(Noisy(), 4), Loader(Noisy(1)), steps=8).rollbacks == 1
    assert list_steps(tmp_path) == [4, 8]


def test_a_stored_run_of_the_first_release_goes_on(tmp_path):
    """`stored/run-v1` is `fit(build(folder, chancy=False), 4)`. It must never be made again: users have such runs."""
    shutil.copytree(Path(__file__).parent / "stored" / "run-v1", tmp_path / "old")
    resumed, unbroken = (fit(build(tmp_path / name, chancy=False), 9) for name in ("old", "new"))
    assert (resumed["seen"], resumed["counters"]) == (unbroken["seen"], unbroken["counters"])
    # Another processor rounds the first four steps differently.
    torch.testing.assert_close([resumed["weights"], resumed["ema"]], [unbroken["weights"], unbroken["ema"]])
