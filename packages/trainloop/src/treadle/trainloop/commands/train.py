"""The `train` subcommand. This module imports no torch, so that `--help` is quick."""

import argparse
import os
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any


def add_train_command(
    commands: "argparse._SubParsersAction[Any]",
    training: ModuleType,
    *,
    details: str,
    example: str,
    report: Callable[[Any, dict[str, Any]], None],
) -> None:
    """Add a `train` subcommand that takes YAML files and `key=value`, and has `--show-config`.

    Args:
        commands: What `CommandParser.add_commands` returned.
        training: A module with `TrainConfig.from_arguments(*settings)`, and `train(config)` which returns a summary.
        details: The part of the help that names the ready configs and the main keys.
        example: One command a line.
        report: Prints the outcome, given the config and the summary. It is called on rank 0 only.
    """

    def train(arguments: argparse.Namespace) -> None:
        from treadle.trainloop.config import to_yaml

        config = training.TrainConfig.from_arguments(*arguments.settings)
        if arguments.show_config:
            print(to_yaml(config), end="")
            return
        summary = training.train(config)
        if os.environ.get("RANK", "0") == "0":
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
