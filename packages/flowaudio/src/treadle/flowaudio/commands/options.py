"""The options that name a model, say where it runs, and say how it samples."""

import argparse
import logging
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

from treadle import flowaudio
from treadle.flowaudio.generation.request import GenerationRequest
from treadle.trainloop.cli import count_argument, path_argument

if TYPE_CHECKING:
    import torch

log = logging.getLogger(__name__)
Subcommands: TypeAlias = "argparse._SubParsersAction[Any]"
_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def add_source_options(parser: argparse._ActionsContainer) -> None:
    add = parser.add_argument
    add("--model", required=True, metavar="M", help="the model: a preset, hub id, model folder, run folder or file")
    add("--no-ema", dest="ema", action="store_false", help="take a run's raw weights, not their average")
    add("--adapter", type=path_argument, metavar="FILE", help="merge in this LoRA adapter: its file or run folder")
    add(
        "--adapter-scale",
        type=float,
        default=1.0,
        metavar="X",
        help="the adapter's strength: 0 is none, and 1 (the default) is as trained",
    )


def add_model_options(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    """Add the options that `load_model` reads, and return their group."""
    group = parser.add_argument_group("model")
    add_source_options(group)
    add_device_options(group)
    return group


def add_device_options(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--device", default="auto", help="where to compute: auto (the default), cpu, cuda, cuda:N or mps"
    )
    add_precision(parser)


def add_precision(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--precision",
        choices=_DTYPES,
        default="fp32",
        help="the dtype of the weights; bf16 and fp16 halve their memory (default: %(default)s)",
    )


def add_fast(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--fast", action="store_true", help="sample in 22 passes through the network, where the default solver takes 50"
    )


def add_sampling_options(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("sampling")
    add = group.add_argument
    add("--seed", type=int, default=0, help="the seed of the noise (default: %(default)s)")
    add(
        "--guidance",
        type=float,
        metavar="W",
        help="classifier-free guidance; 1 is none (default: 4.5 for MMAudio, 3 for foley, 1.5 for laptop)",
    )
    add(
        "--solver",
        default=GenerationRequest.solver,
        help="the ODE solver: euler (the default), midpoint, multistep, corrector or adaptive",
    )
    add(
        "--steps",
        type=count_argument,
        default=GenerationRequest.steps,
        metavar="N",
        help="steps of the solver (default: %(default)s)",
    )
    add_fast(group)
    add_frame_batch(group)
    parser.set_defaults(default_of=parser.get_default)  # For `warn_of_unused`.
    return group


def add_frame_batch(parser: argparse._ActionsContainer) -> None:
    default = GenerationRequest.frame_batch
    summary = f"video frames encoded at once; lower it to save memory (default: {default})"
    parser.add_argument("--frame-batch", type=count_argument, default=default, metavar="N", help=summary)


def dtype_of(args: argparse.Namespace) -> "torch.dtype":
    import torch

    dtype: torch.dtype = getattr(torch, _DTYPES[args.precision])
    return dtype


def load_model(args: argparse.Namespace) -> "flowaudio.FlowAudio":
    adapter = {"adapter": args.adapter, "adapter_scale": args.adapter_scale}
    return flowaudio.FlowAudio.from_pretrained(
        args.model, ema=args.ema, device=args.device, dtype=dtype_of(args), **adapter
    )


def warn_of_unused(args: argparse.Namespace, reasons: Mapping[str, str]) -> None:
    """Say which options were given and do nothing. `reasons` says why, for each option that would do nothing here."""
    for option, reason in reasons.items() if os.environ.get("RANK", "0") == "0" else ():
        name = option.removeprefix("--").replace("-", "_")
        if getattr(args, name) != args.default_of(name):
            log.warning("%s does nothing, as %s.", option, reason)


def unused_sampling_options(args: argparse.Namespace) -> dict[str, str]:
    return {"--steps": "the adaptive solver chooses its own"} if args.solver == "adaptive" else {}
