"""Real processes, killed and signalled. TREADLE_KILLS sets how often each run is killed."""

import itertools
import multiprocessing
import os
import random
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
from resumable import Noisy, assert_same_bits, build, fit, hooks
from torch import nn

from treadle.checkpointing import list_steps
from treadle.trainloop import Loader

KILLS = int(os.environ.get("TREADLE_KILLS", "4"))
STRATEGIES = {"alone": (1, {}), "ddp": (3, {}), "fsdp": (2, {"strategy": "fsdp", "shard": nn.Linear})}


def ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] in "ZX"
    except (FileNotFoundError, ProcessLookupError):
        return True


def live(folder, steps, options, doom=None):
    """One life of a run. `doom` is a rank, a step, and how many steps' time after its start the rank is killed."""
    starts = [time.monotonic()]

    def maybe_arm(run):
        starts.append(time.monotonic())
        if doom and run.rank == doom[0] and run.step >= doom[1] and not (folder / "workers").exists():
            (folder / "workers").write_text(" ".join(str(child.pid) for child in multiprocessing.active_children()))
            delay = doom[2] * min(starts[-1] - starts[-2], 0.2)
            threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
        if doom and run.rank == doom[0] and run.step >= doom[1] + 3:  # However late the timer is.
            signal.pause()

    def wait_for_the_end(run):
        if doom:
            signal.pause()

    callback = hooks(on_step_start=maybe_arm, on_fit_end=wait_for_the_end)
    return fit(build(folder / "checkpoints", callbacks=[callback], **options), steps, workers=2)


@pytest.mark.timeout(120 + 60 * KILLS)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_run_killed_at_random_moments_ends_on_the_same_bits(strategy, launch, tmp_path):
    (ranks, options), steps, chance = STRATEGIES[strategy], 8 * KILLS + 4, random.Random(strategy)
    unbroken = launch(live, tmp_path / "unbroken", steps, options, ranks=ranks).results()
    resumed_from, step = set(), 0
    for kill in range(KILLS):
        # Every other life is long enough to start two saves, so one is durable on the slowest disk. The rest are brief.
        step += chance.randint(0, 3) if kill % 2 else chance.randint(9, 11)
        doom = chance.randrange(ranks), step, chance.uniform(0, 2)
        saved = list_steps(tmp_path / "checkpoints")
        job = launch(live, tmp_path, steps, options, doom, ranks=ranks)
        job.wait_for_first()
        job.kill()
        assert job.wait()[doom[0]] == -signal.SIGKILL, job.stderr()
        resumed_from.add(max(saved, default=0))

        workers = (tmp_path / "workers").read_text().split()
        (tmp_path / "workers").unlink()
        assert len(workers) == 2
        while not all(map(ended, workers)):  # If one outlives the run, the test times out.
            time.sleep(0.02)
    assert len(resumed_from) > KILLS // 2
    assert_same_bits(launch(live, tmp_path, steps, options, ranks=ranks).results(), unbroken)


def signalled(folder, plan):
    """`plan` maps a rank to the hook and step at which it is signalled, and to how."""

    def at(hook):
        def send(run, *unused):
            when, number, whole_group = plan.get(run.rank, (None, None, None))
            if when == (hook, run.step):
                # The signal comes from another process, as a scheduler's does.
                if (child := os.fork()) == 0:
                    os.kill(-os.getpgid(0) if whole_group else os.getppid(), number)
                    os._exit(0)
                os.waitpid(child, 0)

        return send

    callback = hooks(on_step_start=at("step"), on_validation_step_end=at("validation"))
    return fit(build(folder, callbacks=[callback], checkpoint_every=None), 10, workers=1)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_signal_finishes_the_step_saves_and_exits_unfinished(ranks, launch, tmp_path):
    unbroken = launch(signalled, tmp_path / "unbroken", {}, ranks=ranks).results()
    last = ranks - 1
    for plan, saved in [
        ({last: (("step", 0), signal.SIGTERM, True)}, 1),
        ({0: (("step", 2), signal.SIGUSR1, False), last: (("step", 1), signal.SIGUSR1, True)}, 2),
        ({0: (("validation", 4), signal.SIGINT, True)}, 4),  # The validation is made again after the resume.
        ({last: (("step", 7), signal.SIGTERM, False)}, 8),  # Here it has not begun.
    ]:
        job = launch(signalled, tmp_path / "run", plan, ranks=ranks)
        assert job.wait() == [75] * ranks, job.stderr()
        assert list_steps(tmp_path / "run")[-1] == saved
        assert "Traceback" not in job.stderr()
    assert_same_bits(launch(signalled, tmp_path / "run", {}, ranks=ranks).results(), unbroken)


def interrupted_twice(folder):
    def interrupt(run):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)

    fit(build(folder, callbacks=[hooks(on_step_start=interrupt)]), 10)


def test_a_second_ctrl_c_leaves_at_once(launch, tmp_path):
    assert launch(interrupted_twice, tmp_path / "run").wait() == [-signal.SIGINT]
    assert list_steps(tmp_path / "run") == []


def without_chance(folder, steps, size, options):
    trainer = build(folder, chancy=False, accumulate=1, **options)
    return fit(trainer, steps, data=Loader(Noisy(), size, shuffle=True))


@pytest.mark.parametrize("options", [{}, {"strategy": "fsdp", "shard": nn.Linear}], ids=["ddp", "fsdp"])
def test_a_run_moves_from_two_ranks_to_four_and_to_one(options, launch, tmp_path):
    unbroken = without_chance(tmp_path / "unbroken", 30, 4, {})
    launch(without_chance, tmp_path / "run", 22, 2, options, ranks=2).results()  # Inside the third epoch.
    job = launch(without_chance, tmp_path / "run", 27, 1, options, ranks=4)
    job.results()
    assert "number of ranks was 2 and is now 4" in job.stderr(0)
    (moved,) = launch(without_chance, tmp_path / "run", 30, 4, {}).results()

    assert moved["seen"] == unbroken["seen"]
    assert sorted(itertools.chain(*moved["seen"][20:])) == list(range(37))
    torch.testing.assert_close([moved["weights"], moved["ema"]], [unbroken["weights"], unbroken["ema"]])
    assert moved["logs"][25, "train/loss"] == pytest.approx(unbroken["logs"][25, "train/loss"], rel=1e-5)
