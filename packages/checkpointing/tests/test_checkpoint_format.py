"""Every name and key that reaches disk, spelled out. Released checkpoints and released readers rely on them."""

import json
import math
import time
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path

import numpy as np
import torch
from checkpoint_support import flip, names, save_steps, slow_disk, stamped
from safetensors import safe_open

from treadle.checkpointing import Checkpointer, save_model_folder


def saved(folder, state, **options):
    with Checkpointer(folder) as checkpoints:
        checkpoints.save(1, state, **options)
    return folder / "step_000000001"


def test_the_manifest_and_an_index(tmp_path):
    folder = saved(tmp_path, {"model": {"w": torch.ones(2)}}, metrics={"loss": math.inf})
    assert (folder / "model.json").read_text() == (
        '{"tree":{"w":{"$":"tensor","key":"w","dtype":"F32","shape":[2]}},'
        '"tensors":{"w":{"dtype":"F32","shape":[2],"start":128,"stop":136,"xxh3":"774376da7ad20e6b"}},'
        '"header":{"start":0,"stop":128,"xxh3":"cf3378e12d978ef3"}}'
    )
    manifest = json.loads((folder / "manifest.json").read_text())
    part = {
        "rank": 0,
        "index": "model.json",
        "index_bytes": 216,
        "index_xxh3": "7b3ebd636aa78745",
        "tensors": "model.safetensors",
        "tensors_bytes": 136,
    }
    assert list(manifest.items()) == [
        ("format", "treadle-checkpoint"),
        ("version", 1),
        ("step", 1),
        ("world_size", 1),
        ("created", manifest["created"]),
        ("metrics", {"loss": "inf"}),
        ("entries", {"model": {"per_rank": False, "parts": [part]}}),
        ("xxh3", manifest["xxh3"]),
    ]


def test_the_tag_and_keys_of_each_type(tmp_path):
    module = OrderedDict()
    module._metadata = {}
    expected = [
        ({1: 2}, "dict", "items"),
        (module, "OrderedDict", "items metadata"),
        (Counter(), "Counter", "items"),
        (defaultdict(list), "defaultdict", "items factory"),
        ((), "tuple", "items"),
        (set(), "set", "items"),
        (frozenset(), "frozenset", "items"),
        (torch.Size(), "Size", "items"),
        (deque(), "deque", "items maxlen"),
        (math.nan, "float", "value"),
        (1j, "complex", "value"),
        (b"", "bytes", "value"),
        (bytearray(), "bytearray", "value"),
        (range(1), "range", "value"),
        (Path("a"), "path", "value"),
        (torch.int8, "dtype", "value"),
        (torch.device("cpu"), "device", "value"),
        (torch.__version__, "version", "value"),
        (np.int8(1), "numpy", "dtype value"),
        (np.ones(1), "ndarray", "dtype shape data"),
        (torch.ones(2, 2).T, "tensor", "key dtype shape order"),
        (torch.ones(1, dtype=torch.complex128), "complex128", "data"),
        (torch.eye(2).to_sparse(), "sparse", "shape coalesced indices values"),
    ]
    folder = saved(tmp_path, {"values": [value for value, _, _ in expected]})
    tree = json.loads((folder / "values.json").read_text())["tree"]
    assert [(node.pop("$"), " ".join(node)) for node in tree] == [(tag, keys) for _, tag, keys in expected]


def test_the_names_of_an_entrys_files(tmp_path):
    state = {"model": torch.ones(1), "My EMA": 1}
    assert names(saved(tmp_path, state)) == [
        "My_EMA.X4f5d7e3b8fd11ed8.json",
        "manifest.json",
        "model.json",
        "model.safetensors",
    ]
    again = ["My_EMA.X4f5d7e3b8fd11ed8.v2.json", "manifest.json", "model.v2.json", "model.v2.safetensors"]
    assert names(saved(tmp_path, state)) == again


def test_the_names_in_a_folder_of_checkpoints(tmp_path):
    save_steps(tmp_path, [1, 2])
    (tmp_path / "step_000000001/notes.txt").touch()
    flip(tmp_path / "step_000000002/model.safetensors")
    with Checkpointer(tmp_path, keep_last=1, snapshot_every=2) as checkpoints:
        checkpoints.save(2, stamped(2))
        checkpoints.snapshot(2, stamped(2))
        checkpoints.rewind(1)
        assert list(json.loads((tmp_path / ".lock").read_text())) == ["host", "machine", "pids", "pid", "token", "time"]
    assert names(tmp_path) == [
        "snapshot_000000002.rewound",
        "step_000000001",
        "step_000000002.damaged",
        "step_000000002.rewound",
    ]
    assert (tmp_path / "step_000000001/.unpublished").read_text() == "[]"


def test_the_names_during_a_write(tmp_path):
    journal = tmp_path / "step_000000001/.unpublished"
    with Checkpointer(tmp_path) as checkpoints:
        with slow_disk():
            checkpoints.save(1, {"a": 1})
            while len(names(tmp_path)) < 2:
                time.sleep(0.005)
            assert names(tmp_path) == [".lock", ".step_000000001.partial"]
        checkpoints.wait()
        with slow_disk():
            checkpoints.save(1, {"a": 2})
            while not (journal.exists() and journal.read_text()):
                time.sleep(0.005)
            listed = ["a.json", "manifest.json.partial", "a.v2.json", "a.v2.safetensors"]
            assert json.loads(journal.read_text()) == listed


def test_a_model_folder(tmp_path):
    save_model_folder(tmp_path, kind="toy", config={"width": 2}, weights={"w": torch.ones(1)})
    record = {"format": "treadle-model", "version": 1, "kind": "toy", "id": "091e1041a930cdca", "config": {"width": 2}}
    assert json.loads((tmp_path / "config.json").read_text()) == record
    with safe_open(tmp_path / "model.safetensors", "pt") as file:
        assert file.metadata() == {"format": "pt", "id": record["id"]}
