"""What the commands share: the parser, the `train` subcommand, and how errors reach the user. It imports no torch."""

import argparse
import atexit
import io
import logging
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from treadle.trainloop.commands.signals import StoppedBySignal, ignore_signals, stopping_on_signal
from treadle.trainloop.distributed.launcher import place_in_job
from treadle.trainloop.resume.preemption import UNFINISHED_STATUS

__all__ = ["CommandParser", "add_train_command", "count_argument", "is_out_of_memory", "path_argument", "run_command"]

# What torch says in a RuntimeError: on a GPU, on the CPU under Linux and macOS, under Windows, and from C++.
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "std::bad_alloc")
# By default OpenMP's threads spin for milliseconds as they wait, on cores that other processes need. But waking
# one that sleeps is slow in a virtual machine, so with the OpenMP that torch uses on Linux they spin for a moment.
_BRIEF_SPINNING = {"OMP_WAIT_POLICY": "PASSIVE", "GOMP_SPINCOUNT": "1000"}


class CommandParser(argparse.ArgumentParser):
    """An argument parser that reports a mistake in one line, has `--version`, and ends its help with an example.

    Its subparsers behave in the same way. Give each subparser `example=`, and call its
    `set_defaults(handler=function)`. `run_command` calls that function with the parsed arguments.

    Args:
        distribution: The installed package whose version `--version` prints. Subparsers inherit it.
        example: Example commands for the end of the help, one on each line.
        **options: Further arguments of `argparse.ArgumentParser`.
    """

    def __init__(self, *, distribution: str, example: str, **options: Any) -> None:
        epilog = "example:\n" + "\n".join(f"  {line}" for line in example.splitlines())
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(epilog=epilog, formatter_class=formatter, allow_abbrev=False, **options)
        self._distribution = distribution
        self.add_argument("--version", action=_Version, const=distribution, nargs=0, help="show the version and exit")

    def add_commands(self) -> "argparse._SubParsersAction[Any]":
        """Make the parser require a subcommand, and return the object whose `add_parser` adds each subcommand."""
        subparser: Any = partial(CommandParser, distribution=self._distribution)
        return self.add_subparsers(required=True, metavar="COMMAND", parser_class=subparser, action=_Commands)

    def error(self, message: str) -> NoReturn:
        """Print `message` in one line on stderr, and exit with status 2."""
        self.exit(2, f"{self.prog}: error: {message} (see '{self.prog} --help')\n")


class _Commands(argparse._SubParsersAction):  # type: ignore[type-arg]
    def add_parser(self, name: str, **options: Any) -> Any:
        """Add a subcommand. Its `help` is also its description, unless it has a longer one."""
        if summary := options.get("help"):
            options.setdefault("description", f"{summary[0].upper()}{summary[1:]}.")
        return super().add_parser(name, **options)


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *unused: Any, **also_unused: Any) -> None:
        from importlib.metadata import version

        print(self.const, version(self.const))
        parser.exit()


def add_train_command(
    commands: "argparse._SubParsersAction[Any]",
    training: ModuleType,
    *,
    details: str,
    example: str,
    report: Callable[[Any, dict[str, Any]], None],
) -> None:
    """Add a `train` subcommand that takes YAML files and `key=value` arguments, and has `--show-config`.

    Args:
        commands: The object that `CommandParser.add_commands` returned.
        training: A module with a class `TrainConfig` and a function `train`. `TrainConfig.from_arguments(*settings)`
            returns a `RunConfig`, and `train(config)` returns a dict that summarises the run.
        details: Text for the subcommand's help, such as the names of the ready configs and the main keys.
        example: Example commands for the end of the help, one on each line.
        report: A function `report(config, summary)` that prints the result. It is called on rank 0 only.
    """

    def train(arguments: argparse.Namespace) -> None:
        from treadle.trainloop.config import to_yaml

        config = training.TrainConfig.from_arguments(*arguments.settings)
        if arguments.show_config:
            print(to_yaml(config), end="")
            return
        try:
            summary = training.train(config)
        except Exception as error:
            if is_out_of_memory(error):
                error.add_note("Lower global_batch, or raise accumulate to take it in smaller parts.")
            raise
        if place_in_job().rank == 0:
            report(config, summary)
            print(f"The run is in {Path(config.run_dir).expanduser()}")

    parser = commands.add_parser(
        "train",
        help="train or fine-tune a model; run it again to resume",
        description=f"Train or fine-tune a model. Running the same command again resumes it.\n\n{details}",
        example=example,
    )
    parser.add_argument(
        "settings", nargs="*", metavar="CONFIG.yaml | key=value", help="later files win, and keys over files"
    )
    parser.add_argument("--show-config", action="store_true", help="print every key with its value, and stop")
    parser.set_defaults(handler=train)


