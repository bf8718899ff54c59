import argparse
from importlib import import_module
from typing import Any

from treadle.trainloop.cli import count_argument, path_argument
from treadle.videotokenizer.commands.idle_flags import Noted
from treadle.videotokenizer.commands.shared import Commands, add_model_options, add_window_option
from treadle.videotokenizer.networks.config import CONTEXT_FRAMES

_MODEL = "--model nvidia/Cosmos-Tokenize1-CV8x8x8-720p"
_MEDIA_HELP = "a video, an image or a folder of frames; for a batch: several files, a folder, a glob or a list file"
_VIDEO_HELP = "a video or image file, or a name without a suffix for a folder of frames; for a batch, a folder"
_NOTED_SWITCH: dict[str, Any] = {"action": Noted, "nargs": 0, "const": True, "default": False}


def add_commands(commands: Commands) -> None:
    """Add the three commands to the subparsers of a `CommandParser`."""
    encode = _command(
        commands,
        "encode",
        "turn videos or images into token files, or into a training set",
        f"videotokenizer encode clip.mp4 -o clip.safetensors {_MODEL}\n"
        f"videotokenizer encode videos -o set --short-side 256 --crop 256x448 --fps 16 --clip-frames 33 {_MODEL}\n"
        f"torchrun --nproc-per-node 8 -m treadle.videotokenizer encode videos -o tokens {_MODEL}",
        inputs=_MEDIA_HELP,
        output="a .safetensors file; for a batch or a set, a folder, in which finished work is skipped",
    )
    _add_encoding_options(encode)
    encode.add_argument("--overwrite", **_NOTED_SWITCH, help="in a batch or a set, encode everything again")
    _add_set_options(encode)
    encode.set_defaults(handler=lambda args: import_module(".encode_set", __package__).encode(args))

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
    reconstruct.add_argument("--side-by-side", action="store_true", help="put the input to the left of the result")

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


def _crop(text: str) -> tuple[int, int]:
    sides = text.lower().replace("×", "x").replace(",", "x").split("x")
    if len(sides) > 2 or not all(side.strip().isdecimal() and 0 < int(side) < 2**16 for side in sides):
        raise argparse.ArgumentTypeError(f"{text!r} is not HEIGHTxWIDTH, such as 256x448, or a square's side")
    return int(sides[0]), int(sides[-1])


def _command(
    commands: Commands, name: str, summary: str, example: str, *, inputs: str, output: str
) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(name, help=summary, example=example)
    parser.add_argument("inputs", nargs="+", type=path_argument, metavar="INPUT", help=inputs)
    parser.add_argument("-o", "--output", required=True, type=path_argument, help=output)
    add_model_options(parser)
    text = "save memory on large frames by blending square tiles of this size; it changes the result"
    parser.add_argument("--tile", action=Noted, type=count_argument, metavar="PIXELS", help=text)
    text = (
        "how many frames go through the model at a time; fewer use less memory and give the same result "
        "(default: %(default)s; for a set, chosen by the frame size)"
    )
    parser.add_argument("--chunk-frames", action=Noted, type=count_argument, default=8, metavar="N", help=text)
    parser.add_argument("--compile", action="store_true", help="use torch.compile; meant for long jobs on a GPU")
    parser.set_defaults(handler=lambda args: getattr(import_module(".coding_handlers", __package__), name)(args))
    return parser


def _add_encoding_options(parser: argparse.ArgumentParser) -> None:
    past = parser.add_mutually_exclusive_group()
    text = "how many frames back a Cosmos model's attention looks (default: %(default)s)"
    past.add_argument(
        "--context-frames", action=Noted, type=count_argument, default=CONTEXT_FRAMES, metavar="N", help=text
    )
    add_window_option(past)
    text = "the frame rate of an input that is a folder of frames (default: 25)"
    parser.add_argument("--rate", action=Noted, type=_rate, default=25, help=text)


def _add_set_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "training sets", "Any of these options makes the output a token set, which TokenDataset reads."
    ).add_argument
    text = "resize each file to this short side (default: the file's own size, with square pixels)"
    add("--short-side", type=count_argument, metavar="PIXELS", help=text)
    text = "crop the centre to this height and width; a smaller picture is enlarged first (default: no crop)"
    add("--crop", type=_crop, metavar="HxW", help=text)
    text = "resample to this frame rate, by dropping or repeating frames (default: keep every frame)"
    add("--fps", action=Noted, type=_rate, help=text)
    text = "cut clips of N frames, and drop a shorter last one (default: each file whole)"
    add("--clip-frames", type=count_argument, metavar="N", help=text)
    text = "the number of frames from one clip's start to the next, after --fps (default: --clip-frames)"
    add("--stride", type=count_argument, metavar="N", help=text)
    text = "a CSV, TSV or JSON table of captions (default: captions.* or metadata.*, or NAME.txt beside each file)"
    add("--captions", type=path_argument, metavar="FILE", help=text)
    text = "the number of clips in a shard, 1024 at most (default: by their size; about 70 of 33x256x448)"
    add("--shard-clips", type=count_argument, metavar="N", help=text)
    add = parser.add_argument_group("a set's speed").add_argument
    text = "the number of threads that decode video (default: 1 for a CPU, up to 8 for a GPU)"
    add("--workers", action=Noted, type=count_argument, metavar="N", help=text)
    text = "how many clips go through the model at a time (default: chosen by their size)"
    add("--batch-size", action=Noted, type=count_argument, metavar="N", help=text)
