from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from treadle import videotokenizer
from treadle.trainloop.cli import count_argument, path_argument
from treadle.videotokenizer.commands import shared
from treadle.videotokenizer.commands.idle_flags import Noted, warn_of_idle_flags
from treadle.videotokenizer.evaluation.pairing import pair_files
from treadle.videotokenizer.evaluation.tables import check_csv, score_columns, write_csv
from treadle.videotokenizer.video.files import media_files

if TYPE_CHECKING:
    import torch

    from treadle.videotokenizer.evaluation.scoreboard import Measures
    from treadle.videotokenizer.tokenizer import Tokenizer

_EXAMPLE = """\
videotokenizer evaluate videos --model runs/a --json
videotokenizer evaluate videos --reconstructions theirs --lpips --embedder facebook/dinov2-small --csv scores.csv"""


def add_command(commands: shared.Commands) -> None:
    summary = "measure how well a model reconstructs videos or images"
    parser = commands.add_parser("evaluate", help=summary, example=_EXAMPLE)
    parser.add_argument("data", metavar="FOLDER", help="the originals: a folder, a glob, a list file or one file")
    source = parser.add_mutually_exclusive_group(required=True)
    text = "score these files, named like the originals, in place of a model's output"
    source.add_argument("--reconstructions", metavar="FOLDER", help=text)
    shared.add_model_options(parser, one_of=source)
    add = parser.add_argument
    add("--json", action="store_true", help="print one JSON object in place of the table")
    add("--csv", type=path_argument, metavar="FILE", help="also write the table to this .csv file")
    text = "resize each file to this short side first (default: each file's own size)"
    add("--short-side", type=count_argument, metavar="PIXELS", help=text)
    add("--max-frames", action=Noted, type=count_argument, metavar="N", help="score only each file's first N frames")
    shared.add_window_option(parser)
    text = "also measure LPIPS: vgg, alex, or the file of its linear layers (default: %(const)s)"
    add("--lpips", nargs="?", const="vgg", metavar="WEIGHTS", help=text)
    text = "the file, folder or hub id of LPIPS's ImageNet network (default for vgg: timm/vgg16.tv_in1k)"
    add("--lpips-backbone", action=Noted, metavar="WEIGHTS", help=text)
    text = "also measure a Fréchet distance, with this hub id or folder of an image or video model"
    add("--embedder", metavar="MODEL", help=text)
    text = "also measure the perceptual loss of training, with this hub id or folder (default: %(const)s)"
    add("--perceptual", nargs="?", const="timm/vgg16.tv_in1k", metavar="BACKBONE", help=text)
    text = "save the model to this folder, with the latent statistics of these files"
    add("--save-with-stats", metavar="FOLDER", help=text)
    parser.set_defaults(handler=_evaluate)


def _evaluate(args: argparse.Namespace) -> None:
    for flag in ("reconstructions", "lpips", "lpips_backbone", "embedder", "perceptual"):
        if getattr(args, flag) == "":  # As from an unset shell variable. It would name the current folder.
            raise ValueError(f"The value of --{flag.replace('_', '-')} is empty.")
    if args.csv is not None:
        check_csv(args.csv)
    if args.reconstructions is None:
        _evaluate_model(args)
    else:
        _evaluate_files(args)


def _evaluate_model(args: argparse.Namespace) -> None:
    files = media_files(args.data)  # Before the slow imports, so that a wrong path is refused at once.
    from treadle.videotokenizer.evaluation.report import evaluate
    from treadle.videotokenizer.evaluation.scoreboard import Framing
    from treadle.videotokenizer.tokens.padding import ClipShape, window_has_effect

    tokenizer = shared.load_model(args)
    if args.save_with_stats:
        _check_output(path_argument(args.save_with_stats), path_argument(args.model), tokenizer)
    measures = _load_measures(args, next(tokenizer.parameters()).device)
    framing = Framing(args.short_side, args.max_frames)
    report = evaluate(tokenizer, files, framing=framing, measures=measures, window=args.window)
    report["protocol"]["weights"] = f"{'averaged (EMA)' if args.ema else 'raw'}, where the model has them"
    rows = report["files"].values()
    shapes = (ClipShape(row["frames"], row["height"], row["width"]) for row in rows)
    effects = {
        "--max-frames": any(row["frames_left_out"] for row in rows),
        "--window": any(window_has_effect(tokenizer.config, shape) for shape in shapes),
    }
    _warn_of_idle_flags(args, {**effects, "--no-ema": True, "--precision": True})
    _show(args, report)
    if args.save_with_stats:
        tokenizer.latent_stats = videotokenizer.LatentStats(report["latent_mean"], report["latent_std"])
        tokenizer.save_pretrained(args.save_with_stats)


def _evaluate_files(args: argparse.Namespace) -> None:
    if args.save_with_stats:
        raise ValueError("--save-with-stats saves a model, so it needs --model in place of --reconstructions.")
    pairing = pair_files(args.data, args.reconstructions)  # Before the slow imports too.
    from treadle.trainloop import choose_device
    from treadle.videotokenizer.evaluation.reconstructions import evaluate_reconstructions
    from treadle.videotokenizer.evaluation.scoreboard import Framing
    from treadle.videotokenizer.input_files import printable

    device, framing = choose_device(args.device), Framing(args.short_side, args.max_frames)
    report = evaluate_reconstructions(pairing, device, framing=framing, measures=_load_measures(args, device))
    report["protocol"]["reconstructions"] = printable(args.reconstructions)
    reasons = dict.fromkeys(("--no-ema", "--precision", "--window"), "--reconstructions runs no tokenizer")
    # `frames_left_out` would not do: the reconstruction may be the longer one.
    reached = any(row["frames"] == args.max_frames for row in report["files"].values())
    _warn_of_idle_flags(args, {"--max-frames": reached}, reasons)
    _show(args, report)


def _load_measures(args: argparse.Namespace, device: torch.device) -> Measures:
    from treadle.videotokenizer.evaluation.embedders import Embedder
    from treadle.videotokenizer.evaluation.lpips import load_lpips
    from treadle.videotokenizer.evaluation.scoreboard import Measures
    from treadle.videotokenizer.losses.perceptual import load_perceptual

    lpips = None if args.lpips is None else load_lpips(args.lpips, args.lpips_backbone).to(device)
    embedder = None if args.embedder is None else Embedder(args.embedder, device)
    if embedder and args.max_frames and args.max_frames < embedder.clip_frames:
        raise ValueError(
            f"The embedder {embedder.name} takes clips of {embedder.clip_frames} frames. Raise --max-frames."
        )
    perceptual = None if args.perceptual is None else load_perceptual(args.perceptual).to(device).distance
    return Measures(perceptual, lpips, embedder)


def _show(args: argparse.Namespace, report: dict[str, Any]) -> None:
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        columns, scores = score_columns(report), report["files"] | {"overall": report}
        rows = {name: [row.get(key) for key in columns] for name, row in scores.items()}
        shared.print_table(("", *columns), rows, digits=4)
        print("", *(f"{key}: {text}" for key, text in report["protocol"].items()), sep="\n")
        shared.print_skipped(report["skipped"])
    if args.csv is not None:
        write_csv(report, args.csv)


def _check_output(output: Path, source: Path, tokenizer: Tokenizer) -> None:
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


def _warn_of_idle_flags(
    args: argparse.Namespace, effects: dict[str, bool], reasons: dict[str, str] | None = None
) -> None:
    effects = {**effects, "--lpips-backbone": args.lpips is not None}
    warn_of_idle_flags(args, [flag for flag, has_effect in effects.items() if has_effect], reasons)
