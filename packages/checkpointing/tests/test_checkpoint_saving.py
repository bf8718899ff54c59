"""The copy, the background write, its failures, listeners and retention."""

import errno
import math
import os
import random
import threading
import time

import numpy as np
import pytest
import torch
from checkpoint_support import (
    Box,
    Events,
    flip,
    full_disk,
    load_stamp,
    names,
    save_steps,
    slow_disk,
    stamped,
)

from treadle.checkpointing import Checkpointer, CheckpointError, CheckpointWarning, list_steps, read_checkpoint


def test_checkpoint_holds_the_values_from_the_moment_of_the_call(tmp_path, device):
    state = {"tensor": torch.ones(1000, device=device), "box": Box({"array": np.ones(3), "list": [1]})}
    with Checkpointer(tmp_path) as checkpoints, slow_disk():
        checkpoints.save(1, state)
        state["tensor"].zero_()
        state["box"].state["array"][:] = 0
        state["box"].state["list"].append(2)
        assert checkpoints.steps() == []
    stored = read_checkpoint(tmp_path).state
    assert (stored["tensor"].sum(), stored["box"]["array"].sum(), stored["box"]["list"]) == (1000, 3, [1])


def test_buffers_are_reused_and_never_handed_out(tmp_path, device):
    with Checkpointer(tmp_path, keep_last=None) as checkpoints:
        with torch.inference_mode():
            checkpoints.save(1, {"box": Box(torch.ones(5000, device=device))})
        memory = checkpoints._buffers["step"]["box"]._memory
        assert memory.is_pinned() == (device.type == "cuda")
        box = Box()
        checkpoints.load({"box": box})
        checkpoints.save(2, {"box": Box(torch.zeros(5000, device=device))})
        assert checkpoints._buffers["step"]["box"]._memory is memory
        checkpoints.save(3, {"box": Box(torch.ones(9000, device=device))})
    assert box.state.sum() == 5000
    assert [read_checkpoint(tmp_path, step=step).state["box"].sum() for step in (1, 2, 3)] == [5000, 0, 9000]


def test_a_tensor_larger_than_every_chunk_size(tmp_path):
    state = {"box": {"large": torch.arange(9_000_001, dtype=torch.int32), "small": torch.ones(3)}, "last": 1}
    with Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(1, state)
    assert torch.equal(read_checkpoint(tmp_path).state["box"]["large"], state["box"]["large"])
    state["box"]["large"].fill_(7)
    with pytest.raises(KeyError):
        checkpoints.load(state | {"last": Box(0, refuse=1)})
    assert (state["box"]["large"] == 7).all()
    flip(tmp_path / "step_000000001/box.safetensors", 35_000_000)
    with pytest.raises(CheckpointError, match=r"box\.safetensors"):
        read_checkpoint(tmp_path)


@pytest.mark.parametrize("step", [1, 2], ids=["replacing", "new"])
@pytest.mark.parametrize("then", ["save", "wait", "close", "exit"])
def test_a_failed_write_raises_next_and_loses_nothing(tmp_path, then, step):
    checkpoints, events = save_steps(tmp_path, [1], keep_last=1), Events()
    files = sorted(tmp_path.rglob("*"))
    checkpoints.add_listener(events)
    calls = {"save": lambda: checkpoints.save(3, stamped(3)), "exit": lambda: checkpoints.__exit__(None, None, None)}
    with full_disk():
        checkpoints.save(step, stamped(2, 10_000))
        with pytest.raises(CheckpointError, match=f"step_00000000{step}.*File too large") as caught:
            (calls.get(then) or getattr(checkpoints, then))()
    assert caught.value.errno == caught.value.__cause__.errno == errno.EFBIG
    assert events.seen[-1] == ("on_save_failure", step)
    checkpoints.close()
    assert sorted(tmp_path.rglob("*")) == files
    assert load_stamp(tmp_path) == (1, 1)
    with checkpoints:
        checkpoints.save(4, stamped(4))
    assert names(tmp_path) == ["step_000000004"]


def test_a_failed_write_does_not_hide_the_error_that_ended_the_block(tmp_path):
    with full_disk(), pytest.raises(KeyError) as caught, Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(1, stamped(1, 10_000))
        raise KeyError
    assert "File too large" in caught.value.__notes__[0]


