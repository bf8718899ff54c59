"""`flowaudio export`."""

from __future__ import annotations

import argparse
from typing import Any

from treadle.flowaudio.commands.options import add_source_options
from treadle.trainloop.cli import path_argument

_EXAMPLE = """\
flowaudio export --model runs/mine -o my-model
flowaudio export --model runs/mine --sigma-rel 0.08 -o my-model
flowaudio export --model large_44k_v2 --adapter runs/lora/adapter.safetensors -o my-model"""


def add_command(commands: argparse._SubParsersAction[Any]) -> None:
    summary = "write a model folder that holds its codec and encoders too"
    parser = commands.add_parser("export", help=summary, example=_EXAMPLE)
    parser.set_defaults(handler=_export)
    add_source_options(parser)
    add = parser.add_argument
    add("-o", "--output", type=path_argument, required=True, metavar="FOLDER")
    add("--sigma-rel", type=float, metavar="X", help="make this average of the weights from a run's EMA snapshots")
    add("--adapter", type=path_argument, metavar="FILE", help="merge this LoRA adapter into the model")


def _export(args: argparse.Namespace) -> None:
    source = path_argument(args.model).resolve()
    if source.exists() and args.output.resolve() in (source, source / "model"):
        raise ValueError(f"{args.output} holds the model itself. Choose another output.")
    if args.sigma_rel is not None and not args.ema:
        raise ValueError("--sigma-rel asks for an average of the weights, and --no-ema for none. Give one of them.")

    from treadle.flowaudio.training.export import export

    export(args.model, args.output, ema=args.ema, sigma_rel=args.sigma_rel, adapter=args.adapter)
    print(args.output)
