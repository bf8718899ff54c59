"""Atomic outputs, model folders, other tools' weight files and the command."""

import argparse
import json
import os
import pickle
import random
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from checkpoint_support import assert_same, flip, full_disk, load_stamp, names, network, save_steps, stamped, train
from safetensors.torch import load_file, save_file

from treadle import checkpointing
from treadle.checkpointing import (
    Checkpointer,
    NewerFormatError,
    PerRank,
    atomic_output,
    is_model_folder,
    read_checkpoint,
    read_model_config,
    read_model_weights,
    read_weights,
    save_model_folder,
)
from treadle.checkpointing.cli import main


def test_an_output_file_appears_whole_or_not_at_all(tmp_path):
    path = tmp_path / "new/clip.mp4"
    with atomic_output(path) as temporary:
        temporary.write_text("first")
        assert (temporary.suffix, path.exists()) == (".mp4", False)
    with pytest.raises(KeyboardInterrupt), atomic_output(path) as temporary:
        temporary.write_text("second")
        raise KeyboardInterrupt
    assert (path.read_text(), names(path.parent)) == ("first", ["clip.mp4"])


def test_an_output_folder_replaces_another_only_on_request(tmp_path):
    def write(name, **options):
        with atomic_output(tmp_path / "frames", **options) as temporary:
            temporary.mkdir()
            (temporary / name).touch()

    write("a")
    with pytest.raises(FileExistsError, match="already holds files"):
        write("b")
    write("c", replace_folder=True)
    assert (names(tmp_path), names(tmp_path / "frames")) == (["frames"], ["c"])


def test_model_folder_round_trip(tmp_path, device):
    base = torch.randn(3, 2, device=device)
    weights = {"encoder.a": base, "decoder.tied": base, "decoder.view": base.T, "count": torch.tensor(3)}
    folder = tmp_path / "model"
    save_model_folder(folder, kind="toy", config={"width": 1}, weights=weights)
    (folder / "README.md").write_text("mine")
    older = (folder / "model.safetensors").read_bytes()
    save_model_folder(folder, kind="toy", config={"width": 2}, weights=weights)
    assert names(folder) == ["README.md", "config.json", "model.safetensors"]
    decoder = read_model_weights(folder, kind="toy", prefix="decoder.")
    with pytest.raises(ValueError, match="'toy' model, not a 'other'"):
        read_model_config(folder, kind="other")
    (folder / "model.safetensors").write_bytes(older)
    with pytest.raises(ValueError, match="different models"):
        read_model_weights(folder, kind="toy")
    (folder / "model.safetensors").write_bytes(b"")
    assert_same(decoder, {"decoder.tied": base, "decoder.view": base.T})
    assert read_model_config(folder, kind="toy") == {"width": 2}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_stored_model_folder_opens_as_editors_save_it(tmp_path, encoding):
    folder = shutil.copytree(Path(__file__).parent / "stored/model-v1", tmp_path / "model")
    config = folder / "config.json"
    text = config.read_text()
    config.write_text(text, encoding=encoding, newline="\r\n")
    assert is_model_folder(folder)
    assert read_model_config(folder, kind="sample") == {"width": 2}
    assert_same(read_model_weights(folder, kind="sample"), {"weight": torch.arange(6.0).reshape(3, 2)})
    config.write_text(text.replace('"version": 1', '"version": 2'))
    with pytest.raises(NewerFormatError, match="version 2"):
        read_model_config(folder, kind="sample")


def test_another_tools_folder_is_not_taken_for_ours(tmp_path):
    (tmp_path / "config.json").write_text('{"_name_or_path": "treadle-model"}')
    assert not is_model_folder(tmp_path)
    with pytest.raises(FileExistsError, match="another program"):
        save_model_folder(tmp_path, kind="toy", config={}, weights={})