def test_every_file_is_flushed_before_publishing_and_that_before_pruning(tmp_path, monkeypatch):
    checkpoints, log = save_steps(tmp_path, [1], keep_last=1), []
    fsync, replace = os.fsync, os.replace
    monkeypatch.setattr(os, "fsync", lambda fd: (fsync(fd), log.append(os.fstat(fd).st_ino)))
    monkeypatch.setattr(os, "replace", lambda old, new: (replace(old, new), log.append(str(new).rpartition("/")[2])))
    with checkpoints:
        checkpoints.save(2, stamped(2))
    published, folder = log.index("step_000000002"), tmp_path / "step_000000002"
    assert {path.stat().st_ino for path in (folder, *folder.iterdir())} <= set(log[:published])
    assert log[published + 1 : published + 3] == [tmp_path.stat().st_ino, ".step_000000001.partial"]


def test_listeners_hear_everything_on_the_callers_thread(tmp_path):
    events = Events()
    with Checkpointer(tmp_path) as checkpoints:
        checkpoints.add_listener(events)
        with slow_disk():
            checkpoints.save(1, stamped(1))
            checkpoints.poll()
            assert events.seen == [("on_save_start", 1), ("on_save_copied", 1)]
        while len(events.seen) == 2:
            time.sleep(0.005)
            checkpoints.poll()
        assert checkpoints.steps() == [1]
        checkpoints.load(stamped(0))
        checkpoints.remove_listener(events)
        checkpoints.save(2, stamped(2))
    assert events.seen[2:] == [("on_save_success", 1), ("on_load", 1)]
    assert events.threads == {threading.current_thread()}


def test_listeners_adapt_state_in_and_out(tmp_path):
    class Adapter:
        def adapt_save(self, step, states):
            del states["box"]["cache"]
            states["note"] = step

        def adapt_load(self, step, states):
            return {"box": {"renamed": states["box"]["kept"]}, "added": step}

    state = {"box": Box({"kept": 1, "cache": object()})}
    with Checkpointer(tmp_path) as checkpoints:
        checkpoints.add_listener(Adapter())
        checkpoints.save(5, state)
        assert "cache" in state["box"].state
        state["added"] = None
        checkpoints.load(state)
    assert read_checkpoint(tmp_path).state == {"box": {"kept": 1}, "note": 5}
    assert (state["box"].state, state["added"]) == ({"renamed": 1}, 5)


def test_check_refuses_what_save_would_and_writes_and_tells_nothing(tmp_path):
    class Adapter:
        def adapt_save(self, step, states):
            del states["box"]["cache"]

    checkpoints, events, state = Checkpointer(tmp_path / "run"), Events(), {"box": Box({"cache": object()})}
    checkpoints.add_listener(events)
    checkpoints.check(stamped(1))
    with pytest.raises(TypeError, match=r"state\['box'\]\['cache'\]"):
        checkpoints.check(state)
    checkpoints.add_listener(Adapter())
    checkpoints.check(state)
    assert (events.seen, names(tmp_path), checkpoints._buffers["step"]) == ([], [], {})


def test_saving_and_loading_draw_no_random_numbers(tmp_path):
    def generators():
        return (
            random.getstate(),
            np.random.get_state()[1].tobytes(),
            np.random.get_state()[2],
            torch.get_rng_state().tolist(),
        )

    before = generators()
    save_steps(tmp_path, [1, 2, 2], keep_last=1).load(stamped(0))
    assert generators() == before


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"keep_last": None}, [1, 2, 3, 4, 5, 6, 7]),
        ({"keep_last": 2}, [6, 7]),
        ({"keep_last": 1, "keep_every": 3, "keep_steps": [2]}, [2, 3, 6, 7]),
        ({"keep_last": 1, "keep_best": 2, "monitor": "loss"}, [2, 5, 7]),
        ({"keep_last": 1, "keep_best": 1, "monitor": "loss", "mode": "max"}, [4, 7]),
    ],
)
def test_retention_holds_across_restarts(tmp_path, options, kept):
    for step, loss in enumerate([math.nan, 1.0, None, math.inf, torch.tensor(2.0), 2.0, 3.0], start=1):
        with Checkpointer(tmp_path, **options) as checkpoints:
            checkpoints.save(step, {"step": step}, metrics={} if loss is None else {"loss": loss})
    assert list_steps(tmp_path) == kept


