"""What several subcommands share: the options that name a model, loading it, and printing results."""

from __future__ import annotations

import argparse
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from treadle import videotokenizer
from treadle.trainloop.cli import count_argument
from treadle.videotokenizer.commands.idle_flags import Noted

if TYPE_CHECKING:
    import torch

Commands: TypeAlias = "argparse._SubParsersAction[Any]"


def add_model_options(
    parser: argparse.ArgumentParser,
    *,
    device: str = "auto",
    device_action: Any = "store",
    one_of: argparse._MutuallyExclusiveGroup | None = None,
) -> None:
    """Add the options that `load_model` reads.

    `one_of` is a group of flags that may take the place of `--model`. The options that need a model are then `Noted`.
    """
    add, optional = parser.add_argument, one_of is not None
    text = "the tokenizer: a hub id, a published preset's name, a model, run or diffusers folder, or a weights file"
    (one_of or parser).add_argument("--model", required=not optional, metavar="M", help=text)
    switch: dict[str, Any] = {"action": Noted, "nargs": 0} if optional else {"action": "store_const"}
    add(
        "--no-ema",
        dest="ema",
        const=False,
        default=True,
        help="use the raw weights in place of the averaged (EMA) ones",
        **switch,
    )
    text = "where the model runs: auto, cpu, cuda, cuda:N or mps (default: %(default)s)"
    add("--device", action=device_action, default=device, help=text)
    action: Any = Noted if optional else "store"
    text = "the dtype of the model's weights and activations (default: %(default)s)"
    add("--precision", action=action, choices=("fp32", "bf16"), default="fp32", help=text)


def add_window_option(parser: argparse._ActionsContainer) -> None:
    text = "process independent windows of N frames in place of one stream; NVIDIA's tools use 17"
    parser.add_argument("--window", action=Noted, type=count_argument, metavar="N", help=text)


def load_model(args: argparse.Namespace, device: str | torch.device | None = None) -> videotokenizer.Tokenizer:
    device = device or args.device
    return videotokenizer.Tokenizer.from_pretrained(args.model, ema=args.ema, device=device, dtype=dtype_of(args))


def dtype_of(args: argparse.Namespace) -> torch.dtype:
    import torch

    return {"fp32": torch.float32, "bf16": torch.bfloat16}[args.precision]


def print_skipped(reasons: Mapping[str, str]) -> None:
    """Count and name the files that a command has skipped, as part of its result."""
    if reasons:
        print(f"Skipped {len(reasons)} file{'s' if len(reasons) > 1 else ''}:")
    for name, reason in reasons.items():
        print(f"  {name}: {reason}")


def print_table(header: Sequence[str], rows: Mapping[str, Sequence[float | None]], *, digits: int) -> None:
    """Print scores in aligned columns, with a dash for one that is missing."""
    lines = [header, *([name, *("-" if x is None else f"{x:.{digits}f}" for x in row)] for name, row in rows.items())]
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    for name, *cells in lines:
        print(f"  {name:<{first}}", *(cell.rjust(width) for cell, width in zip(cells, widths, strict=True)), sep="  ")
