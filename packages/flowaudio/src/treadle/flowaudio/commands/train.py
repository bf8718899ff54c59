"""`flowaudio train`."""

from __future__ import annotations

import argparse
import os
from pathlib import Path
from typing import Any


def add_command(commands: argparse._SubParsersAction[Any]) -> None:
    parser = commands.add_parser(
        "train",
        help="train or fine-tune a model; run it again to resume",
        description="Train or fine-tune a model. Running the same command again resumes it.\n\n"
        "ready configs: laptop (the default), finetune, small_16k, small_44k, medium_44k, large_44k, large_44k_v2\n"
        "main keys: data (a store or a media folder; by default the samples), val_data, run_dir, steps,\n"
        "  global_batch, init_from, freeze, workers, precision, strategy, debug",
        example="flowaudio train run_dir=runs/samples steps=400\n"
        "flowaudio train finetune init_from=large_44k_v2 data=media run_dir=runs/tuned",
    )
    parser.add_argument(
        "settings", nargs="*", metavar="CONFIG.yaml | key=value", help="later files win, and keys over files"
    )
    parser.add_argument("--show-config", action="store_true", help="print every key with its value, and stop")
    parser.set_defaults(handler=_train)


def _train(args: argparse.Namespace) -> None:
    from treadle.flowaudio import training
    from treadle.trainloop.config import to_yaml

    config = training.TrainConfig.from_arguments(*args.settings)
    if args.show_config:
        print(to_yaml(config), end="")
        return
    summary = training.train(config)
    if os.environ.get("RANK", "0") != "0":
        return
    losses = (summary["before"]["loss"], summary["after"]["raw_loss"], summary["after"]["loss"])
    before, raw, averaged = ("not finite" if loss is None else f"{loss:.4f}" for loss in losses)
    print(f"Validation loss: {before} before, {raw} after {summary['step']} steps ({averaged} with averaged weights)")
    print(f"The run is in {Path(config.run_dir).expanduser()}")
