"""The `videotokenizer` command. Torch is imported only once a command runs."""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from treadle.trainloop.cli import CommandParser, run_command
from treadle.videotokenizer import coding_cli


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status."""
    parser = CommandParser(
        prog="videotokenizer",
        description="Turn video and images into tokens and back, and train the models that do it.",
        distribution="treadle-videotokenizer",
        example="videotokenizer train run_dir=runs/first steps=300\n"
        "videotokenizer reconstruct clip.mp4 -o compared.mp4 --side-by-side --model runs/first",
    )
    commands = parser.add_commands()
    _add_train(commands)
    coding_cli.add_commands(commands)
    _add_evaluate(commands)
    return run_command(parser, argv)


def _add_train(commands: argparse._SubParsersAction[Any]) -> None:
    parser = commands.add_parser(
        "train",
        help="train or fine-tune a tokenizer",
        description="Train or fine-tune a tokenizer. Running the same command again resumes it.\n\n"
        "ready configs: laptop (the default), laptop-discrete, laptop-image, laptop-image-discrete, scratch, finetune\n"
        "main keys: data (a folder, glob, list file or file; by default the sample clips), val_data, run_dir, steps,\n"
        "  global_batch, init_from, freeze, preset, workers, precision, strategy, debug",
        example="videotokenizer train data=videos run_dir=runs/a steps=2500\n"
        "videotokenizer train finetune init_from=nvidia/Cosmos-Tokenize1-CV8x8x8-720p data=videos run_dir=runs/b",
    )
    parser.add_argument("settings", nargs="*", metavar="CONFIG.yaml | key=value", help="later ones win")
    parser.add_argument("--show-config", action="store_true", help="print every key with its value, and stop")
    parser.set_defaults(handler=_train)


def _train(args: argparse.Namespace) -> None:
    from treadle.videotokenizer.training.config import TrainConfig

    config = TrainConfig.from_arguments(*args.settings)
    if args.show_config:
        print(config.to_yaml(), end="")
        return
    from treadle.videotokenizer.training.recipe import train

    summary = train(config)
    if os.environ.get("RANK", "0") != "0":
        return
    if summary["after"]:
        before = summary["before"] or {"files": {}}
        rows = {name: (before["files"].get(name), after) for name, after in summary["after"]["files"].items()}
        rows["mean"] = (before.get("psnr"), summary["after"]["psnr"])
        print(f"PSNR in dB on frames kept out of training, before and after {summary['step']} steps:")
        _print_table(("", "before", "after"), rows, digits=2)
        if config.init == "linear" and not config.init_from:
            print("Before is the linear start, which is fitted to a few training clips.")
    print(f"The run is in {summary['run_dir']}")


def _add_evaluate(commands: argparse._SubParsersAction[Any]) -> None:
    summary = "measure how well a model reconstructs videos or images"
    example = "videotokenizer evaluate videos --model runs/a --json"
    parser = commands.add_parser("evaluate", help=summary, description=summary, example=example)
    parser.add_argument("data", metavar="FOLDER", help="a folder, glob, list file or file")
    coding_cli.add_model_options(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object in place of the table")
    count = coding_cli._count
    parser.add_argument(
        "--short-side", type=count, metavar="PIXELS", help="resize first (default: each file's own size)"
    )
    parser.add_argument("--max-frames", type=count, metavar="N", help="take the first N frames of each file")
    parser.add_argument(
        "--window", type=count, metavar="N", help="code windows of N frames apart; NVIDIA's tools use 17"
    )
    parser.add_argument(
        "--perceptual",
        nargs="?",
        const="timm/vgg16.tv_in1k",
        metavar="BACKBONE",
        help="also measure perceptual distance, with this hub id or folder (default: %(const)s)",
    )
    parser.add_argument(
        "--save-with-stats", metavar="FOLDER", help="save the model with the measured latent statistics"
    )
    parser.set_defaults(handler=_evaluate)


def _evaluate(args: argparse.Namespace) -> None:
    from treadle.videotokenizer.training.index import media_files

    files = media_files(args.data)
    from treadle.videotokenizer.evaluation import evaluate, measured_stats
    from treadle.videotokenizer.training.losses.perceptual import load_perceptual

    tokenizer = coding_cli.load_model(args)
    device = next(tokenizer.parameters()).device
    distance = None if args.perceptual is None else load_perceptual(args.perceptual).to(device).distance
    options = {name: getattr(args, name) for name in ("short_side", "max_frames", "window")}
    report = evaluate(tokenizer, files, perceptual=distance, **options)
    report["protocol"]["weights"] = "averaged (EMA), where the model has them" if args.ema else "raw"
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        names = ("psnr", "frame_psnr", "ssim", "flicker", "perceptual", "codebook_usage", "perplexity")
        columns = [name for name in names if name in report]
        rows = {
            name: [row.get(key) for key in columns] for name, row in (report["files"] | {"overall": report}).items()
        }
        _print_table(("", *columns), rows, digits=4)
        print("", *(f"{key}: {text}" for key, text in report["protocol"].items()), sep="\n")
    if args.save_with_stats:
        tokenizer.latent_stats = measured_stats(report)
        tokenizer.save_pretrained(args.save_with_stats)


def _print_table(header: Sequence[str], rows: Mapping[str, Sequence[float | None]], *, digits: int) -> None:
    lines = [header, *([name, *("-" if x is None else f"{x:.{digits}f}" for x in row)] for name, row in rows.items())]
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    for name, *cells in lines:
        print(f"  {name:<{first}}", *(cell.rjust(width) for cell, width in zip(cells, widths, strict=True)), sep="  ")


if __name__ == "__main__":
    sys.exit(main())
