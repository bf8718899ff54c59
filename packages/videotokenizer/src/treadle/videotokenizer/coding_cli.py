"""The options of `encode`, `decode`, `reconstruct` and `export`. Torch is imported only once a command runs."""

from __future__ import annotations

import argparse
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from treadle.videotokenizer.architecture import CONTEXT_FRAMES

if TYPE_CHECKING:
    import torch

    from treadle.videotokenizer.tokenizer import Tokenizer

_MODEL = "--model nvidia/Cosmos-Tokenize1-CV8x8x8-720p"
_MEDIA_HELP = "a video, a still or a folder of frames; for a batch: several files, a folder, a glob or a list file"


def add_commands(commands: argparse._SubParsersAction[Any]) -> None:
    """Add the four commands to the subparsers of a `CommandParser`."""
    encode = _command(
        commands,
        "encode",
        "turn videos or images into token files",
        f"videotokenizer encode clip.mp4 -o clip.safetensors {_MODEL}\n"
        f"torchrun --nproc-per-node 8 --no-python videotokenizer encode videos -o tokens {_MODEL}",
        inputs=_MEDIA_HELP,
        output="a .safetensors file; for a batch, a folder, in which finished files are skipped",
    )
    _add_encoding_options(encode)
    encode.add_argument("--overwrite", action="store_true", help="in a batch, replace finished files too")

    decode = _command(
        commands,
        "decode",
        "turn token files back into videos or images",
        f"videotokenizer decode clip.safetensors -o clip.mp4 {_MODEL}",
        inputs="a token file; for a batch: several, or a folder of them",
        output="a video or image file, or a name without a suffix for a folder of frames; for a batch, a folder",
    )
    decode.add_argument(
        "--allow-other-model",
        action="store_true",
        help="decode tokens that another model made, such as one with the same encoder",
    )

    reconstruct = _command(
        commands,
        "reconstruct",
        "encode and decode a video, keeping its sound",
        f"videotokenizer reconstruct clip.mp4 -o compared.mp4 --side-by-side {_MODEL}",
        inputs=_MEDIA_HELP,
        output="a video or image file, or a name without a suffix for a folder of frames; for a batch, a folder",
    )
    _add_encoding_options(reconstruct)
    reconstruct.add_argument("--side-by-side", action="store_true", help="show the input left of the result")

    for parser in (decode, reconstruct):
        parser.add_argument("--lossless", action="store_true", help="store exact RGB; needs a .mkv output")
    for parser in (encode, decode, reconstruct):
        _add_running_options(parser)
    _add_export(commands)


def add_model_options(parser: argparse.ArgumentParser) -> None:
    """The options that `load_model` reads."""
    _add_source_options(parser)
    parser.add_argument("--device", default="auto", help="auto (the default), cpu, cuda, cuda:N or mps")
    parser.add_argument("--precision", choices=("fp32", "bf16"), default="fp32", help="default: %(default)s")


def load_model(args: argparse.Namespace, device: str | torch.device | None = None) -> Tokenizer:
    from treadle.videotokenizer.tokenizer import Tokenizer

    return Tokenizer.from_pretrained(args.model, ema=args.ema, device=device or args.device, dtype=_dtype(args))


def _dtype(args: argparse.Namespace) -> torch.dtype:
    import torch

    return {"fp32": torch.float32, "bf16": torch.bfloat16}[args.precision]


def _count(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def _rate(text: str) -> float:
    above, _, below = text.partition("/")
    try:
        rate = float(above) / float(below or 1)
    except (ValueError, ZeroDivisionError):
        rate = 0
    if not 0.001 <= rate <= 100_000:
        raise argparse.ArgumentTypeError(f"{text!r} is not a frame rate such as 25, 29.97 or 30000/1001")
    return rate


def _shape(text: str) -> tuple[int, ...]:
    return tuple(_count(part.strip()) for part in text.lower().replace("x", ",").split(","))


def _command(
    commands: argparse._SubParsersAction[Any], name: str, summary: str, example: str, *, inputs: str, output: str
) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(name, help=summary, description=summary, example=example)
    parser.add_argument("inputs", nargs="+", type=_path, metavar="INPUT", help=inputs)
    parser.add_argument("-o", "--output", required=True, type=_path, help=output)
    add_model_options(parser)
    parser.set_defaults(handler=lambda args: getattr(import_module(".coding_commands", __package__), name)(args))
    return parser


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _add_source_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, help="a hub id, a model or run folder, or a weights file")
    parser.add_argument("--no-ema", dest="ema", action="store_false", help="take the raw weights, not their average")


def _add_encoding_options(parser: argparse.ArgumentParser) -> None:
    past = parser.add_mutually_exclusive_group()
    past.add_argument(
        "--context-frames",
        type=_count,
        default=CONTEXT_FRAMES,
        metavar="N",
        help="how far back attention looks (default: %(default)s)",
    )
    past.add_argument(
        "--window", type=_count, metavar="N", help="code windows of N frames apart; NVIDIA's tools use 17"
    )
    parser.add_argument("--rate", type=_rate, default=25, help="frames a second of a folder of frames (default: 25)")


def _add_running_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tile", type=_count, metavar="PIXELS", help="code large frames as blended tiles of this side")
    parser.add_argument(
        "--chunk-frames",
        type=_count,
        default=8,
        metavar="N",
        help="frames per pass: fewer take less memory, for the same result (default: %(default)s)",
    )
    parser.add_argument("--compile", action="store_true", help="use torch.compile; meant for long jobs on a GPU")


def _add_export(commands: argparse._SubParsersAction[Any]) -> None:
    summary = "write a model folder, and programs that run with torch alone"
    example = "videotokenizer export --model runs/default -o exported --shape 1,3,17,256,256"
    parser = commands.add_parser("export", help=summary, description=summary, example=example)
    _add_source_options(parser)
    parser.add_argument("-o", "--output", required=True, type=_path, help="a new folder, or an earlier export")
    formats = ("folder", "pt2", "jit")
    parser.add_argument("--formats", nargs="+", choices=formats, default=formats, help="default: all")
    parser.add_argument("--shape", type=_shape, help="the programs' input (default: 1,3,17,256,256 or 1,3,256,256)")
    parser.add_argument("--device", default="cpu", help="where the programs run (default: %(default)s)")
    parser.add_argument("--precision", choices=("fp32", "bf16"), default="fp32", help="default: %(default)s")
    parser.add_argument("--no-strict", dest="strict", action="store_false", help="trace with strict=False")
    parser.set_defaults(handler=_export)


def _export(args: argparse.Namespace) -> None:
    source = _path(args.model)
    if source.exists() and source.resolve().is_relative_to(args.output.resolve()):
        raise ValueError(f"An export replaces {args.output}, which holds the model itself. Choose another output.")
    from treadle.videotokenizer.export import export

    options = {name: getattr(args, name) for name in ("formats", "shape", "device", "strict")}
    export(load_model(args, "cpu"), args.output, dtype=_dtype(args), **options)
    print(args.output)
