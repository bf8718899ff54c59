"""Progress, Throughput, Profiler and Watchdog."""

import ctypes
import io
import json
import re
import sys
import threading
import time

import pytest
import torch
from callbacks_parts import Clock, fit, follow, hooks, pairs, regress, trainer_for

from treadle.callbacks import EMA, Profiler, Progress, Throughput, Watchdog
from treadle.callbacks.guards import watchdog
from treadle.callbacks.logs import progress
from treadle.callbacks.speed import throughput
from treadle.trainloop import Loader, StepResult

ROWS = torch.zeros(12, 1)


def test_plain_lines_in_a_log(monkeypatch, capsys):
    clock = Clock()
    monkeypatch.setattr(progress, "time", clock)
    # The slow first step, and the steps before the resume, must not count in the rate.
    follow([clock.ticking(lambda step: 500 if step == 3 else 2), Progress(every_s=8)], ROWS, start=2, skip={5})
    assert capsys.readouterr() == (
        "",
        "Resumed from step 2/12.\n"
        "step 3/12  loss 1\n"
        "step 7/12  mean loss 1 since step 3  2.0 s/step  0:00:10 left\n"
        "step 11/12  mean loss 1 since step 7  2.0 s/step  0:00:02 left\n"
        "step 12/12  loss 1  2.0 s/step  0:00:00 left\n",
    )


@pytest.mark.parametrize("level", ["WARNING", "INFO"])
def test_a_resume_is_announced_unless_the_trainer_logs_it(level, capsys, caplog):
    caplog.set_level(level, "treadle.trainloop")
    trainer = trainer_for([Progress()])
    trainer.fit(Loader(pairs(), 4), steps=2)
    assert "Resumed" not in capsys.readouterr().err
    trainer.fit(Loader(pairs(), 4), steps=4)
    assert ("Resumed from step 2/4." in capsys.readouterr().err) != ("Going on from step 2" in caplog.text)


