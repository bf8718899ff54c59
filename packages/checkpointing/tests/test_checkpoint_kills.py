"""Real processes killed while they save, and the lock between jobs."""

import itertools
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import pytest
from checkpoint_support import TRIALS, load_stamp, names, processes, save_steps, slow_disk, stamped

from treadle.checkpointing import Checkpointer, CheckpointError, FolderInUseError, list_steps, read_checkpoint
from treadle.checkpointing.cli import main
from treadle.checkpointing.save import lock

pytestmark = pytest.mark.filterwarnings("error::treadle.checkpointing.CheckpointWarning")
SIZE = 50_000


def save_for_ever(folder, pipe):
    """Saves each step twice, so that kills also land in replacements. Reports each stamp once it is durable."""
    checkpoints, state = Checkpointer(folder, keep_last=1, snapshot_every=2, keep_snapshots=1), stamped(0, SIZE)
    checkpoints.load(state)
    for stamp in itertools.count(state["stamp"] + 1):
        start = time.monotonic()
        checkpoints.save(stamp // 2, stamped(stamp, SIZE))
        checkpoints.snapshot(stamp // 2, stamped(stamp, SIZE))
        checkpoints.wait()
        pipe.send((stamp, time.monotonic() - start))


def test_kills_at_random_moments_lose_nothing_durable(tmp_path):
    rng, interrupted = random.Random(0), 0
    for _ in range(TRIALS):
        ours, theirs = processes.Pipe(duplex=False)
        child = processes.Process(target=save_for_ever, args=(tmp_path, theirs))
        child.start()
        theirs.close()
        durable, took_s = ours.recv()
        time.sleep(rng.uniform(0, 3 * took_s))
        child.kill()
        child.join()
        assert child.exitcode == -signal.SIGKILL
        with pytest.raises(EOFError):
            while True:
                durable, _ = ours.recv()
        interrupted += any(path.name.endswith((".partial", ".unpublished")) for path in tmp_path.rglob(".*"))
        step, stamp = load_stamp(tmp_path, SIZE)
        assert stamp in (durable, durable + 1)
        assert step == stamp // 2
        assert main(["verify", str(tmp_path)]) == 0
    print(f"{interrupted} of {TRIALS} kills left a write or a removal unfinished")
    assert interrupted
    with Checkpointer(tmp_path) as checkpoints:
        checkpoints.claim()
    assert list(tmp_path.rglob(".*")) == []


def die_at_operation(folder, step, count):
    left = itertools.count(count, -1)

    def audit(event, arguments):
        changes = event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir") or (
            event == "open" and arguments[1] == "w"
        )
        if changes and next(left) == 0:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(audit)
    with Checkpointer(folder, keep_last=1) as checkpoints:
        checkpoints.save(step, stamped(2))


@pytest.mark.parametrize("case", ["new step", "same step", "user's file"])
def test_a_kill_before_each_file_operation_leaves_a_whole_checkpoint(tmp_path, case):
    save_steps(tmp_path / "start", [1])
    if case == "user's file":
        (tmp_path / "start/step_000000001/notes.txt").write_text("mine")
    stamps = []
    for count in itertools.count():
        folder = shutil.copytree(tmp_path / "start", tmp_path / str(count))
        child = processes.Process(target=die_at_operation, args=(folder, 1 if case == "same step" else 2, count))
        child.start()
        child.join()
        stamps.append(load_stamp(folder)[1])
        assert main(["verify", str(folder)]) == 0
        save_steps(folder, [3], keep_last=1)
        left = {path.name for path in folder.rglob("*") if "step_000000003" not in path.parts}
        assert left == ({"step_000000001", ".unpublished", "notes.txt"} if case == "user's file" else set())
        if child.exitcode != -signal.SIGKILL:
            break
    assert child.exitcode == 0
    assert stamps == sorted(stamps)
    assert min(stamps.count(1), stamps.count(2)) > 4


def lose_permission():
    if os.geteuid() == 0:  # Permissions do not bind root.
        os.setuid(65534)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        checkpoints = save_steps(folder, [1], keep_last=1)
        checkpoints.claim()
        folder.chmod(0o500)
        checkpoints.save(2, stamped(2))
        with pytest.raises(CheckpointError, match="Permission denied"):
            checkpoints.close()
        assert load_stamp(folder) == (1, 1)
        folder.chmod(0o700)


def test_a_write_without_permission_raises_and_a_read_only_folder_loads():
    child = processes.Process(target=lose_permission)
    child.start()
    child.join()
    assert child.exitcode == 0


def hold_with_a_worker(folder, pipe):
    checkpoints = Checkpointer(folder)
    checkpoints.claim()
    if os.fork() == 0:  # Like a loader's worker, it outlives the kill.
        pipe.send("ready")
    pipe.poll(120)
    os._exit(0)


def test_a_second_job_is_refused_until_the_first_is_killed(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "LEASE_S", 10_000)  # On one machine nothing may wait for the lease.
    save_steps(tmp_path, [1])
    ours, theirs = processes.Pipe()
    child = processes.Process(target=hold_with_a_worker, args=(tmp_path, theirs))
    child.start()
    with ours:
        ours.recv()
        with pytest.raises(FolderInUseError, match=f"process {child.pid}"):
            save_steps(tmp_path, [2])
        assert load_stamp(tmp_path) == (1, 1)
        child.kill()
        child.join()
        save_steps(tmp_path, [2])
    assert names(tmp_path) == ["step_000000001", "step_000000002"]


def test_a_dropped_checkpointer_lets_go(tmp_path):
    first = Checkpointer(tmp_path)
    first.save(1, stamped(1))
    first.wait()
    with pytest.raises(FolderInUseError):
        Checkpointer(tmp_path).claim()
    del first
    assert save_steps(tmp_path, [2]).steps() == [1, 2]


def heartbeat_from_another_host(folder):
    record = {"host": "other", "machine": "other", "pids": "", "pid": 1, "token": "theirs", "time": time.time()}
    with (folder / ".lock").open("r+" if (folder / ".lock").exists() else "w") as file:
        file.write(json.dumps(record).ljust(1024))


def test_a_lock_from_another_host_holds_only_while_it_has_a_heartbeat(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "HEARTBEAT_S", 0.05)
    stop = threading.Event()

    def heartbeat():
        while not stop.wait(0.02):
            heartbeat_from_another_host(tmp_path)

    heartbeat_from_another_host(tmp_path)
    (tmp_path / ".step_000000009.partial").mkdir()
    thread = threading.Thread(target=heartbeat, daemon=True)
    thread.start()
    with pytest.raises(FolderInUseError, match="on other"):
        save_steps(tmp_path, [1])
    stop.set()
    thread.join()
    assert names(tmp_path) == [".lock", ".step_000000009.partial"]
    monkeypatch.setattr(lock, "LEASE_S", 0.2)
    with Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(1, stamped(1))
        first = (tmp_path / ".lock").read_bytes()
        while (tmp_path / ".lock").read_bytes() == first:  # The new holder has a heartbeat too.
            time.sleep(0.02)
    assert names(tmp_path) == ["step_000000001"]


def test_a_job_on_another_host_may_finish_while_this_one_waits(tmp_path, monkeypatch):
    heartbeat_from_another_host(tmp_path)
    monkeypatch.setattr(lock.time, "sleep", lambda _: (tmp_path / ".lock").unlink())
    with Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(1, stamped(1))
        with pytest.raises(FolderInUseError):
            Checkpointer(tmp_path).claim()
    assert names(tmp_path) == ["step_000000001"]


def test_a_paused_job_that_lost_its_lock_publishes_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "HEARTBEAT_S", 10_000)
    checkpoints = save_steps(tmp_path, [1], keep_last=1)
    with slow_disk():
        checkpoints.save(2, stamped(2))
        heartbeat_from_another_host(tmp_path)
    with pytest.raises(FolderInUseError, match="on other"):
        checkpoints.close()
    assert list_steps(tmp_path) == [1]
    assert "theirs" in (tmp_path / ".lock").read_text()


