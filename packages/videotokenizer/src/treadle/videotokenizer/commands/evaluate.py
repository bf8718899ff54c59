import argparse
import json

from treadle.trainloop.cli import count_argument
from treadle.videotokenizer.commands import shared
from treadle.videotokenizer.networks.config import LatentStats
from treadle.videotokenizer.video.files import media_files


def add_command(commands: shared.Commands) -> None:
    summary = "measure how well a model reconstructs videos or images"
    example = "videotokenizer evaluate videos --model runs/a --json"
    parser = commands.add_parser("evaluate", help=summary, example=example)
    parser.add_argument("data", metavar="FOLDER", help="a folder, glob, list file or file")
    shared.add_model_options(parser)
    add = parser.add_argument
    add("--json", action="store_true", help="print one JSON object in place of the table")
    add("--short-side", type=count_argument, metavar="PIXELS", help="resize first (default: each file's own size)")
    add("--max-frames", type=count_argument, metavar="N", help="take the first N frames of each file")
    shared.add_window_option(parser)
    text = "also measure perceptual distance, with this hub id or folder (default: %(const)s)"
    add("--perceptual", nargs="?", const="timm/vgg16.tv_in1k", metavar="BACKBONE", help=text)
    add("--save-with-stats", metavar="FOLDER", help="save the model with the measured latent statistics")
    parser.set_defaults(handler=_evaluate)


def _evaluate(args: argparse.Namespace) -> None:
    files = media_files(args.data)  # Before the slow imports, so that a wrong path is refused at once.
    from treadle.videotokenizer.evaluation.report import evaluate
    from treadle.videotokenizer.losses.perceptual import load_perceptual

    tokenizer = shared.load_model(args)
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
        scores = report["files"] | {"overall": report}
        rows = {name: [row.get(key) for key in columns] for name, row in scores.items()}
        shared.print_table(("", *columns), rows, digits=4)
        print("", *(f"{key}: {text}" for key, text in report["protocol"].items()), sep="\n")
    if args.save_with_stats:
        tokenizer.latent_stats = LatentStats(report["latent_mean"], report["latent_std"])
        tokenizer.save_pretrained(args.save_with_stats)
