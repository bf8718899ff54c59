"""Damage, newer formats, failed loads and partial loads."""

import copy
import gc
import json
import random
import re
import shutil
import threading
import warnings
import weakref
from collections import Counter
from pathlib import Path

import pytest
import torch
from checkpoint_support import TRIALS, Box, assert_same, flip, load_stamp, names, network, save_steps, stamped, train
from torch import nn

from treadle.checkpointing import (
    Checkpointer,
    CheckpointError,
    CheckpointWarning,
    DamagedCheckpointError,
    NewerFormatError,
    load_weights,
    read_checkpoint,
)
from treadle.checkpointing.cli import main
from treadle.checkpointing.format.manifest import Manifest


def test_reading_writes_nothing(tmp_path):
    assert Checkpointer(tmp_path / "none").load(stamped(0)) is None
    with pytest.raises(CheckpointError, match="no checkpoint"):
        read_checkpoint(tmp_path / "none")
    assert names(tmp_path) == []


def test_what_was_read_is_freed_without_the_garbage_collector(tmp_path):
    save_steps(tmp_path, [1])
    box = Box()
    gc.disable()
    try:
        Checkpointer(tmp_path).load({"model": box})
        tensor = weakref.ref(box.state["a"])
        box.state = None
        assert tensor() is None
    finally:
        gc.enable()


def test_a_given_step_loads_or_raises(tmp_path):
    save_steps(tmp_path, [0, 1, 2])
    assert load_stamp(tmp_path, step=0) == (0, 0)
    with pytest.raises(CheckpointError, match="0, 1, 2"):
        load_stamp(tmp_path, step=5)
    flip(tmp_path / "step_000000002/model.safetensors")
    with pytest.raises(DamagedCheckpointError):
        load_stamp(tmp_path, step=2)


def test_random_damage_is_named_and_never_loaded(tmp_path, capsys):
    save_steps(tmp_path, [1, 2])
    rng, files = random.Random(0), sorted((tmp_path / "step_000000002").iterdir())
    for trial in range(TRIALS):
        path = rng.choice(files)
        original = path.read_bytes()
        if trial % 3 == 0:
            flip(path, rng.randrange(len(original)), rng.randrange(1, 256))
        elif trial % 3 == 1:
            path.write_bytes(original[: rng.randrange(len(original))])
        else:
            path.unlink()
        left = sorted(tmp_path.rglob("*"))
        with pytest.warns(CheckpointWarning, match=re.escape(str(path))):
            assert load_stamp(tmp_path) == (1, 1)
        assert main(["verify", str(tmp_path)]) == 1
        assert str(path) in capsys.readouterr().out
        assert sorted(tmp_path.rglob("*")) == left
        path.write_bytes(original)
    assert load_stamp(tmp_path) == (2, 2)


def test_every_byte_is_under_a_checksum(tmp_path):
    with Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(1, {"a": {"x": torch.ones(2), "y": torch.ones(1, dtype=torch.int8)}})
    for path in tmp_path.glob("*/*"):
        original = path.read_bytes()
        with path.open("r+b", buffering=0) as file:
            for at in range(len(original) + 1):
                file.seek(at)
                file.write(bytes([(original + b" ")[at] ^ 1 << at % 8]))
                with pytest.raises(DamagedCheckpointError, match=path.name):
                    read_checkpoint(tmp_path)
                file.seek(0)
                file.write(original)
            file.truncate()


@pytest.mark.parametrize("file", ["manifest.json", "model.safetensors"])
def test_with_no_usable_checkpoint_load_raises(tmp_path, file):
    save_steps(tmp_path, [1])
    (tmp_path / "step_000000001" / file).unlink()
    with pytest.raises(DamagedCheckpointError, match=file):
        load_stamp(tmp_path)


def test_a_folder_under_the_wrong_step_is_not_loaded(tmp_path):
    save_steps(tmp_path, [1])
    shutil.copytree(tmp_path / "step_000000001", tmp_path / "step_000000009")
    with pytest.warns(CheckpointWarning, match="belongs to step 1"):
        assert load_stamp(tmp_path) == (1, 1)