def test_a_script_that_never_waits_still_finishes_or_fails(tmp_path):
    script = """
import atexit, concurrent.futures, resource, time, torch
atexit.register(lambda: late.save(1, {"a": 3}))
from treadle.checkpointing import Checkpointer
from treadle.checkpointing.save import ending, writer
with Checkpointer("late") as late:
    late.save(1, {"a": torch.ones(9_000_000)})  # Large enough to be verified on several threads.
def begin_on_a_pool(*arguments, begin=writer.CheckpointWriter._begin):  # As a bucket's host is looked up on one.
    while not ending.has_begun:
        time.sleep(0.01)
    return concurrent.futures.ThreadPoolExecutor().submit(begin, *arguments).result()
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
good, bad = Checkpointer("good"), Checkpointer("bad")
good._writer._begin = begin_on_a_pool.__get__(good._writer)
good.save(1, {"a": 2})
del good
bad.save(1, {"a": torch.ones(10_000)})
log = open("log", "w")
log.write("buffered")
"""
    done = subprocess.run([sys.executable, "-B", "-c", script], cwd=tmp_path, capture_output=True, text=True)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, "bad/step_000000001" in line, "File too large" in line) == (120, True, True)
    assert (names(tmp_path / "good"), names(tmp_path / "bad")) == (["step_000000001"], [])
    assert [read_checkpoint(tmp_path / name).state["a"] for name in ("good", "late")] == [2, 3]
    assert (tmp_path / "log").read_text() == "buffered"
