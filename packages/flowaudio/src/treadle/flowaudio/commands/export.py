import argparse
from pathlib import Path

from treadle.flowaudio.commands.options import Subcommands, add_source_options
from treadle.trainloop.cli import path_argument

_EXAMPLE = """\
flowaudio export --model runs/mine -o my-model
flowaudio export --model runs/mine --sigma-rel 0.08 -o my-model
flowaudio export --model large_44k_v2 --adapter runs/lora/adapter.safetensors -o my-model"""


def add_command(commands: Subcommands) -> None:
    summary = "write a model folder that holds its codec and encoders too"
    parser = commands.add_parser("export", help=summary, example=_EXAMPLE)
    parser.set_defaults(handler=_export)
    add_source_options(parser)
    add = parser.add_argument
    add("-o", "--output", type=path_argument, required=True, metavar="FOLDER", help="the model folder to write")
    add(
        "--sigma-rel",
        type=float,
        metavar="X",
        help="build the weight average of this relative width from a run's EMA snapshots",
    )


def _check_output(source: Path, output: Path) -> None:
    from treadle.checkpointing import find_run

    if source.exists():
        own = source.parent if source.name in ("config.json", "model.safetensors") else find_run(source) or source
        if output.resolve() in (own.resolve(), (own / "model").resolve()):
            raise ValueError(f"{output} holds the model itself. Choose another output.")
    if (run := find_run(output)) and (run / "checkpoints").is_dir():
        raise ValueError(f"{output} is a run's, and a model there would be loaded in its place. Choose another output.")


def _export(args: argparse.Namespace) -> None:
    _check_output(path_argument(args.model), args.output)
    if args.sigma_rel is not None and not args.ema:
        raise ValueError("--sigma-rel asks for an average of the weights, and --no-ema for none. Give one of them.")

    from treadle.callbacks import PostHocEMA
    from treadle.checkpointing import read_run_weights
    from treadle.flowaudio.lora import merged_weights, with_adapter
    from treadle.flowaudio.model import FlowAudio
    from treadle.flowaudio.training.config import SNAPSHOTS_FOLDER

    model = FlowAudio.from_pretrained(args.model, ema=args.ema, device="cpu")
    weights = model.network.state_dict()
    if args.sigma_rel is not None:
        run = path_argument(args.model)
        if not (run / SNAPSHOTS_FOLDER).is_dir():
            raise ValueError(f"--sigma-rel needs a run folder with EMA snapshots, and {args.model} has none.")
        # Snapshots hold only what trains, under the keys of the network in training.
        trained = read_run_weights(run, ema=False)
        assert trained is not None  # Raw weights come from a checkpoint or not at all.
        weights = merged_weights({**trained, **PostHocEMA(run / SNAPSHOTS_FOLDER).synthesize(args.sigma_rel)})
    adapted, model.card = with_adapter(weights, model.card, args.adapter, args.adapter_scale)
    model.network.load_state_dict(adapted)
    model.save_pretrained(args.output)
    print(args.output)
