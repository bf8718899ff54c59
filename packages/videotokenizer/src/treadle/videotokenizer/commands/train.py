"""`videotokenizer train`."""

from __future__ import annotations

import argparse
import os
from pathlib import Path
from typing import Any

from treadle.videotokenizer.commands.table import print_table


def add_command(commands: argparse._SubParsersAction[Any]) -> None:
    parser = commands.add_parser(
        "train",
        help="train or fine-tune a model; run it again to resume",
        description="Train or fine-tune a model. Running the same command again resumes it.\n\n"
        "ready configs: laptop (the default), laptop-discrete, laptop-image, laptop-image-discrete, scratch, finetune\n"
        "main keys: data (a folder, glob, list file or file; by default the samples), val_data, run_dir, steps,\n"
        "  global_batch, init_from, freeze, workers, precision, strategy, debug",
        example="videotokenizer train run_dir=runs/samples steps=200\n"
        "videotokenizer train finetune init_from=CV8x8x8-720p data=videos run_dir=runs/tuned",
    )
    parser.add_argument(
        "settings", nargs="*", metavar="CONFIG.yaml | key=value", help="later files win, and keys over files"
    )
    parser.add_argument("--show-config", action="store_true", help="print every key with its value, and stop")
    parser.set_defaults(handler=_train)


def _train(args: argparse.Namespace) -> None:
    from treadle.trainloop.config import to_yaml
    from treadle.videotokenizer import training

    config = training.TrainConfig.from_arguments(*args.settings)
    if args.show_config:
        print(to_yaml(config), end="")
        return
    summary = training.train(config)
    if os.environ.get("RANK", "0") != "0":
        return
    if summary["after"]:
        before = summary["before"] or {"files": {}}
        rows = {name: (before["files"].get(name), after) for name, after in summary["after"]["files"].items()}
        rows["mean"] = (before.get("psnr"), summary["after"]["psnr"])
        print(f"PSNR in dB on frames kept out of training, before and after {summary['step']} steps:")
        print_table(("", "before", "after"), rows, digits=2)
        if config.init == "linear" and not config.init_from:
            print("Before is the linear start, which is fitted to a few training clips.")
    print(f"The run is in {Path(config.run_dir).expanduser()}")