def test_the_writer_sets_a_damaged_step_aside(tmp_path):
    save_steps(tmp_path, [1])
    flip(tmp_path / "step_000000001/model.safetensors")
    damaged = (tmp_path / "step_000000001/model.safetensors").read_bytes()
    save_steps(tmp_path, [1])
    assert load_stamp(tmp_path) == (1, 1)
    assert (tmp_path / "step_000000001.damaged/model.safetensors").read_bytes() == damaged
    shutil.rmtree(tmp_path / "step_000000001")  # As if the writer had been killed in between.
    with pytest.raises(DamagedCheckpointError, match="only damaged"):
        load_stamp(tmp_path)


def test_one_checkpoint_is_not_taken_for_an_empty_folder_of_them(tmp_path):
    with pytest.raises(ValueError, match="folder above"):
        Checkpointer(tmp_path / "step_000000001")
    save_steps(tmp_path, [1])
    shutil.copytree(tmp_path / "step_000000001", tmp_path / "best")
    with pytest.raises(CheckpointError, match="is one checkpoint"):
        load_stamp(tmp_path / "best")


def test_a_link_to_a_missing_disk_is_damage(tmp_path):
    (tmp_path / "step_000000002").symlink_to(tmp_path / "unmounted/step_000000002")
    with pytest.raises(DamagedCheckpointError, match="step_000000002"):
        load_stamp(tmp_path)
    save_steps(tmp_path, [1])
    with pytest.warns(CheckpointWarning, match="step_000000002"):
        assert load_stamp(tmp_path) == (1, 1)
    save_steps(tmp_path, [2])
    assert load_stamp(tmp_path) == (2, 2)
    assert (tmp_path / "step_000000002.damaged").is_symlink()


def test_a_pruned_step_is_absent_though_the_users_files_remain(tmp_path):
    save_steps(tmp_path, [1])
    (tmp_path / "step_000000001/notes.txt").touch()
    save_steps(tmp_path, [2], keep_last=1)
    with pytest.raises(CheckpointError, match="There is no checkpoint"):
        load_stamp(tmp_path, step=1)


def test_a_failed_load_gives_plain_entries_their_own_objects_back(tmp_path):
    with Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(1, {"dict": {"scale": torch.zeros(1)}, "list": None, "pair": (1, 2), "last": 1})
    scale = nn.Parameter(torch.ones(1))
    state = {"dict": {"scale": scale}, "list": [3], "pair": (scale, 4), "last": Box(0, refuse=1)}
    before = dict(state)
    with pytest.raises(KeyError):
        checkpoints.load(state)
    assert all(state[name] is before[name] for name in state)
    assert state["dict"]["scale"] is scale
    assert state["list"] == [3]


@pytest.mark.filterwarnings("ignore:.*non-meta parameter")
def test_a_module_on_the_meta_device_is_not_taken_for_loaded(tmp_path):
    with Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(1, {"model": network(0)})
    model = network(1).to("meta")
    with pytest.raises(ValueError, match="to_empty"):
        checkpoints.load({"model": model})
    with pytest.raises(ValueError, match="to_empty"):
        load_weights(model, tmp_path)
    checkpoints.load({"model": model.to_empty(device="cpu")})
    assert_same(model.state_dict(), network(0).state_dict())


def test_a_newer_version_is_refused_by_name_and_left_alone(tmp_path):
    save_steps(tmp_path, [1, 2])
    path = tmp_path / "step_000000002/manifest.json"
    path.write_text(json.dumps({"format": "treadle-checkpoint", "version": 3}))
    with pytest.raises(NewerFormatError, match="version 3"):
        load_stamp(tmp_path)
    with pytest.raises(NewerFormatError, match="version 3"):
        save_steps(tmp_path, [2])
    save_steps(tmp_path, [3], keep_last=1)
    assert names(tmp_path) == ["step_000000002", "step_000000003"]


def test_a_flipped_bit_in_the_version_is_damage(tmp_path):
    save_steps(tmp_path, [1, 2])
    path = tmp_path / "step_000000002/manifest.json"
    flip(path, path.read_bytes().index(b'"version": 1') + 11, 2)
    with pytest.warns(CheckpointWarning, match="manifest.json"):
        assert load_stamp(tmp_path) == (1, 1)


def test_a_manifest_cannot_name_files_outside_its_folder(tmp_path):
    save_steps(tmp_path, [1])
    path = tmp_path / "step_000000001/manifest.json"
    manifest = Manifest.from_bytes(path.read_bytes(), "")
    parts = manifest.entries["stamp"].parts
    parts[0] = parts[0]._replace(index_file="../stamp.json")
    path.write_bytes(manifest.to_bytes())
    with pytest.raises(DamagedCheckpointError, match="outside"):
        load_stamp(tmp_path)