def test_pruning_leaves_files_that_it_did_not_write(tmp_path):
    save_steps(tmp_path, [1], keep_last=1)
    mine = [tmp_path / "notes.txt", tmp_path / "step_1/a.json", tmp_path / "step_000000001/export.safetensors"]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    save_steps(tmp_path, [2, 3], keep_last=1)
    assert list_steps(tmp_path) == [3]
    assert names(tmp_path / "step_000000001") == [".unpublished", "export.safetensors"]
    mine.append(tmp_path / "step_000000001/model.json")
    mine[-1].write_text("mine")
    with pytest.warns(CheckpointWarning, match="also has step 3"):
        save_steps(tmp_path, [1, 4], keep_last=2)
    assert [path.read_text() for path in mine] == ["mine"] * 4


def test_a_checkpoint_linked_in_from_another_run_is_never_changed(tmp_path):
    save_steps(tmp_path / "other", [1])
    (tmp_path / "run").mkdir()
    (tmp_path / "run/step_000000001").symlink_to(tmp_path / "other/step_000000001")
    with Checkpointer(tmp_path / "run", keep_last=1) as checkpoints:
        checkpoints.save(1, stamped(5))
        with pytest.raises(CheckpointError, match="is a link"):
            checkpoints.wait()
        checkpoints.save(2, stamped(2))
    assert load_stamp(tmp_path / "other") == (1, 1)


def test_a_damaged_checkpoint_is_not_pruned_and_pushes_out_no_good_one(tmp_path):
    save_steps(tmp_path, [10, 20])
    flip(tmp_path / "step_000000020/model.safetensors")
    with Checkpointer(tmp_path, keep_last=2) as checkpoints:
        with pytest.warns(CheckpointWarning):
            checkpoints.load(stamped(0))
        checkpoints.save(30, stamped(30))
    assert list_steps(tmp_path) == [10, 20, 30]
    flip(tmp_path / "step_000000030/model.safetensors")
    with pytest.warns(CheckpointWarning, match="also has step 30"):
        save_steps(tmp_path, [15], keep_last=1)
    assert list_steps(tmp_path) == [15, 20, 30]


def test_snapshots_have_their_own_schedule_and_are_not_resumed_from(tmp_path):
    with Checkpointer(tmp_path, keep_last=1, snapshot_every=2, keep_snapshots=2) as checkpoints:
        for step in range(1, 8):
            checkpoints.snapshot(step, stamped(step))
        checkpoints.wait()
        assert checkpoints.load(stamped(0)) is None
        with slow_disk():  # Neither waits for the other.
            checkpoints.snapshot(8, stamped(8))
            checkpoints.save(8, stamped(9))
    assert list_steps(tmp_path, snapshots=True) == [6, 8]
    snapshot = read_checkpoint(tmp_path / "snapshot_000000008").state
    assert (list(snapshot), snapshot["model"]["a"][0]) == (["model"], 8)
    assert load_stamp(tmp_path) == (8, 9)


def test_rewind_sets_later_steps_aside(tmp_path):
    with Checkpointer(tmp_path, snapshot_every=3) as checkpoints:
        checkpoints.save(1, stamped(1))
        for _ in range(2):
            checkpoints.save(3, stamped(3))
            checkpoints.snapshot(3, stamped(3))
            checkpoints.rewind(1)
    assert (list_steps(tmp_path), list_steps(tmp_path, snapshots=True)) == ([1], [])
    assert read_checkpoint(tmp_path / "step_000000003.rewound-2").state["stamp"] == 3


@pytest.mark.parametrize(
    "options",
    [
        {"keep_last": 0},
        {"keep_every": 1.5},
        {"keep_best": 1},
        {"mode": "low"},
        {"keep_steps": [-1]},
        {"keep_steps": 5},
        {"keep_steps": range(10**12)},
        {"keep_snapshots": 2**63},
    ],
)
def test_bad_options_are_refused_by_name(tmp_path, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Checkpointer(tmp_path, **options)
