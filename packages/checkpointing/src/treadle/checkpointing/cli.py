"""The `treadle-checkpoint` command. Only `convert` and `diff` import torch."""

import argparse
import contextlib
import json
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

from treadle.checkpointing.arguments import check_integer
from treadle.checkpointing.commands.contents import Report, inspect, list_checkpoints, show_inspect, show_list, verify
from treadle.checkpointing.errors import is_out_of_memory

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
_EXAMPLES = {"convert": "runs/a/checkpoints -o model.safetensors", "diff": "runs/a runs/b"}
_PATH = "one checkpoint, a folder of checkpoints or a run folder, as a path or a URL"
_SOURCE = (
    f"{_PATH}; or a local torch.save, Lightning, TorchScript or safetensors file, "
    "Hugging Face checkpoint-N folder or torch.distributed.checkpoint folder"
)
_STEP = {
    "list": "list only this step",
    "verify": "check only this step",
    "inspect": "show this step instead of the newest",
    "diff": "compare only this step",
    "convert": "convert this step instead of the newest; for another tool's checkpoint, the step to record",
}
_DIFF = """Show which settings and tensors differ between two checkpoints.
For two runs, show the first step that both have saved and at which they differ.

Two checkpoints agree unless a tensor or the position in the data differs. The
exit status is 0 if they agree, 1 if not, and 2 if they cannot be compared."""


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. The exit status is 0, 1 for damage or an error, 2 for wrong usage, or 75 on a signal.

    For `diff`, 1 means that the two differ, so an error gives 2, as with the `diff` of Unix.
    """
    args = build_parser().parse_args(argv)
    try:
        with _stopping_on_signal(is_the_process=argv is None), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say("warning", message)
            report = args.run(args)
            _print_result(json.dumps(report, indent=2) if args.json else "\n".join(map(_printable, args.show(report))))
    except BrokenPipeError:  # As under `| head`.
        return 141
    except _Stopped:
        _say("treadle-checkpoint", "stopped by a signal. Run it again.")
        return 75
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if is_out_of_memory(error):
            _say("treadle-checkpoint", f"There is not enough memory for {args.path}.")
        elif isinstance(error, OSError | ValueError):
            _say("treadle-checkpoint", error)
        else:
            raise
        return 2 if args.run is _diff else 1
    return 0 if report.get("ok", True) else 1


class _Stopped(SystemExit):
    """A scheduler has asked the command to stop."""


@contextlib.contextmanager
def _stopping_on_signal(*, is_the_process: bool) -> Iterator[None]:
    """Raise `_Stopped` at the first signal, so that unfinished files are removed on the way out."""
    signals: list[int] = []

    def stop(number: int, _: object) -> None:
        signals.append(number)
        if len(signals) == 1:
            raise _Stopped

    is_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, stop) for number in _STOP_SIGNALS if is_main}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_IGN if is_the_process else handler)  # Python's exit takes a moment.
        if signals:  # A library may have swallowed the exception, or turned it into another.
            raise _Stopped


def _say(who: str, message: object) -> None:
    print(f"{who}: {_printable(str(message))}", file=sys.stderr)


def _print_result(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or Python's exit would try to write it again.
        raise OSError(error.errno, error.strerror, "standard output") from error


def _step_argument(text: str) -> int:
    try:
        return check_integer("It", int(text))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text[:40]!r} is not a whole number of at least 0 and below 2**63") from None


class _OneLineErrorParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see '{self.prog} --help')\n")


class _PrintVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *unused: Any, **also_unused: Any) -> None:
        from importlib.metadata import version

        print("treadle-checkpointing", version("treadle-checkpointing"))
        parser.exit()


def build_parser() -> argparse.ArgumentParser:
    def with_version(parser: argparse.ArgumentParser, example: str) -> argparse.ArgumentParser:
        parser.epilog = f"example:\n  treadle-checkpoint {example}"
        parser.formatter_class, parser.allow_abbrev = argparse.RawDescriptionHelpFormatter, False
        parser.add_argument("--version", action=_PrintVersion, nargs=0, help="show the version and exit")
        return parser

    parser = _OneLineErrorParser(prog="treadle-checkpoint", description="Look at, compare and convert checkpoints.")
    commands = with_version(parser, "verify runs/a/checkpoints").add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, run: Callable[..., Report], show: Callable[..., Any], summary: str) -> argparse.ArgumentParser:
        example = f"{name} {_EXAMPLES.get(name, 'runs/a/checkpoints')}"
        command = with_version(commands.add_parser(name, help=summary, description=summary), example)
        command.add_argument("path", help=_SOURCE if name == "convert" else _PATH)
        command.add_argument("--step", type=_step_argument, help=_STEP[name])
        command.add_argument("--json", action="store_true", help="print the whole result as JSON instead of text")
        command.set_defaults(run=run, show=show)
        return command

    add("list", list_checkpoints, show_list, "list the checkpoints and snapshots, with their sizes and metrics")
    add("verify", verify, show_list, "check every checksum; the exit status is 1 if anything is damaged")
    add("inspect", inspect, show_inspect, "show a checkpoint's entries, and each tensor's key, dtype and shape")
    diff = add("diff", _diff, _show_diff, "compare two checkpoints, or find the first step at which two runs differ")
    diff.add_argument("other", help="the checkpoint or folder to compare with")
    diff.description = _DIFF
    convert = add("convert", _convert, _show_convert, "export a checkpoint as one file, or import another tool's")
    convert.add_argument(
        "-o",
        "--output",
        required=True,
        help="a .safetensors file, a torch.save file (.pt, .pth, .ckpt or .bin), or else a folder of checkpoints; "
        "a file named adapter_model.safetensors gets only the model's peft adapter, under peft's keys",
    )
    convert.add_argument(
        "--entry",
        action="append",
        help="an entry to convert, such as model or optimizer; repeat the flag for several "
        "(default: model for a .safetensors file, and otherwise all entries)",
    )
    convert.add_argument("--ema", action="store_true", help="write the averaged (EMA) weights as the model's weights")
    return parser


@contextlib.contextmanager
def _importing_torch() -> Iterator[None]:
    """Hold back the signals that stop the command, since an exception can abort the import of torch."""
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


def _diff(args: argparse.Namespace) -> Report:
    with _importing_torch():
        from treadle.checkpointing.commands.diff import diff

    return diff(args.path, args.other, args.step)


def _show_diff(report: Report) -> Iterator[str]:
    from treadle.checkpointing.commands.diff import show_diff

    return show_diff(report)


def _convert(args: argparse.Namespace) -> Report:
    with _importing_torch():
        from treadle.checkpointing.interop.convert import convert

    return convert(args.path, args.output, entries=args.entry or (), step=args.step, ema=args.ema)


def _show_convert(report: Report) -> Iterator[str]:
    yield f"Wrote {report['output']}: step {report['step']}, with {', '.join(report['entries'])}"
    yield from (f"Left out: {item}" for item in report["left_out"])
    yield from report["notes"]


def _printable(text: str) -> str:
    """Escape control characters, since names come from files and must not steer the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
