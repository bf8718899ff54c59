"""Full disks, too little memory, signals, odd names and odd numbers, in the library and in the command."""

import contextlib
import os
import re
import resource
import signal
import stat
import sys
from pathlib import Path

import pytest
import torch
from checkpoint_support import full_disk, load_stamp, names, processes, save_steps, stamped, umask
from safetensors.torch import save_file

from treadle.checkpointing import (
    Checkpointer,
    CheckpointError,
    read_checkpoint,
    read_model_config,
    read_model_weights,
    read_weights,
    save_model_folder,
)
from treadle.checkpointing.cli import main


def exit_status(function, *arguments):
    child = processes.Process(target=function, args=arguments)
    child.start()
    child.join()
    return child.exitcode


@pytest.mark.parametrize("limit", [0, 20_000])
@pytest.mark.parametrize("output", ["out.pt", "out.safetensors", "out"])
def test_a_full_disk_names_the_output_and_leaves_nothing(tmp_path, capsys, output, limit):
    torch.save({"weight": torch.ones(50_000)}, tmp_path / "in.pt")
    with full_disk(limit):
        assert main(["convert", str(tmp_path / "in.pt"), "-o", str(tmp_path / output)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert (str(tmp_path / output) in line, "File too large" in line, names(tmp_path)) == (True, True, ["in.pt"])


def test_a_full_disk_leaves_a_model_folder_as_it_was(tmp_path):
    save_model_folder(tmp_path, kind="toy", config={}, weights={"a": torch.ones(1)})
    for file, config, size in [("config.json", {"a": "x" * 30_000}, 1), ("model.safetensors", {"a": 1}, 9000)]:
        with pytest.raises(OSError, match=f"Cannot write {tmp_path / file}"), full_disk():
            save_model_folder(tmp_path, kind="toy", config=config, weights={"a": torch.zeros(size)})
    assert (read_model_weights(tmp_path, kind="toy"), len(names(tmp_path))) == ({"a": 1}, 2)


def test_a_model_folder_that_is_cut_between_its_two_files_opens(tmp_path, monkeypatch):
    def save(width):
        save_model_folder(tmp_path, kind="toy", config={"width": width}, weights={"a": torch.ones(width)})

    save(1)
    replace = os.replace
    monkeypatch.setattr(os, "replace", lambda old, new: sys.exit() if new.name == "config.json" else replace(old, new))
    for width in (2, 3, 1):
        with pytest.raises(SystemExit):
            save(width)
        assert read_model_config(tmp_path, kind="toy") == {"width": width}
        assert len(read_model_weights(tmp_path, kind="toy")["a"]) == width


def run_out_of_memory(folder):
    import treadle.checkpointing.interop.convert  # noqa: F401

    os.chdir(folder)
    state = {"model": {"weight": torch.zeros(17_000_000)}}  # More than a thread's arena has in reserve.
    with Checkpointer("run") as checkpoints:
        checkpoints.save(1, state)
    torch.save(state, "in.pt")
    save_file(state["model"], "in.safetensors")
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + 20_000_000, resource.RLIM_INFINITY))
    with pytest.raises(CheckpointError, match=r"step_000000002: there is not enough memory"), checkpoints:
        checkpoints.save(2, state)
    with pytest.raises(MemoryError, match="step_000000001"):
        checkpoints.load(state)
    for source in ("in.pt", "in.safetensors"):
        with pytest.raises(MemoryError, match=source):
            read_weights(source)
    with Path("said").open("w") as said, contextlib.redirect_stderr(said):
        assert [main(["convert", source, "-o", "out.pt"]) for source in ("run", "in.pt")] == [1, 1]


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")
def test_too_little_memory_names_the_file(tmp_path):
    assert exit_status(run_out_of_memory, tmp_path) == 0
    said = [f"treadle-checkpoint: There is not enough memory for {source}." for source in ("run", "in.pt")]
    assert (tmp_path / "said").read_text().splitlines() == said
    assert (names(tmp_path), names(tmp_path / "run")) == (
        ["in.pt", "in.safetensors", "run", "said"],
        ["step_000000001"],
    )


def convert_until(number, source, output):
    original = os.fsync

    def fsync(descriptor):
        if stat.S_ISREG(os.fstat(descriptor).st_mode):
            os.fsync = original
            os.kill(os.getpid(), number)
        original(descriptor)

    os.fsync = fsync
    sys.exit(main(["convert", str(source), "-o", str(output)]))