def test_a_bar_on_a_terminal_that_gives_the_cursor_back(monkeypatch, capsys):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    crash = hooks(on_step_end=lambda *_: print("result"), on_fit_end=lambda run: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fit([Progress(), crash], 4, validate_every=2)
    shown = terminal.getvalue()
    assert re.search(r"step 4/4 .*loss [\d.]+  [\d.]+ (steps/s|s/step)  0:00:00 left", shown)
    assert "step 2/4  val/loss" in shown
    assert shown.count("\x1b[?25l") == shown.count("\x1b[?25h") == 1
    assert capsys.readouterr().out == "result\n" * 4
    assert sys.stderr is terminal


def validation_line(sets, capsys, *callbacks):
    def score(model, batch):
        raw = regress(model, batch).loss.item()
        return StepResult(torch.tensor(0.5), metrics={"raw": raw, "loss/0-1": 1.0, "psnr": 25.125, "ssim": 0.75})

    seen = {}
    keep = hooks(on_validation_end=lambda run, metrics: seen.update(metrics))
    trainer_for([*callbacks, Progress(), keep], validation_step=score).fit(Loader(pairs(), 4), sets, steps=2)
    (line,) = [line for line in capsys.readouterr().err.splitlines() if "val/" in line]
    return line, seen


@pytest.mark.parametrize(("columns", "shown"), [(200, 4), (80, 2), (50, 1), (10, 1)])
def test_a_validation_shows_the_first_scores_that_fit(monkeypatch, capsys, columns, shown):
    monkeypatch.setenv("COLUMNS", str(columns))
    line, seen = validation_line(Loader(pairs(4), 4), capsys, EMA(0.9))
    names = ["loss", "raw", "psnr", "ssim"][:shown]
    scores = [f"val/{name} {seen[f'val/{name}']:.4g} (ema {seen[f'val_ema/{name}']:.4g})" for name in names]
    assert line == "  ".join(["step 2/2", *scores]) + " ..." * (shown < 4)
    assert len(line) <= max(columns, 50) and seen["val/raw"] != seen["val_ema/raw"]


def test_every_validation_set_is_shown_before_any_has_a_second_score(monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "60")
    line, _ = validation_line({name: Loader(pairs(4), 4) for name in ("near", "far")}, capsys)
    assert line == "step 2/2  val/near/loss 0.5  val/far/loss 0.5 ..."


def test_throughput_is_over_the_time_since_the_last_report(monkeypatch):
    clock, reports = Clock(), {}
    monkeypatch.setattr(throughput, "time", clock)

    def wait(run):
        run.data_wait_s += 0.125
        run.checkpoint_stall_s += 0.25 * (run.step == 7)

    watch = hooks(on_step_start=wait, on_log=lambda run, scalars: reports.setdefault(run.step, scalars))
    follow([clock.ticking(lambda step: 0.5 if step <= 5 else 0.25), watch, Throughput(5)], ROWS, start=2)
    names = ("steps_per_s", "samples_per_s", "data_wait_fraction", "checkpoint_stall_s")
    found = {step: [report[f"throughput/{name}"] for name in names] for step, report in reports.items()}
    assert found == {5: [2, 2, 0.25, 0], 10: [4, 4, 0.5, 0.25], 12: [4, 4, 0.5, 0]}


def peaks(device):
    before = fit([Throughput()], 1, device=device).logged
    torch.ones(2**27, dtype=torch.uint8, device=device)
    name = "throughput/peak_device_memory_bytes" if device.type == "cuda" else "throughput/peak_memory_bytes"
    return fit([Throughput()], 1, device=device).logged[name] - before[name]


def test_peak_memory_sees_a_passing_allocation(launch, device):
    assert 2**26 < launch(peaks, device).results()[0] < 2**28


def profile(folder, device):
    fit([Profiler(folder / "whole", start=2, steps=3, record_shapes=True)], 8, device=device)
    follow([Profiler(folder / "resumed", start=2, steps=3)], ROWS, start=3)
    follow([Profiler(folder / "stopped", start=10, steps=5)], ROWS)
    follow([Profiler(folder / "past", start=2, steps=3)], ROWS, start=5)


def test_the_profiler_records_just_its_steps(launch, tmp_path, device):
    launch(profile, tmp_path, device).results()
    assert sorted(str(path.relative_to(tmp_path)) for path in tmp_path.glob("*/*.json")) == [
        "resumed/steps_4-5_rank_0.json",
        "stopped/steps_11-12_rank_0.json",
        "whole/steps_3-5_rank_0.json",
    ]
    trace = json.loads((tmp_path / "whole/steps_3-5_rank_0.json").read_text())["traceEvents"]
    assert sum(event.get("name") == "aten::tanh" for event in trace) == 3
    assert "aten::addmm" in (tmp_path / "whole/steps_3-5_rank_0.txt").read_text()


def test_profiler_mistakes_show_before_the_first_step(tmp_path):
    with pytest.raises(TypeError, match="record_shape"):
        Profiler(tmp_path, record_shape=True)
    with pytest.raises(ValueError, match="only 3 steps"):
        fit([Profiler(tmp_path)], 3)


def hang_holding_the_lock():
    def bystander():
        threading.Event().wait()

    def stuck_in_native_code(run):
        ctypes.PyDLL(None).sleep(300)

    threading.Thread(target=bystander, daemon=True).start()
    fit([], 1)  # Whatever is imported on first use must not be the stall.
    fit([Watchdog(0.5, exit=True), hooks(on_fit_start=stuck_in_native_code)], 1)


def test_a_stall_dumps_every_threads_stack_even_in_native_code(launch):
    job = launch(hang_holding_the_lock)
    assert job.wait() == [1]
    assert "in stuck_in_native_code" in job.stderr()
    assert "in bystander" in job.stderr()


def stall_until_dumped(folder):
    def slow_step(run):
        while "in slow_step" not in (folder / "stall_rank_0.txt").read_text():
            time.sleep(0.01)

    return fit([Watchdog(0.05, folder=folder), hooks(on_step_start=slow_step)], 2).step


def test_a_run_goes_on_after_a_dump_to_a_file(launch, tmp_path):
    assert launch(stall_until_dumped, tmp_path / "stalls").results() == [2]


def test_progress_keeps_the_timer_ahead_and_leaving_cancels_it(monkeypatch):
    clock, deadlines, slack = Clock(), [], []
    monkeypatch.setattr(watchdog, "time", clock)
    monkeypatch.setattr("faulthandler.dump_traceback_later", lambda after, **_: deadlines.append(clock.now + after))
    monkeypatch.setattr("faulthandler.cancel_dump_traceback_later", lambda: deadlines.append(None))
    measure = hooks(on_step_end=lambda *_: slack.append(deadlines[-1] - clock.now))
    follow([clock.ticking(lambda step: 3), Watchdog(100), measure], ROWS)
    assert 100 <= min(slack) <= max(slack) <= 110
    assert (len(deadlines), deadlines[-1]) == (5, None)