def test_a_model_folder_replaces_no_other_programs_weights(tmp_path):
    save_steps(tmp_path, [1])
    with pytest.raises(FileExistsError, match=r"model\.safetensors"):
        save_model_folder(tmp_path / "step_000000001", kind="toy", config={}, weights={})
    assert load_stamp(tmp_path) == (1, 1)
    folder = tmp_path / "killed"
    save_model_folder(folder, kind="toy", config={"width": 1}, weights={})
    (folder / "config.json").unlink()
    save_model_folder(folder, kind="toy", config={"width": 2}, weights={})
    assert read_model_config(folder, kind="toy") == {"width": 2}


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("options", [{}, {"_use_new_zipfile_serialization": False}, {"pickle_protocol": 4}])
def test_torch_files_are_read_without_running_their_code(tmp_path, options):
    base = torch.randn(4, 3)
    plain = {
        "model": dict(network().bfloat16().state_dict()),
        "views": [base.T, base[1:, 1], torch.empty(0), torch.tensor([1j]).conj()],
        "values": {1: (None, b"\xff", {2}), "seen": Counter([3]), "size": base.shape, "dtype": torch.int8},
        "numpy": [np.float32(2), np.arange(6).reshape(2, 3).T],
    }
    risky = {"trap": Trap(tmp_path / "ran"), "args": argparse.Namespace(a=1), "module": network()}
    torch.save(plain | risky, tmp_path / "a.pt", **options)
    found = read_weights(tmp_path / "a.pt")
    assert_same(found.content, plain)
    assert [item.split()[0] for item in found.left_out] == list(risky)
    assert names(tmp_path) == ["a.pt"]
    part = read_weights(tmp_path / "a.pt", prefix="model.0.", meta=True)
    assert {key: (t.shape, t.is_meta) for key, t in part.tensors.items()} == {
        "model.0.weight": ((7, 4), True),
        "model.0.bias": ((7,), True),
    }


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_archives_are_read(tmp_path):
    model = network().bfloat16().eval()
    torch.jit.trace(model, torch.ones(2, 4, dtype=torch.bfloat16)).save(tmp_path / "encoder.jit")
    assert_same(read_weights(tmp_path / "encoder.jit").tensors, dict(model.state_dict()))


def test_bad_weight_files_get_one_clear_error(tmp_path):
    weights, path = {"a": torch.randn(300)}, tmp_path / "weights"
    endless = [0]
    for _ in range(60):
        endless = [endless, endless]
    torch.save(endless, path)
    cases = [b"", b"<html>", b"version https://git-lfs.github.com/spec/v1", pickle.dumps(1), path.read_bytes()]
    for save in (save_file, torch.save, lambda *a: torch.save(*a, _use_new_zipfile_serialization=False)):
        save(weights, path)
        assert_same(read_weights(path).tensors, weights)
        data = path.read_bytes()
        cases += [data[:cut] for cut in random.Random(0).sample(range(len(data)), 10)]
    torch.save(weights, path)
    flip(path, path.read_bytes().index(weights["a"].numpy().tobytes()))
    for data in [path.read_bytes(), *cases]:
        path.write_bytes(data)
        with pytest.raises(ValueError, match=r"^[^\n]*weights[^\n]*$"):
            read_weights(path)


def run(capsys, *arguments, status=0):
    assert main([*map(str, arguments), "--json"]) == status
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("tool", ["bare", "plain", "lightning", "cosmos", "mmaudio"])
def test_convert_gives_a_checkpoint_that_loads(tmp_path, capsys, tool):
    model = network(0)
    optimizer = torch.optim.AdamW(model.parameters())
    train(model, optimizer)
    weights, moments = model.state_dict(), optimizer.state_dict()
    cosmos = {f"network._orig_mod.{key}": value for key, value in weights.items()}
    cosmos |= {"ema.network-_orig_mod-0-weight": torch.ones(7, 4), "loss.vgg": torch.ones(1)}
    content = {
        "bare": {f"module.{key}": value for key, value in weights.items()},
        "plain": {"model_state_dict": weights, "optimizer_state_dict": moments, "step": 9},
        "lightning": {"state_dict": weights, "optimizer_states": [moments], "lr_schedulers": [], "global_step": 9},
        "cosmos": {"model": cosmos, "optimizer": moments, "grad_scaler": {}, "iteration": 9},
        "mmaudio": {"weights": weights, "optimizer": moments, "ema": None, "it": 9},
    }[tool]
    torch.save(content | {"args": argparse.Namespace()}, tmp_path / "old.ckpt")
    report = run(capsys, "convert", tmp_path / "old.ckpt", "-o", tmp_path / "run")
    assert report["left_out"] == ["args (argparse.Namespace)"]
    state = {"model": network(1)}
    if tool != "bare":
        state["optimizer"] = torch.optim.AdamW(state["model"].parameters())
    assert Checkpointer(tmp_path / "run").load(state) == (0 if tool == "bare" else 9)
    assert_same(state["model"].state_dict(), weights)
    if tool != "bare":
        assert_same(state["optimizer"].state_dict(), moments)
    if tool == "cosmos":
        assert_same(read_checkpoint(tmp_path / "run").state["ema"], {"0.weight": torch.ones(7, 4)})
    assert main(["convert", str(tmp_path / "old.ckpt"), "-o", str(tmp_path / "run")]) == 1