@pytest.mark.parametrize("cause", ["object", "shape", "entry"])
def test_a_failed_load_leaves_the_objects_as_they_were(tmp_path, cause, device):
    def make(seed):
        model = network(seed).to(device)
        if seed and cause == "shape":
            model[2] = nn.Linear(7, 2, device=device)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1 + seed)
        train(model, optimizer, 1 + seed)
        return {"count": seed, "log": [seed], "optimizer": optimizer, "model": model, "box": Box(seed, refuse=0)}

    def values(state):
        return copy.deepcopy(
            {name: getattr(item, "state_dict", lambda item=item: item)() for name, item in state.items()}
        )

    with Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(1, make(1))
        checkpoints.save(2, make(0))
    state = make(2) | ({"absent": 1} if cause == "entry" else {})
    before = values(state)
    with pytest.raises({"object": KeyError, "shape": RuntimeError, "entry": CheckpointError}[cause]):
        checkpoints.load(state)
    assert_same(values(state), before)


def test_entries_not_asked_for_are_not_read(tmp_path):
    save_steps(tmp_path, [1])
    for path in tmp_path.glob("*/optimizer.*"):
        path.unlink()
    state = {"stamp": 0, "ema": "untouched"}
    assert Checkpointer(tmp_path).load(state, optional=["ema"]) == 1
    assert state == {"stamp": 1, "ema": "untouched"}
    flip(tmp_path / "step_000000001/model.safetensors")  # Its last tensor is "a".
    found = read_checkpoint(tmp_path, entries=["model"], optional=["ema"], prefix="b")
    assert_same(found.state, {"model": {"b": stamped(1)["model"]["b"]}})


def test_load_weights_reports_what_matched_and_reads_no_more(tmp_path):
    source = network(0)
    weights = {"shadow": {**source.state_dict(), "gone": torch.ones(3, dtype=torch.int8)}, "updates": 4}
    with Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(3, {"ema": weights})
    flip(tmp_path / "step_000000003/ema.safetensors")  # Within "gone".
    target = nn.ModuleDict({"first": nn.Linear(4, 7), "2": nn.Linear(7, 2, bias=False), "new": nn.PReLU()})
    rename = {"shadow.": "", "shadow.0.": "first."}
    before = copy.deepcopy(target.state_dict())
    for options in ({"rename": rename, "strict": True}, {}):
        with pytest.raises(ValueError, match="does not fit"):
            load_weights(target, tmp_path, entry="ema", **options)
    assert_same(target.state_dict(), before)
    report = load_weights(torch.compile(target, backend="eager"), tmp_path, entry="ema", rename=rename)
    assert (report.step, report.matched) == (3, ("first.weight", "first.bias"))
    assert (report.missing, report.mismatched) == (("new.weight",), ("2.weight",))
    assert {"gone", "updates", "2.bias"} < set(report.unexpected)
    assert torch.equal(target["first"].weight, source[0].weight)
    report = load_weights(
        network(1), tmp_path, entry="ema", rename=lambda key: key[7:] if key[7:8].isdigit() else None, strict=True
    )
    assert str(report) == "step 3: 9 keys matched"


def test_a_live_run_can_be_read(tmp_path):
    save_steps(tmp_path, [0])
    steps = [step // 2 for step in range(2, 40)]
    writer = threading.Thread(target=save_steps, args=(tmp_path, steps), kwargs={"keep_last": 1})
    writer.start()
    seen = [0]
    with warnings.catch_warnings():
        warnings.simplefilter("error", CheckpointWarning)
        while writer.is_alive():
            step, stamp = load_stamp(tmp_path)
            assert seen[-1] <= step == stamp
            seen.append(step)
            writer.join(0.002)
    assert load_stamp(tmp_path) == (19, 19)


def test_the_stored_sample_of_version_1_opens():
    found = read_checkpoint(Path(__file__).parent / "stored/checkpoint-v1")
    assert (found.step, found.metrics) == (7, {"loss": 0.5})
    assert_same(found.state["model"], {"weight": torch.arange(6.0).reshape(3, 2)})
    assert_same(found.state["values"], {1: (None, float("inf")), "seen": Counter({3: 2})})
    assert found.state["position"] == [0, 1]
