"""The options that name a model and say where it runs."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

    from treadle.videotokenizer.tokenizer import Tokenizer


def add_source_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", required=True, metavar="M", help="a preset, hub id, model folder, run folder or file")
    add("--no-ema", dest="ema", action="store_false", help="take the raw weights, not their average")


def add_model_options(parser: argparse.ArgumentParser) -> None:
    """The options that `load_model` reads."""
    add_source_options(parser)
    parser.add_argument("--device", default="auto", help="auto (the default), cpu, cuda, cuda:N or mps")
    parser.add_argument("--precision", choices=("fp32", "bf16"), default="fp32", help="default: %(default)s")


def load_model(args: argparse.Namespace, device: str | torch.device | None = None) -> Tokenizer:
    from treadle.videotokenizer.tokenizer import Tokenizer

    return Tokenizer.from_pretrained(args.model, ema=args.ema, device=device or args.device, dtype=dtype_of(args))


def dtype_of(args: argparse.Namespace) -> torch.dtype:
    import torch

    return {"fp32": torch.float32, "bf16": torch.bfloat16}[args.precision]
