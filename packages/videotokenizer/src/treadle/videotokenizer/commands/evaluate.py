import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from treadle.trainloop.cli import count_argument, path_argument
from treadle.videotokenizer.commands import shared
from treadle.videotokenizer.commands.idle_flags import Noted, warn_of_idle_flags
from treadle.videotokenizer.networks.config import LatentStats, NetworkConfig
from treadle.videotokenizer.video.files import media_files

if TYPE_CHECKING:
    from treadle.videotokenizer.tokenizer import Tokenizer


def add_command(commands: shared.Commands) -> None:
    summary = "measure how well a model reconstructs videos or images"
    example = "videotokenizer evaluate videos --model runs/a --json"
    parser = commands.add_parser("evaluate", help=summary, example=example)
    parser.add_argument("data", metavar="FOLDER", help="a folder, glob, list file or file")
    shared.add_model_options(parser)
    add = parser.add_argument
    add("--json", action="store_true", help="print one JSON object in place of the table")
    add("--short-side", type=count_argument, metavar="PIXELS", help="resize first (default: each file's own size)")
    add("--max-frames", action=Noted, type=count_argument, metavar="N", help="take the first N frames of each file")
    shared.add_window_option(parser)
    text = "also measure perceptual distance, with this hub id or folder (default: %(const)s)"
    add("--perceptual", nargs="?", const="timm/vgg16.tv_in1k", metavar="BACKBONE", help=text)
    text = "save the model with the measured latent statistics"
    add("--save-with-stats", metavar="FOLDER", help=text)
    parser.set_defaults(handler=_evaluate)


def _evaluate(args: argparse.Namespace) -> None:
    files = media_files(args.data)  # Before the slow imports, so that a wrong path is refused at once.
    from treadle.videotokenizer.evaluation.report import evaluate
    from treadle.videotokenizer.losses.perceptual import load_perceptual

    tokenizer = shared.load_model(args)
    if args.save_with_stats:
        _check_output(path_argument(args.save_with_stats), path_argument(args.model), tokenizer)
    device = next(tokenizer.parameters()).device
    distance = None if args.perceptual is None else load_perceptual(args.perceptual).to(device).distance
    options = {name: getattr(args, name) for name in ("short_side", "max_frames", "window")}
    report = evaluate(tokenizer, files, perceptual=distance, **options)
    report["protocol"]["weights"] = f"{'averaged (EMA)' if args.ema else 'raw'}, where the model has them"
    warn_of_idle_flags(args, _effective_flags(report, tokenizer.config))
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        names = ("psnr", "frame_psnr", "ssim", "flicker", "perceptual", "codebook_usage", "perplexity")
        columns = [name for name in names if name in report]
        scores = report["files"] | {"overall": report}
        rows = {name: [row.get(key) for key in columns] for name, row in scores.items()}
        shared.print_table(("", *columns), rows, digits=4)
        print("", *(f"{key}: {text}" for key, text in report["protocol"].items()), sep="\n")
        shared.print_skipped(report["skipped"])
    if args.save_with_stats:
        tokenizer.latent_stats = LatentStats(report["latent_mean"], report["latent_std"])
        tokenizer.save_pretrained(args.save_with_stats)


def _check_output(output: Path, source: Path, tokenizer: "Tokenizer") -> None:
    """Refuse, before the work, a folder in which saving the model would lose weights."""
    from treadle.checkpointing import is_model_folder, read_weights
    from treadle.videotokenizer.loading.model_folder import WEIGHTS_FILE, check_outside_runs

    if output.is_file():
        raise FileExistsError(f"{output} is a file, but --save-with-stats writes a folder.")
    if is_model_folder(output) and (output / WEIGHTS_FILE).is_file():
        stored, own = read_weights(output / WEIGHTS_FILE).tensors, tokenizer.state_dict()
        if stored.keys() == own.keys() and all(stored[key].float().equal(own[key].float().cpu()) for key in own):
            return
        if source.resolve() in (output.resolve(), (output / WEIGHTS_FILE).resolve()):
            raise ValueError(f"Saving to {output} would round the model itself to --precision. Choose another folder.")
    check_outside_runs(output)


def _effective_flags(report: dict[str, Any], config: NetworkConfig) -> list[str]:
    from treadle.videotokenizer.tokens.padding import ClipShape, window_has_effect

    files = report["files"].values()
    shapes = (ClipShape(file["frames"], file["height"], file["width"]) for file in files)
    effects = {
        "--max-frames": any(file["frames_left_out"] for file in files),
        "--window": any(window_has_effect(config, shape) for shape in shapes),
    }
    return [flag for flag, has_effect in effects.items() if has_effect]
