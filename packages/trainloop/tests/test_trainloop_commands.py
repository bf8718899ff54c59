"""How a command ends: with one line and a status, whatever stops it."""

import io
import os
import signal
import subprocess
import sys
import textwrap
import time
import warnings
from pathlib import Path

import pytest
import torch

from treadle.trainloop import Callback, Loader, Preempted, Trainer
from treadle.trainloop.cli import CommandParser, run_command


def tool(handler):
    parser = CommandParser(prog="tool", distribution="pytest", example="tool read FILE")
    command = parser.add_commands().add_parser("read", example="tool read FILE")
    command.add_argument("words", nargs="+")
    command.set_defaults(handler=handler)
    return parser


def as_process(body, folder, stdout=subprocess.PIPE, **variables):
    """Run `body` as the handler of a command, in a process that has not imported torch."""
    script = f"""
import argparse, atexit, os, signal, sys, time
from treadle.trainloop.cli import run_command
from treadle.trainloop.commands import signals
def handler(arguments):
{textwrap.indent(textwrap.dedent(body), "    ")}
parser = argparse.ArgumentParser("tool")
parser.set_defaults(handler=handler)
sys.exit(run_command(parser))
"""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name not in ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT", "PYTHONUNBUFFERED")
    }
    options = {"cwd": folder, "env": inherited | variables, "stdout": stdout, "stderr": subprocess.PIPE, "text": True}
    return subprocess.run([sys.executable, "-c", script], check=False, **options)


def test_a_command_gives_one_line_and_a_status(capsys, tmp_path):
    def handler(arguments):
        warnings.warn("mind\nthis", stacklevel=1)
        Path(arguments.words[0]).read_text()

    parser = tool(handler)
    assert run_command(parser, ["read", str(tmp_path / "x")]) == 1
    assert capsys.readouterr().err == f"warning: mind this\ntool: error: {tmp_path / 'x'}: No such file or directory\n"
    with pytest.raises(FileNotFoundError), pytest.warns(UserWarning, match="mind"):
        run_command(parser, ["read", str(tmp_path / "x"), "debug=true"])
    with pytest.raises(SystemExit, match="2"):
        run_command(parser, ["read"])
    assert capsys.readouterr().err.count("\n") == 1
    with pytest.raises(SystemExit, match="0"):
        run_command(parser, ["read", "--version"])
    assert capsys.readouterr().out == f"pytest {pytest.__version__}\n"


def test_running_out_of_memory_is_one_line_and_a_bug_is_not(capsys):
    assert run_command(tool(lambda _: torch.empty(2**58)), ["read", "x"]) == 1
    assert capsys.readouterr().err == f"tool: error: Out of memory: cannot allocate {2**60} bytes.\n"
    assert run_command(tool(lambda _: bytearray(2**60)), ["read", "x"]) == 1
    assert capsys.readouterr().err == "tool: error: Out of memory.\n"
    with pytest.raises(RuntimeError, match="size"):
        run_command(tool(lambda _: torch.ones(2) @ torch.ones(3)), ["read", "x"])


class Unreadable:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        raise ValueError("a.png is damaged.")


def test_an_error_in_a_worker_is_one_line(capsys):
    assert run_command(tool(lambda _: list(Loader(Unreadable(), workers=1))), ["read", "x"]) == 1
    assert capsys.readouterr().err == "tool: error: a.png is damaged.\n"


def test_a_name_that_is_not_utf8_can_be_printed(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "utf-8"))
    assert run_command(tool(lambda _: print("caf\udce9.png")), ["read", "x"]) == 0
    assert sys.stdout.buffer.getvalue() == b"caf\\udce9.png\n"


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_result_that_cannot_be_written_is_one_line(tmp_path):
    with Path("/dev/full").open("w") as full:
        done = as_process("print('result')", tmp_path, stdout=full)
    assert (done.returncode, done.stderr) == (1, "tool: error: standard output: No space left on device\n")


def test_threads_spin_only_briefly_unless_the_user_has_chosen(tmp_path):
    body = "print(os.getenv('OMP_WAIT_POLICY'), os.getenv('GOMP_SPINCOUNT'))"
    assert as_process(body, tmp_path).stdout == "PASSIVE 1000\n"
    assert as_process(body, tmp_path, OMP_WAIT_POLICY="ACTIVE").stdout == "ACTIVE None\n"
    assert as_process(body, tmp_path, GOMP_SPINCOUNT="5").stdout == "None 5\n"


MOMENTS = {
    "at work": "signal.raise_signal(NUMBER); time.sleep(60)",
    "in an import": "import signalling; assert signalling.finished; time.sleep(60)",
    "where exceptions are dropped": """
        class Signalling:
            def __del__(self):
                signal.raise_signal(NUMBER)
        Signalling()
        time.sleep(60)""",
    "while the others leave": """
        try:
            raise RuntimeError("Connection closed by peer")
        finally:
            signal.raise_signal(NUMBER)""",
}


@pytest.mark.parametrize("number", ["signal.SIGTERM", "signal.SIGUSR1"])
@pytest.mark.parametrize("moment", MOMENTS)
def test_a_signal_at_any_moment_ends_with_75_after_a_whole_clean_up(moment, number, tmp_path):
    (tmp_path / "signalling.py").write_text(f"import signal\nsignal.raise_signal({number})\nfinished = True\nprint(1)")
    work = textwrap.indent(textwrap.dedent(MOMENTS[moment]), "    ")
    body = f"NUMBER = {number}\ntry:\n{work}\nfinally:\n    signal.raise_signal(NUMBER); print('cleaned up')"
    done = as_process(body, tmp_path)
    assert (done.returncode, done.stdout) == (75, "1\n" * (moment == "in an import") + "cleaned up\n")
    assert done.stderr.endswith("tool: stopped by a signal. Run it again to go on.\n")


def test_a_signal_ends_a_command_that_is_stuck_in_native_code(tmp_path):
    body = """
        import hashlib, threading
        signals._GRACE_S = 0.3
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGUSR1)).start()
        hashlib.pbkdf2_hmac("sha512", b"", b"", 2**31 - 1)  # Half an hour in which Python runs no handler.
    """
    assert as_process(body, tmp_path).returncode == 75


def test_a_signal_while_python_shuts_down_leaves_the_status(tmp_path):
    body = """
        class Late:
            def __del__(self, send=signal.raise_signal, number=signal.SIGTERM):
                send(number)
        sys.late = Late()
    """
    assert as_process(body, tmp_path).returncode == 0


def test_a_signal_to_a_worker_is_not_one_to_the_command(tmp_path):
    body = """
        if not os.fork():
            signal.raise_signal(signal.SIGTERM)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
        time.sleep(0.4)
    """
    done = as_process(body, tmp_path)
    assert (done.returncode, done.stdout) == (0, f"{-signal.SIGTERM}\n")


def test_in_training_a_signal_waits_for_the_step_and_the_handlers_are_put_back():
    class Signalling(Callback):
        def on_step_start(self, run):
            signal.raise_signal(signal.SIGUSR1)
            time.sleep(0.3)

    def train(arguments):
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters())
        trainer = Trainer(model, optimizer, lambda model, x: model(x).sum(), callbacks=[Signalling()])
        trainer.fit(Loader(torch.ones(4, 1)), steps=3)

    before = signal.getsignal(signal.SIGUSR1)
    with pytest.raises(Preempted) as caught:
        run_command(tool(train), ["read", "x"])
    assert (caught.value.step, signal.getsignal(signal.SIGUSR1), signal.set_wakeup_fd(-1)) == (1, before, -1)
