import argparse

from treadle.trainloop.cli import count_argument, path_argument
from treadle.videotokenizer.commands.idle_flags import Noted, warn_of_idle_flags
from treadle.videotokenizer.commands.shared import Commands, add_model_options, dtype_of, load_model


def add_command(commands: Commands) -> None:
    summary = "write a model folder, a folder for diffusers, or programs that run with torch alone"
    example = (
        "videotokenizer export --model runs/a -o exported --shape 1,3,17,256,256\n"
        "videotokenizer export --model runs/a -o vae --formats diffusers"
    )
    parser = commands.add_parser("export", help=summary, example=example)
    add_model_options(parser, device="cpu", device_action=Noted)
    parser.add_argument("-o", "--output", required=True, type=path_argument, help="a new folder, or an earlier export")
    formats = ("folder", "pt2", "jit")
    text = (
        "what to write: a model folder, torch.export programs (pt2), TorchScript programs (jit), "
        "or a diffusers VAE in place of the model folder (default: folder pt2 jit)"
    )
    parser.add_argument("--formats", nargs="+", choices=(*formats, "diffusers"), default=formats, help=text)
    text = "the shape of the pixels that the programs take (default: 1,3,17,256,256; for images, 1,3,256,256)"
    parser.add_argument("--shape", action=Noted, type=_shape, help=text)
    text = "pass strict=False to torch.export.export and torch.jit.trace"
    parser.add_argument("--no-strict", dest="strict", action=Noted, nargs=0, const=False, default=True, help=text)
    parser.set_defaults(handler=_export)


def _export(args: argparse.Namespace) -> None:
    source = path_argument(args.model)
    if source.exists() and source.resolve().is_relative_to(args.output.resolve()):
        raise ValueError(f"An export replaces {args.output}, which holds the model itself. Choose another output.")
    from treadle.videotokenizer.export import export

    options = {name: getattr(args, name) for name in ("formats", "shape", "device", "strict")}
    export(load_model(args, "cpu"), args.output, dtype=dtype_of(args), **options)
    if {"pt2", "jit"}.isdisjoint(args.formats):
        warn_of_idle_flags(args, effective=())
    print(args.output)


def _shape(text: str) -> tuple[int, ...]:
    return tuple(count_argument(part.strip()) for part in text.lower().replace("x", ",").split(","))