def test_convert_to_one_file(tmp_path, capsys):
    save_steps(tmp_path / "run", [1, 2])
    run(capsys, "convert", tmp_path / "run", "-o", tmp_path / "a.safetensors")
    assert_same(dict(sorted(load_file(tmp_path / "a.safetensors").items())), stamped(2)["model"])
    run(capsys, "convert", tmp_path / "run", "--step", 1, "-o", tmp_path / "a.pt")
    assert_same(torch.load(tmp_path / "a.pt"), {"step": 1, **stamped(1)})
    report = run(capsys, "convert", tmp_path / "a.pt", "--entry", "optimizer", "-o", tmp_path / "b.safetensors")
    assert report["left_out"] == ["rate (not a tensor)"]


def test_convert_never_writes_over_a_checkpoints_own_file(tmp_path, capsys):
    save_steps(tmp_path, [1])
    folder = tmp_path / "step_000000001"
    assert main(["convert", str(folder), "-o", str(folder / "model.safetensors")]) == 1
    assert "Choose another name" in capsys.readouterr().err
    for _ in range(2):
        run(capsys, "convert", folder, "-o", folder / "export.safetensors")
    assert load_stamp(tmp_path) == (1, 1)


def test_convert_between_folders_keeps_metrics_and_per_rank_entries(tmp_path, capsys):
    with Checkpointer(tmp_path / "a") as checkpoints:
        checkpoints.save(1, {"position": PerRank(7)}, metrics={"loss": 0.5})
    run(capsys, "convert", tmp_path / "a", "-o", tmp_path / "b")
    position = PerRank(0)
    Checkpointer(tmp_path / "b").load({"position": position})
    assert (position.value, read_checkpoint(tmp_path / "b").metrics) == (7, {"loss": 0.5})
    report = run(capsys, "convert", Path(__file__).parent / "stored/checkpoint-v1", "-o", tmp_path / "c")
    assert report["left_out"] == ["position (it differs between 2 ranks)"]
    assert list(read_checkpoint(tmp_path / "c").state) == report["entries"] == ["model", "values"]


@pytest.mark.parametrize(("output", "cause"), [("a.pt", "File too large"), ("a.safetensors", "sparse")])
def test_convert_fails_in_one_line(tmp_path, capsys, output, cause):
    with Checkpointer(tmp_path / "run") as checkpoints:
        checkpoints.save(1, {"model": {"dense": torch.ones(50_000), "sparse": torch.eye(3).to_sparse()}})
    with full_disk():
        assert main(["convert", str(tmp_path / "run"), "-o", str(tmp_path / output)]) == 1
    error = capsys.readouterr().err
    assert (cause in error, error.count("\n"), names(tmp_path)) == (True, 1, ["run"])


@pytest.mark.parametrize("command", ["inspect", "verify"])
def test_one_checkpoint_must_be_published_and_of_the_step_asked_for(tmp_path, capsys, command):
    save_steps(tmp_path, [1])
    (tmp_path / "step_000000001/notes.txt").touch()
    save_steps(tmp_path, [2], keep_last=1)
    assert main([command, str(tmp_path / "step_000000002"), "--step", "1"]) == 1
    assert main([command, str(tmp_path / "step_000000001")]) == 1
    assert capsys.readouterr().err.count("There is no checkpoint") == 2


def test_list_verify_and_inspect(tmp_path, capsys):
    save_steps(tmp_path, [1, 2])
    flip(tmp_path / "step_000000001/model.safetensors")
    rows = run(capsys, "list", tmp_path)["checkpoints"]
    assert [(row["step"], row["status"]) for row in rows] == [(1, "unverified"), (2, "unverified")]
    assert [row["status"] for row in run(capsys, "verify", tmp_path, status=1)["checkpoints"]] == ["damaged", "ok"]
    assert run(capsys, "verify", tmp_path / "step_000000002")["ok"]
    assert run(capsys, "inspect", tmp_path)["entries"]["model"]["tensors"]["b"] == {"dtype": "I64", "shape": [64]}
    for command in (["list"], ["verify"], ["inspect"], ["convert", "-o", str(tmp_path / "a.pt")]):
        assert main([*command, str(tmp_path / "typo")]) == 1
        out, err = capsys.readouterr()
        assert (out, err.count("\n"), "typo" in err) == ("", 1, True)


def test_light_work_does_not_import_torch(tmp_path):
    save_steps(tmp_path, [1])
    script = """
import sys
from treadle.checkpointing import atomic_output, list_steps, read_model_config
from treadle.checkpointing.cli import main
assert [main([command, "."]) for command in ("list", "verify", "inspect")] == [0, 0, 0]
assert "torch" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "moment  F32 [64]" in done.stdout
    assert all(getattr(checkpointing, name).__name__ == name for name in checkpointing.__all__)
