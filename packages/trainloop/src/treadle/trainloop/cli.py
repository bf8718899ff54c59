"""What every command shares: its parser, and how its errors and exit status reach the user. It imports no torch."""

import argparse
import logging
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from treadle.trainloop.commands.train import add_train_command

__all__ = ["CommandParser", "add_train_command", "count_argument", "path_argument", "run_command"]


class CommandParser(argparse.ArgumentParser):
    """A parser whose mistakes take one line, and whose help ends with an example. Its subparsers are alike.

    Give each subparser `example=`, and `set_defaults(handler=function)`; the function gets the parsed arguments.

    Args:
        distribution: The installed package whose version `--version` prints. Subparsers take their parent's.
        example: One command a line.
    """

    def __init__(self, *, distribution: str, example: str, **options: Any) -> None:
        epilog = "example:\n" + "\n".join(f"  {line}" for line in example.splitlines())
        super().__init__(
            epilog=epilog,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
            **options,
        )
        self._distribution = distribution
        self.add_argument("--version", action=_Version, const=distribution, nargs=0, help="show the version and exit")

    def add_commands(self) -> "argparse._SubParsersAction[Any]":
        """Return the list of subcommands, one of which must be chosen. Add each with its `add_parser`."""
        distribution = self._distribution

        class Subparser(CommandParser):
            def __init__(self, **options: Any) -> None:
                super().__init__(distribution=distribution, **options)

        return self.add_subparsers(required=True, metavar="COMMAND", parser_class=Subparser, action=_Commands)

    def error(self, message: str) -> NoReturn:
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


def count_argument(text: str) -> int:
    """Parse a whole number of 1 or more, as an option's `type=`."""
    if not text.isdecimal() or not 0 < int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def path_argument(text: str) -> Path:
    """Parse a path, as an option's `type=`. It expands `~`, since the shell leaves that of `--output=~/a` as it is."""
    return Path(text).expanduser()


def run_command(parser: argparse.ArgumentParser, argv: Sequence[str] | None = None) -> int:
    """Run the chosen handler and return the exit status.

    A ValueError, OSError, ImportError or FloatingPointError counts as the user's to mend: one line on stderr, and
    status 1. With `debug=true` among the arguments, or TREADLE_DEBUG=1, it is raised instead. Warnings, and what the
    `treadle` loggers say at level INFO and above, take one line each. `Preempted` passes through with its own status.
    """
    argv = sys.argv[1:] if argv is None else argv
    arguments = parser.parse_args(argv)
    debug = os.environ.get("TREADLE_DEBUG") == "1" or "debug=true" in (text.lower() for text in argv)
    logger, handler = logging.getLogger("treadle"), _Stderr()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings():
            if not debug:
                warnings.showwarning = _show_warning
            arguments.handler(arguments)
    except (ValueError, OSError, ImportError, FloatingPointError) as error:
        if debug:
            raise
        print(f"{parser.prog}: error: {_one_line(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(f"{parser.prog}: interrupted", file=sys.stderr)
        return 130
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
    return 0


class _Stderr(logging.Handler):
    """Prints log records. It looks up sys.stderr each time, since a progress bar replaces that while it is shown."""

    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage(), file=sys.stderr)


def _show_warning(message: Warning | str, *unused: Any, **also_unused: Any) -> None:
    print(f"warning: {_one_line(message)}", file=sys.stderr)


def _one_line(problem: BaseException | str) -> str:
    if isinstance(problem, OSError) and problem.filename is not None and problem.strerror:
        return f"{problem.filename}: {problem.strerror}"
    return " ".join(line.strip() for line in str(problem).splitlines())
