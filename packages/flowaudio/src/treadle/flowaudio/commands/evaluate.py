import argparse
import json
import os
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from treadle.flowaudio.commands.options import (
    Subcommands,
    add_model_options,
    add_sampling_options,
    load_model,
    unused_sampling_options,
    warn_of_unused,
)
from treadle.trainloop.cli import count_argument, path_argument

if TYPE_CHECKING:
    from treadle.flowaudio.data.dataset import FeatureDataset

_EXAMPLE = """\
flowaudio evaluate test_media --model runs/mine --json
flowaudio evaluate test_store --media test_media --model runs/mine -o results"""


def add_command(commands: Subcommands) -> None:
    summary = "generate sound for a media folder or a store, and score it against the real sound"
    parser = commands.add_parser("evaluate", help=summary, example=_EXAMPLE)
    parser.set_defaults(handler=_evaluate)
    add, add_folder = parser.add_argument, partial(parser.add_argument, type=path_argument, metavar="FOLDER")
    add("folder", metavar="FOLDER", help="a media folder, tar shards or a store")
    add("--json", action="store_true", help="print the scores as one JSON object")
    add_folder("-o", "--output", help="also write the sounds here, as av-benchmark reads them")
    add("--captions", metavar="FILE", help="a media folder's captions (default: its own)")
    add("--media", metavar="FOLDER", help="the folder that a store came from, for its recordings and videos")
    add(
        "--embedder",
        metavar="MODEL",
        help="the audio model for the distribution scores: a hub id or folder (default: log-mel statistics)",
    )
    add("--limit", type=count_argument, metavar="N", help="score only N clips, evenly spread")
    add(
        "--videos",
        type=int,
        default=4,
        metavar="N",
        help="with -o, also write N clips as videos (default: %(default)s)",
    )
    add_folder("--cache", help="where to keep the real clips' features (default: ~/.cache/treadle)")
    add_model_options(parser)
    add = add_sampling_options(parser).add_argument
    add(
        "--batch-size",
        type=count_argument,
        default=8,
        metavar="N",
        help="clips generated at once on each rank (default: %(default)s)",
    )


def _evaluate(args: argparse.Namespace) -> None:
    from treadle.videotokenizer.video import find_shards

    if not (path_argument(args.folder).is_dir() or find_shards(args.folder)):
        raise NotADirectoryError(f"{args.folder} is not a folder. Give a media folder, tar shards or a store.")

    from treadle.flowaudio.data.dataset import DatasetOpener
    from treadle.flowaudio.data.store import by_reason
    from treadle.flowaudio.evaluation.embedders import load_embedder
    from treadle.flowaudio.evaluation.evaluator import ClipSounds, Evaluator
    from treadle.flowaudio.evaluation.output_folder import check_output
    from treadle.flowaudio.generation.sampler import Sampler
    from treadle.flowaudio.parts.frozen_parts import FrozenParts
    from treadle.trainloop import Ranks
    from treadle.videotokenizer.video import note_lines

    cache = args.cache or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "treadle")
    if args.output is not None:
        check_output(args.output)
        for source in filter(None, (args.folder, args.captions, args.media, cache)):
            if Path(source).expanduser().resolve().is_relative_to(args.output.resolve()):
                raise ValueError(f"{source} would be lost, as all of {args.output} is replaced. Choose another output.")
    ranks = Ranks(args.device)
    model = load_model(args)
    config, parts = model.config, model.parts
    guidance = parts.codec.default_guidance if args.guidance is None else args.guidance
    sampler = Sampler.chosen(guidance, args.steps, args.solver, config.min_sigma, fast=args.fast)
    sounds = ClipSounds(parts.codec, sampler, config.duration_s, args.seed)
    embedder = load_embedder(args.embedder, ranks.device)

    # Stores are made and checked in float32. In 16 bits the parts give other features, and may have other identities.
    exact = parts if args.precision == "fp32" else FrozenParts.from_config(config, device=ranks.device)
    exact.warn_if_changed(config)
    evaluator = Evaluator(sounds, embedder, cache, batch_size=args.batch_size, videos=max(0, args.videos))
    with ExitStack() as in_use:
        opener = DatasetOpener(config, exact, ranks, cache, in_use, args.frame_batch)
        clips = opener.open(args.folder, normalize=False, captions=args.captions, media=args.media).spread(args.limit)
        warn_of_unused(args, _unused_options(args, clips))
        scores = evaluator(model.network, clips, ranks, args.output, show=True)
    if ranks.is_main and args.json:
        print(json.dumps(scores, indent=2))
    elif ranks.is_main:
        for name, value in {**scores, "skipped": len(clips.store.skipped)}.items():
            shown = f"{value:.4g}" if isinstance(value, float) else "-" if value is None else value
            print(f"{name:<26}{shown}")
        for line in note_lines(by_reason(clips.store.skipped)):
            print(f"  {line}")


def _unused_options(args: argparse.Namespace, clips: "FeatureDataset") -> dict[str, str]:
    reasons = unused_sampling_options(args)
    has_video = any(item.has_video for item in clips.store.items)
    if clips.store.path == path_argument(args.folder) or not has_video:
        reasons["--frame-batch"] = "no video is extracted"
    if args.videos < 0:
        reasons["--videos"] = "it is negative"
    elif args.videos and args.output is None:
        reasons["--videos"] = "there is no -o"
    elif args.videos and not (has_video and clips.files):
        reasons["--videos"] = "a store has no pictures without --media" if has_video else "there is no video"
    return reasons
