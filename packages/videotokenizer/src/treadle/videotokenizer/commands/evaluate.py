"""`videotokenizer evaluate`."""

from __future__ import annotations

import argparse
import json
from typing import Any

from treadle.trainloop.cli import count_argument
from treadle.videotokenizer.commands.options import add_model_options, load_model
from treadle.videotokenizer.commands.table import print_table
from treadle.videotokenizer.tokens.latent_stats import LatentStats


def add_command(commands: argparse._SubParsersAction[Any]) -> None:
    summary = "measure how well a model reconstructs videos or images"
    example = "videotokenizer evaluate videos --model runs/a --json"
    parser = commands.add_parser("evaluate", help=summary, example=example)
    parser.add_argument("data", metavar="FOLDER", help="a folder, glob, list file or file")
    add_model_options(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object in place of the table")
    parser.add_argument(
        "--short-side", type=count_argument, metavar="PIXELS", help="resize first (default: each file's own size)"
    )
    parser.add_argument("--max-frames", type=count_argument, metavar="N", help="take the first N frames of each file")
    parser.add_argument(
        "--window", type=count_argument, metavar="N", help="code windows of N frames apart; NVIDIA's tools use 17"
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
    from treadle.videotokenizer.evaluation.report import evaluate
    from treadle.videotokenizer.training.losses.perceptual import load_perceptual

    tokenizer = load_model(args)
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
        print_table(("", *columns), rows, digits=4)
        print("", *(f"{key}: {text}" for key, text in report["protocol"].items()), sep="\n")
    if args.save_with_stats:
        tokenizer.latent_stats = LatentStats(report["latent_mean"], report["latent_std"])
        tokenizer.save_pretrained(args.save_with_stats)