def count_argument(text: str) -> int:
    """Parse a whole number of 1 or more. Use it as the `type=` of an argument."""
    if not text.isdecimal() or not 0 < int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def path_argument(text: str) -> Path:
    """Parse a path and expand its `~`. Use it as the `type=` of an argument.

    A shell does not expand the `~` in `--output=~/a`.
    """
    return Path(text).expanduser()


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` means that the CPU or a GPU ran out of memory.

    On the CPU torch raises a plain `RuntimeError` for this, so the error's class alone does not tell.
    """
    said_by_torch = isinstance(error, RuntimeError) and any(words in str(error) for words in _OUT_OF_MEMORY)
    return said_by_torch or isinstance(error, MemoryError)


def run_command(parser: argparse.ArgumentParser, argv: Sequence[str] | None = None) -> int:
    """Parse the arguments, call the chosen subcommand's handler, and return the exit status.

    A `ValueError`, `OSError`, `ImportError` or `FloatingPointError`, or running out of memory, is printed as one line
    on stderr. With `debug=true` among the arguments, or `TREADLE_DEBUG=1` in the environment, it is raised instead.
    Warnings, and messages of the `treadle` loggers at level INFO and above, are printed as one line each.

    If you call it before torch is imported, it also stops torch's CPU threads from spinning while they wait. That keeps
    the command fast on a busy machine.

    Args:
        parser: A parser whose subcommands each set a `handler`, as `CommandParser` describes.
        argv: The arguments. The default is `sys.argv[1:]`.

    Returns:
        0 on success, 1 for one of the errors above, 75 after SIGTERM or SIGUSR1, and 130 after Ctrl-C. During training
        a signal raises `Preempted` instead, which is not caught and also exits with status 75.
    """
    if "torch" not in sys.modules and os.environ.keys().isdisjoint(_BRIEF_SPINNING):  # OpenMP reads them as it loads.
        os.environ.update(_BRIEF_SPINNING)
    if argv is None:  # The process is the command, and ends with it.
        argv = sys.argv[1:]
        atexit.register(ignore_signals)
    debug = os.environ.get("TREADLE_DEBUG") == "1" or "debug=true" in (text.lower() for text in argv)
    try:
        with stopping_on_signal(), _one_line_messages(debug):
            arguments = parser.parse_args(argv)
            arguments.handler(arguments)
            _flush_result()
    except StoppedBySignal:
        print(f"{parser.prog}: stopped by a signal. Run it again to go on.", file=sys.stderr)
        return UNFINISHED_STATUS
    except KeyboardInterrupt:
        print(f"{parser.prog}: interrupted", file=sys.stderr)
        return 130
    except Exception as error:
        is_users = isinstance(error, ValueError | OSError | ImportError | FloatingPointError) or is_out_of_memory(error)
        if debug or not is_users:
            raise
        print(f"{parser.prog}: error: {_one_line(error)}", file=sys.stderr)
        return 1
    return 0


def _flush_result() -> None:
    """Write out what was printed. If that were left to Python's exit, a full disk would give a traceback."""
    try:
        print(end="", flush=True)
    except OSError as error:
        with suppress(OSError):
            sys.stdout.close()
        raise OSError(error.errno, error.strerror, "standard output") from error


@contextmanager
def _one_line_messages(debug: bool) -> Iterator[None]:
    """Show warnings and log records as plain lines, and let any file's name be printed."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # As Python does for stderr.
    logger, handler = logging.getLogger("treadle"), _Stderr()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings():
            if not debug:
                warnings.showwarning = _show_warning
            yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


class _Stderr(logging.Handler):
    """Prints log records. It looks up sys.stderr each time, since a progress bar replaces that while it is shown."""

    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage(), file=sys.stderr)


def _show_warning(message: Warning | str, *unused: Any, **also_unused: Any) -> None:
    print(f"warning: {_one_line(message)}", file=sys.stderr)


def _one_line(problem: BaseException | str) -> str:
    if isinstance(problem, OSError) and problem.filename is not None and problem.strerror:
        return f"{problem.filename}: {problem.strerror}"
    lines = str(problem).splitlines()
    if isinstance(problem, BaseException) and is_out_of_memory(problem):
        asked = re.search(r"allocate [\d.]+ (bytes|[KMGTPE]iB)", str(problem))
        lines = [f"Out of memory: cannot {asked[0]}." if asked else "Out of memory."]
    advice = [note for note in getattr(problem, "__notes__", ()) if "\n" not in note]  # Not a worker's traceback.
    return " ".join(line.strip() for line in [*lines, *advice])
