"""`atomic_output` under kills, beside other writers, on a full disk and under a umask."""

import contextlib
import errno
import fcntl
import os
import signal
import stat
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from checkpoint_support import full_disk, names, processes, umask
from safetensors.torch import save_file

from treadle.checkpointing import atomic_output
from treadle.checkpointing.storage import workspace


def no_flock(*_):
    raise OSError(errno.ENOLCK, "No locks available")


def write_folder(path, text):
    with atomic_output(path, replace_folder=True) as temporary:
        temporary.mkdir()
        for name in "ab":
            (temporary / name).write_text(text)


def write_until_killed(path, changes, flock=True, elsewhere=None):
    """Replace a folder, and die just before the file system changes for the time after `changes`."""
    events = iter(range(changes))

    def hook(event, _):
        if event in ("os.rename", "os.mkdir", "os.remove", "os.rmdir", "os.truncate") and next(events, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)

    if not flock:
        fcntl.flock = no_flock
    if elsewhere:
        me = workspace.identity()
        workspace.identity = lambda: me | {elsewhere: "another"}
    sys.addaudithook(hook)
    write_folder(path, "new")


def run(function, *arguments):
    child = processes.Process(target=function, args=arguments)
    child.start()
    child.join()
    return child.exitcode


@pytest.mark.parametrize("flock", [True, False])
def test_after_a_kill_at_any_point_the_next_writer_finds_a_whole_folder_and_no_litter(tmp_path, monkeypatch, flock):
    path, found = tmp_path / "model", set()
    if not flock:
        monkeypatch.setattr(fcntl, "flock", no_flock)
    for changes in range(100):
        write_folder(path, "old")
        if run(write_until_killed, path, changes, flock) == 0:
            break
        was_there = path.exists()
        with pytest.raises(KeyError), atomic_output(path, replace_folder=True):
            raise KeyError
        assert names(tmp_path) == ["model"]
        found.add((was_there, (path / "a").read_text(), (path / "b").read_text()))
    assert found == {(True, "old", "old"), (False, "old", "old"), (True, "new", "new")}


def die_inside_safetensors(path):
    with full_disk(), atomic_output(path) as temporary:
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        save_file({"x": torch.zeros(10_000)}, temporary)


def test_safetensors_own_temporary_file_is_cleared(tmp_path):
    assert run(die_inside_safetensors, tmp_path / "a.safetensors") == -signal.SIGXFSZ
    assert list(tmp_path.rglob(".tmp*"))
    with atomic_output(tmp_path / "a.safetensors") as temporary:
        temporary.touch()
    assert names(tmp_path) == ["a.safetensors"]


def test_a_writer_killed_in_another_container_is_cleared_at_once(tmp_path):
    assert run(write_until_killed, tmp_path / "model", 6, True, "pids") == -signal.SIGKILL
    write_folder(tmp_path / "model", "next")
    assert names(tmp_path) == ["model"]


def test_a_writer_on_another_machine_is_cleared_once_its_heartbeat_is_old(tmp_path):
    assert run(write_until_killed, tmp_path / "model", 6, True, "machine") == -signal.SIGKILL
    write_folder(tmp_path / "model", "next")
    (alive,) = tmp_path.rglob("alive")
    os.utime(alive, (0, time.time() - 2 * workspace.LEASE_S))
    write_folder(tmp_path / "model", "next")
    assert names(tmp_path) == ["model"]


def test_a_paused_writer_whose_files_were_cleared_publishes_nothing(tmp_path, monkeypatch):
    path, me = tmp_path / "model", workspace.identity()
    with pytest.raises(OSError, match="were removed"), atomic_output(path, replace_folder=True) as temporary:
        os.utime(next(tmp_path.rglob("alive")), (0, 0))
        monkeypatch.setattr(workspace, "identity", lambda: me | {"machine": "another"})
        write_folder(path, "other")
        temporary.mkdir(parents=True)
    assert (names(tmp_path), names(path)) == (["model"], ["a", "b"])


@pytest.mark.parametrize("flock", [True, False])
def test_live_writers_of_one_output_leave_each_other_alone(tmp_path, monkeypatch, flock):
    def write(number):
        with atomic_output(tmp_path / "index.json") as temporary:
            temporary.write_text(str(number))

    if not flock:
        monkeypatch.setattr(fcntl, "flock", no_flock)
    with atomic_output(tmp_path / "index.json") as temporary, ThreadPoolExecutor(4) as pool:
        temporary.write_text("slow")
        os.utime(next(tmp_path.rglob("alive")), (0, 0))
        list(pool.map(write, range(60)))
    assert (names(tmp_path), (tmp_path / "index.json").read_text()) == (["index.json"], "slow")


def test_the_other_outputs_in_a_folder_are_never_listed(tmp_path, monkeypatch):
    listed = []
    for name in ("listdir", "scandir"):
        real = getattr(os, name)
        monkeypatch.setattr(os, name, lambda path, real=real: (listed.append(str(path)), real(path))[1])
    write_folder(tmp_path / "model", "text")
    assert listed and str(tmp_path) not in listed


def save_to_open_file(tensor, path):
    with path.open("wb") as file:
        torch.save(tensor, file)


WRITERS = {
    "bytes": lambda tensor, path: path.write_bytes(tensor.numpy().tobytes()),
    "safetensors": lambda tensor, path: save_file({"x": tensor}, path),
    "torch": torch.save,
    "torch to a file": save_to_open_file,
    "numpy": lambda tensor, path: np.save(path, tensor.numpy()),
}


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("nested", [False, True])
def test_a_full_disk_is_one_line_that_names_the_output(tmp_path, writer, nested):
    outer = atomic_output(tmp_path / "model") if nested else contextlib.nullcontext(tmp_path)
    with pytest.raises(OSError) as caught, full_disk(), outer as folder, atomic_output(folder / "a.npy") as temporary:
        WRITERS[writer](torch.zeros(100_000), temporary)
    assert str(caught.value).startswith(f"Cannot write {tmp_path / ('model/a.npy' if nested else 'a.npy')}: ")
    assert "\n" not in str(caught.value) and names(tmp_path) == []


def test_a_failed_read_in_the_block_is_not_blamed_on_the_output(tmp_path):
    with pytest.raises(FileNotFoundError) as caught, atomic_output(tmp_path / "out") as temporary:
        temporary.write_bytes((tmp_path / "in").read_bytes())
    assert caught.value.filename == str(tmp_path / "in")


@pytest.mark.parametrize("mask", [0o002, 0o077])
def test_outputs_follow_the_umask_whatever_wrote_them(tmp_path, mask):
    with umask(mask), atomic_output(tmp_path / "model") as temporary:
        temporary.mkdir(mode=0o700)
        save_file({"x": torch.zeros(1)}, temporary / "weights")
    modes = [stat.S_IMODE((tmp_path / name).stat().st_mode) for name in ("model", "model/weights")]
    assert modes == [0o777 & ~mask, 0o666 & ~mask]


def test_a_file_made_beside_the_temporary_one_ends_beside_the_output(tmp_path):
    with atomic_output(tmp_path / os.fsdecode(b"caf\xe9.onnx")) as temporary:
        data = temporary.with_name(temporary.name + ".data")
        data.write_text("weights")
        temporary.touch()
    assert (tmp_path / data.name).read_text() == "weights"
