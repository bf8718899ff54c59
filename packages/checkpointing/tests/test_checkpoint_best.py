"""Which checkpoints are the best, what stays, and what it costs to know."""

import math
import random
import shutil

import pytest
from checkpoint_support import save_steps, slow_disk

from treadle.checkpointing import Checkpointer, CheckpointWarning, read_checkpoint
from treadle.checkpointing.save import lock
from treadle.checkpointing.storage.remote import RemoteStorage


@pytest.mark.parametrize("seed", range(6))
def test_the_best_are_foretold_and_kept_through_ties_restarts_and_rewinds(tmp_path, seed):
    draw = random.Random(seed)
    last, best, sign = draw.choice([1, 2, 5]), draw.choice([1, 2, 5]), draw.choice([1, -1])
    options = {"keep_last": last, "keep_every": 7, "keep_best": best, "mode": "min" if sign == 1 else "max"}
    checkpoints, stored, step = Checkpointer(tmp_path, monitor="loss", **options), {}, 0
    for _ in range(40):
        if draw.random() < 0.1:
            checkpoints.close()
            checkpoints = Checkpointer(tmp_path, monitor="loss", **options)
        if draw.random() < 0.1:
            step = max(0, step - 3)
            checkpoints.rewind(step)
            stored = {each: loss for each, loss in stored.items() if each <= step}
        step += draw.choice([0, 1, 1, 2])
        if step in stored:
            checkpoints.wait()  # The first save of this step may still prune a rival of the second.
        stored[step] = draw.choice([math.nan, math.inf, 1.0, 2.0, 2.0, draw.random()])
        ranked = sorted((sign * loss, each) for each, loss in stored.items() if not math.isnan(loss))
        winners = [each for _, each in ranked[:best]]
        assert checkpoints.is_among_best(step, {"loss": stored[step]}) == (step in winners)
        checkpoints.save(step, {"step": step}, metrics={"loss": stored[step]})
        newest = sorted(stored)[-last:]
        stored = {each: loss for each, loss in stored.items() if each in newest + winners or each % 7 == 0}
    checkpoints.close()
    assert checkpoints.steps() == sorted(stored)


def test_a_save_in_flight_competes_and_is_not_waited_for(tmp_path):
    assert not Checkpointer(tmp_path).is_among_best(1, {"loss": 0.0})
    with Checkpointer(tmp_path, keep_best=1, monitor="loss") as checkpoints, slow_disk():
        assert checkpoints.monitor == "loss"
        checkpoints.save(1, {"step": 1}, metrics={"loss": 2.0})
        assert [checkpoints.is_among_best(2, {"loss": loss}) for loss in (1.0, 2.0, 3.0)] == [True, False, False]
        assert not checkpoints.is_among_best(2, {"other": 0.0})


@pytest.mark.parametrize("again", [None, {"rate": 0.1}])
def test_saving_the_best_step_again_does_not_cost_it_its_place(tmp_path, again):
    with Checkpointer(tmp_path, keep_last=1, keep_best=1, monitor="loss") as checkpoints:
        for step, metrics in [(1, {"loss": 1.0}), (1, again), (2, {"loss": 2.0})]:
            checkpoints.save(step, {"step": step}, metrics=metrics)
    assert checkpoints.steps() == [1, 2]


def test_a_step_that_was_rewound_passes_on_no_metrics(tmp_path):
    with Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(2, {}, metrics={"loss": 1.0})
        checkpoints.rewind(1)
        checkpoints.save(2, {})
    assert read_checkpoint(tmp_path).metrics == {}


def test_none_is_pruned_in_favour_of_one_that_has_gone(tmp_path):
    with Checkpointer(tmp_path, keep_last=1, keep_best=1, monitor="loss") as checkpoints:
        for step in (1, 2, 3):
            checkpoints.save(step, {"step": step}, metrics={"loss": step})
            checkpoints.wait()
        shutil.rmtree(tmp_path / "step_000000001")
        checkpoints.save(4, {"step": 4}, metrics={"loss": 4})
    assert checkpoints.steps() == [3, 4]


def test_saving_below_a_step_that_load_would_take_warns_once(tmp_path):
    save_steps(tmp_path, [1, 9])
    with pytest.warns(CheckpointWarning, match="also has step 9") as caught:
        save_steps(tmp_path, [2, 3])
    assert len(caught) == 1


@pytest.mark.parametrize(
    "options",
    [
        {"keep_last": None},
        {"keep_last": 2, "keep_every": 10},
        {"keep_last": 2, "keep_every": 10, "keep_best": 2, "monitor": "loss"},
        {"keep_last": "all", "keep_snapshots": "all"},
        {"keep_last": 1, "keep_best": "all", "monitor": "loss"},
    ],
)
def test_the_requests_of_a_save_do_not_grow_with_what_is_kept(tmp_path, monkeypatch, options):
    def requests(kept):
        url = f"memory://{tmp_path}/{kept}"
        rules = {name: kept if value == "all" else value for name, value in options.items()}
        with Checkpointer(url, snapshot_every=1, **rules) as checkpoints:
            for step in [*range(10, 10 * kept + 1, 10), *range(10 * kept + 1, 10 * kept + 6)]:
                made.clear()
                checkpoints.is_among_best(step, {"loss": step})
                checkpoints.save(step, {"model": step}, metrics={"loss": step})
                checkpoints.snapshot(step, {"model": step})
                checkpoints.wait()
            saving = len(made)
        with Checkpointer(url) as checkpoints:
            made.clear()
            checkpoints.claim()
            assert checkpoints.load({"model": 0}) == checkpoints.steps()[-1]
            return saving, len(made)

    made, request = [], RemoteStorage._request
    monkeypatch.setattr(lock, "HEARTBEAT_S", 10_000)
    monkeypatch.setattr(RemoteStorage, "_request", lambda self, name: made.append(name) or request(self, name))
    assert requests(6) == requests(20)
