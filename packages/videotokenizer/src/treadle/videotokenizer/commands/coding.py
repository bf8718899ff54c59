import argparse
from importlib import import_module
from typing import Any

from treadle.trainloop.cli import count_argument, path_argument
from treadle.videotokenizer.commands.idle_flags import Noted
from treadle.videotokenizer.commands.shared import Commands, add_model_options, add_window_option
from treadle.videotokenizer.networks.config import CONTEXT_FRAMES

_MODEL = "--model nvidia/Cosmos-Tokenize1-CV8x8x8-720p"
_MEDIA_HELP = "a video, a still or a folder of frames; for a batch: several files, a folder, a glob or a list file"
_VIDEO_HELP = "a video or image file, or a name without a suffix for a folder of frames; for a batch, a folder"
_NOTED_SWITCH: dict[str, Any] = {"action": Noted, "nargs": 0, "const": True, "default": False}


def add_commands(commands: Commands) -> None:
    """Add the three commands to the subparsers of a `CommandParser`."""
    encode = _command(
        commands,
        "encode",
        "turn videos or images into token files",
        f"videotokenizer encode clip.mp4 -o clip.safetensors {_MODEL}\n"
        f"torchrun --nproc-per-node 8 -m treadle.videotokenizer encode videos -o tokens {_MODEL}",
        inputs=_MEDIA_HELP,
        output="a .safetensors file; for a batch, a folder, in which finished files are skipped",
    )
    _add_encoding_options(encode)
    encode.add_argument("--overwrite", **_NOTED_SWITCH, help="in a batch, replace finished files too")

    decode = _command(
        commands,
        "decode",
        "turn token files back into videos or images",
        f"videotokenizer decode clip.safetensors -o decoded.mp4 {_MODEL}",
        inputs="a token file; for a batch: several, or a folder of them",
        output=_VIDEO_HELP,
    )
    text = "decode tokens that another model made, such as one with the same encoder"
    decode.add_argument("--allow-other-model", **_NOTED_SWITCH, help=text)

    reconstruct = _command(
        commands,
        "reconstruct",
        "encode and decode a video, keeping its sound",
        f"videotokenizer reconstruct clip.mp4 -o compared.mp4 --side-by-side {_MODEL}",
        inputs=_MEDIA_HELP,
        output=_VIDEO_HELP,
    )
    _add_encoding_options(reconstruct)
    reconstruct.add_argument("--side-by-side", action="store_true", help="show the input left of the result")

    for parser in (decode, reconstruct):
        parser.add_argument("--lossless", **_NOTED_SWITCH, help="store exact RGB; needs a .mkv output")


def _rate(text: str) -> float:
    above, _, below = text.partition("/")
    try:
        rate = float(above) / float(below or 1)
    except (ValueError, ZeroDivisionError):
        rate = 0
    if not 0.001 <= rate <= 100_000:
        raise argparse.ArgumentTypeError(f"{text!r} is not a frame rate such as 25, 29.97 or 30000/1001")
    return rate


def _command(
    commands: Commands, name: str, summary: str, example: str, *, inputs: str, output: str
) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(name, help=summary, example=example)
    parser.add_argument("inputs", nargs="+", type=path_argument, metavar="INPUT", help=inputs)
    parser.add_argument("-o", "--output", required=True, type=path_argument, help=output)
    add_model_options(parser)
    text = "code large frames as blended tiles of this side"
    parser.add_argument("--tile", action=Noted, type=count_argument, metavar="PIXELS", help=text)
    text = "frames per pass: fewer take less memory, for the same result (default: %(default)s)"
    parser.add_argument("--chunk-frames", action=Noted, type=count_argument, default=8, metavar="N", help=text)
    parser.add_argument("--compile", action="store_true", help="use torch.compile; meant for long jobs on a GPU")
    parser.set_defaults(handler=lambda args: getattr(import_module(".coding_handlers", __package__), name)(args))
    return parser


def _add_encoding_options(parser: argparse.ArgumentParser) -> None:
    past = parser.add_mutually_exclusive_group()
    text = "how far back attention looks (default: %(default)s)"
    past.add_argument(
        "--context-frames", action=Noted, type=count_argument, default=CONTEXT_FRAMES, metavar="N", help=text
    )
    add_window_option(past)
    text = "frames a second of a folder of frames (default: 25)"
    parser.add_argument("--rate", action=Noted, type=_rate, default=25, help=text)
