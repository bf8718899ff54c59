"""The `flowaudio` command. Nothing heavy is imported until the arguments have been checked."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from treadle.flowaudio import generate_command
from treadle.trainloop.cli import CommandParser, run_command

_EXAMPLE = """\
flowaudio extract my_media -o my_store
flowaudio train data=my_store run_dir=runs/mine
flowaudio generate --video clip.mp4 --prompt "a snare drum" -o out.mp4 --model runs/mine"""


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    description = "Make sound for videos and prompts, and train the models that do."
    parser = CommandParser(
        prog="flowaudio", distribution="treadle-flowaudio", description=description, example=_EXAMPLE
    )
    commands = parser.add_commands()
    for add_command in (generate_command.add_command, _add_extract, _add_train, _add_evaluate, _add_export):
        add_command(commands)
    return run_command(parser, argv)


def _command(
    commands: "argparse._SubParsersAction[Any]", name: str, summary: str, *examples: str
) -> argparse.ArgumentParser:
    example = "\n".join(f"flowaudio {name} {line}" for line in examples)
    description = f"{summary[0].upper()}{summary[1:]}."
    parser: argparse.ArgumentParser = commands.add_parser(name, help=summary, description=description, example=example)
    return parser


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def _add_extract(commands: "argparse._SubParsersAction[Any]") -> None:
    parser = _command(
        commands,
        "extract",
        "cut a folder of videos and sounds into clips, and store their features",
        "my_media -o my_store --captions captions.csv",
        "my_media -o my_store --model large_44k_v2",
        "my_media -o my_store --config model.text.kind=hub model.text.source=google-t5/t5-small",
    )
    parser.set_defaults(handler=_extract)
    add = parser.add_argument
    add("media", type=_path, metavar="MEDIA_FOLDER")
    add("-o", "--output", type=_path, required=True, metavar="STORE", help="a folder; an unfinished store is resumed")
    add("--captions", type=_path, metavar="FILE", help="CSV, TSV or JSON Lines (default: the folder's own captions)")
    add("--model", metavar="M", help="use this model's codec, encoders and clip length (default: the laptop model's)")
    add("--config", nargs="+", default=[], metavar="ARG", help="or set them as for train: CONFIG.yaml, key=value")
    add("--max-clips", type=_positive, metavar="N", help="take only the first N clips of each file")
    add("--no-normalize", action="store_true", help="keep each file's level, as for a validation or test set")
    add("--frame-batch", type=_positive, default=16, metavar="N", help="frames encoded at once (default: %(default)s)")
    add("--device", default="auto", help="auto (the default), cpu, cuda, cuda:N or mps")


def _extract(args: argparse.Namespace) -> None:
    from treadle.flowaudio.data.media import list_media
    from treadle.flowaudio.model_config import PRESETS
    from treadle.flowaudio.training.config import load_train_config

    settings = load_train_config([*args.config, *([f"init_from={args.model}"] if args.model else [])])
    media = list_media(args.media, args.captions or (_path(settings.captions) if settings.captions else None))

    from treadle.flowaudio import loading
    from treadle.flowaudio.data.clips import Cutting
    from treadle.flowaudio.data.extract import extract
    from treadle.flowaudio.parts import Parts
    from treadle.trainloop import Ranks

    model = settings.model
    if (source := settings.init_from) is not None:
        base = PRESETS[source] if source in PRESETS and not Path(source).exists() else loading.load(source, ema=True)[0]
        model = load_train_config([*args.config, f"init_from={source}"], base).model
    ranks = Ranks(args.device)
    cutting = Cutting(model.duration_s, normalize=not args.no_normalize, max_clips=args.max_clips)
    parts = Parts.from_config(model, device=ranks.device)
    result = extract(media, args.output, parts, cutting, ranks, batch_size=args.frame_batch)
    if ranks.is_main:
        skipped = sum(map(len, result.skipped.values()))
        print(f"{args.output}: {result.clips} clips ({result.video_clips} with video), {skipped} skipped")


def _add_train(commands: "argparse._SubParsersAction[Any]") -> None:
    parser = _command(
        commands,
        "train",
        "train or fine-tune a model; run it again to resume",
        "run_dir=runs/samples steps=500",
        "data=my_store run_dir=runs/mine steps=2000",
        "finetune init_from=large_44k_v2 lora.rank=16 data=my_media run_dir=runs/lora",
    )
    parser.set_defaults(handler=_train)
    parser.add_argument(
        "settings",
        nargs="*",
        metavar="CONFIG.yaml | key=value",
        help="config files, ready configs (finetune, or a published model's name) and single keys: data, val_data, "
        "run_dir, steps, global_batch, init_from, freeze, debug and the others of a run's config.yaml",
    )


def _train(args: argparse.Namespace) -> None:
    from treadle.flowaudio.training.config import load_train_config

    load_train_config(args.settings).batch_size()

    from treadle.flowaudio.training.recipe import train

    if (summary := train(args.settings)) is not None:
        print(summary)


def _add_evaluate(commands: "argparse._SubParsersAction[Any]") -> None:
    parser = _command(
        commands,
        "evaluate",
        "generate sound for a media folder or a store, and score it against the real sound",
        "test_media --model runs/mine --json",
        "test_store --media test_media --model runs/mine -o results",
    )
    parser.set_defaults(handler=_evaluate)
    add = parser.add_argument
    add("folder", metavar="FOLDER", help="a media folder or a store")
    add("--json", action="store_true", help="print the scores as one JSON object")
    add("-o", "--output", type=_path, metavar="FOLDER", help="also write the sounds, as av-benchmark reads them")
    add("--captions", metavar="FILE", help="a media folder's captions (default: its own)")
    add("--media", metavar="FOLDER", help="the folder that a store came from, for its recordings and videos")
    add("--embedder", metavar="MODEL", help="hub id or folder of an audio model (default: log-mel statistics)")
    add("--limit", type=_positive, metavar="N", help="take N clips, evenly spread")
    add("--videos", type=int, default=4, metavar="N", help="with -o, mux N into their videos (default: %(default)s)")
    add("--cache", type=_path, metavar="FOLDER", help="for the real clips' features (default: ~/.cache/treadle)")
    add = generate_command.add_model_options(parser).add_argument
    add("--guidance", type=float, metavar="W", help="1 is none (default: 4.5 for MMAudio, 1.5 for the mel codec)")
    add("--solver", default="euler", help="euler (the default), midpoint, multistep or adaptive")
    add("--steps", type=_positive, default=25, metavar="N", help="default: %(default)s")
    add("--seed", type=int, default=0, help="default: %(default)s")
    add(
        "--batch-size", type=_positive, default=8, metavar="N", help="clips at once on each rank (default: %(default)s)"
    )
    add("--frame-batch", type=_positive, default=16, metavar="N", help="frames encoded at once (default: %(default)s)")


def _evaluate(args: argparse.Namespace) -> None:
    from treadle.flowaudio.evaluation.command import evaluate

    if (scores := evaluate(args)) is None:
        return
    shown = {
        name: f"{value:.4g}" if isinstance(value, float) else "-" if value is None else value
        for name, value in scores.items()
    }
    print(json.dumps(scores) if args.json else "\n".join(f"{name:<26}{value}" for name, value in shown.items()))


def _add_export(commands: "argparse._SubParsersAction[Any]") -> None:
    parser = _command(
        commands,
        "export",
        "write a model folder that holds its codec and encoders too",
        "--model runs/mine -o my-model",
        "--model runs/mine --sigma-rel 0.08 -o my-model",
        "--model large_44k_v2 --adapter runs/lora/adapter.safetensors -o my-model",
    )
    parser.set_defaults(handler=_export)
    add = parser.add_argument
    add("--model", required=True, metavar="M", help="a preset, hub id, model folder, run folder or file")
    add("-o", "--output", type=_path, required=True, metavar="FOLDER")
    add("--sigma-rel", type=float, metavar="X", help="make this average of the weights from a run's EMA snapshots")
    add("--adapter", type=_path, metavar="FILE", help="merge this LoRA adapter into the model")


def _export(args: argparse.Namespace) -> None:
    from treadle.flowaudio.training.export import export

    export(args.model, args.output, sigma_rel=args.sigma_rel, adapter=args.adapter)
    print(args.output)