@pytest.mark.parametrize("output", ["out.pt", "out"])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGKILL])
def test_a_signal_gives_status_75_and_a_rerun_clears_a_kill(tmp_path, number, output):
    save_steps(tmp_path / "run", [1])
    status = exit_status(convert_until, number, tmp_path / "run", tmp_path / output)
    assert status == (-number if number == signal.SIGKILL else 75)
    if number == signal.SIGKILL:
        assert list(tmp_path.rglob(".*"))
        assert main(["convert", str(tmp_path / "run"), "-o", str(tmp_path / output)]) == 0
    assert not list(tmp_path.rglob(".*"))


def test_names_that_are_not_utf_8(tmp_path, capsys):
    folder = tmp_path / os.fsdecode(b"caf\xe9")
    save_steps(folder / "run", [1])
    weights = str(folder / "a.safetensors")
    assert main(["convert", str(folder / "run"), "-o", weights]) == 0
    assert main(["convert", weights, "-o", str(folder / "again")]) == 0
    assert [main([command, str(folder / "again")]) for command in ("list", "verify", "inspect")] == [0, 0, 0]
    assert (capsys.readouterr().err, load_stamp(folder / "run")) == ("", (1, 1))
    save_model_folder(folder / "model", kind="toy", config={}, weights={"a": torch.ones(1)})
    assert read_model_weights(folder / "model", kind="toy") == {"a": 1}


def test_locks_journals_and_folders_follow_the_umask(tmp_path):
    with umask(0o002), Checkpointer(tmp_path / "new/run", keep_last=1) as checkpoints:
        checkpoints.save(1, stamped(1))
        checkpoints.wait()
        (tmp_path / "new/run/step_000000001/notes.txt").touch()
        checkpoints.save(2, stamped(2))
        checkpoints.wait()
        save_model_folder(tmp_path / "other/model", kind="toy", config={}, weights={})
        modes = {path.name: (path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in tmp_path.rglob("*")}
    assert {".lock", ".unpublished"} < modes.keys()
    assert set(modes.values()) == {(True, 0o775), (False, 0o664)}


def test_convert_uses_the_step_or_says_that_it_cannot(tmp_path, capsys):
    torch.save({"step": 1, "model": {"a": torch.ones(1)}}, tmp_path / "in.pt")
    command = ["convert", str(tmp_path / "in.pt"), "-o", str(tmp_path / "out.pt"), "--step", "5"]
    assert (main(command), torch.load(tmp_path / "out.pt")["step"], capsys.readouterr().err) == (0, 5, "")
    assert (main([*command, *["--entry", "model"] * 2]), torch.load(tmp_path / "out.pt")) == (0, {"a": 1})
    assert "--step does nothing" in capsys.readouterr().err


@pytest.mark.parametrize("step", [-1, 2**63, 1.5, True])
def test_a_step_has_a_range_everywhere(tmp_path, capsys, step):
    checkpoints = save_steps(tmp_path, [1], snapshot_every=1000)
    calls = [checkpoints.rewind, lambda step: read_checkpoint(tmp_path, step=step)]
    calls += [lambda step: checkpoints.snapshot(step, {}), lambda step: checkpoints.is_among_best(step, {})]
    for call in calls:
        with pytest.raises(ValueError, match="step must be a whole number"):
            call(step)
    with pytest.raises(SystemExit, match="2"):
        main(["list", str(tmp_path), f"--step={step}"])
    assert re.fullmatch(r".*--step: .* is not a whole number.*\n", capsys.readouterr().err)


@pytest.mark.parametrize("value", [None, "high", torch.ones(2)])
def test_a_metric_that_is_no_number_is_named(tmp_path, value):
    with pytest.raises(ValueError, match="'loss' must be one number"):
        Checkpointer(tmp_path).save(1, {}, metrics={"loss": value})


def fail_unheard(folder, how):
    with full_disk():
        checkpoints = Checkpointer(folder)
        checkpoints.save(1, stamped(1, 10_000))
        checkpoints._pending[0].done.wait()
        if how == "heard":
            with contextlib.suppress(CheckpointError):
                checkpoints.close()


@pytest.mark.parametrize("how", ["heard", "unheard"])
def test_a_rank_started_by_multiprocessing_fails_with_its_last_save(tmp_path, how):
    assert (exit_status(fail_unheard, tmp_path, how) == 0) == (how == "heard")
