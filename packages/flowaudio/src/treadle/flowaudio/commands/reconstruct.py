import argparse
import json
import math

from treadle.flowaudio.commands.options import Subcommands, add_device_options, dtype_of
from treadle.flowaudio.generation.request import MAX_DURATION_S
from treadle.trainloop.cli import path_argument

_EXAMPLE = """\
flowaudio reconstruct guitar.flac -o round_trip.flac --model runs/mine
flowaudio reconstruct guitar.flac -o round_trip.flac --config foley model.codec.sample_rate=44100"""


def add_command(commands: Subcommands) -> None:
    summary = "send a sound through a model's codec and back, to hear the best that the model could do"
    parser = commands.add_parser("reconstruct", help=summary, example=_EXAMPLE)
    parser.set_defaults(handler=_reconstruct)
    add = parser.add_argument
    add("sound", type=path_argument, metavar="SOUND", help="a sound, or a video that has one")
    add(
        "-o",
        "--output",
        type=path_argument,
        required=True,
        metavar="OUT",
        help="the file to write: .wav, .flac, .mp3 or .opus",
    )
    add("--json", action="store_true", help="print the distances as one JSON object")
    add_codec = parser.add_mutually_exclusive_group(required=True).add_argument
    add_codec("--model", metavar="M", help="use this model's codec: a preset, hub id, model folder, run folder or file")
    add_codec(
        "--config", nargs="+", metavar="ARG", help="set the codec as for train: ready configs, YAML files and key=value"
    )
    add_device_options(parser)


def _reconstruct(args: argparse.Namespace) -> None:
    from treadle.flowaudio.evaluation.distances import log_spectral_distance
    from treadle.flowaudio.loading.sources import find_model_config
    from treadle.flowaudio.parts.frozen_parts import FrozenParts
    from treadle.flowaudio.sound.audio import check_sound_suffix, load_at_most, without_clipping
    from treadle.flowaudio.training.config import TrainConfig
    from treadle.trainloop import choose_device

    check_sound_suffix(args.output)
    if args.output.exists() and args.sound.exists() and args.output.samefile(args.sound):
        raise ValueError(f"{args.output} is the input too, and would be lost. Choose another output.")
    config = TrainConfig.from_arguments(*args.config).model if args.config else find_model_config(args.model)
    parts = FrozenParts.from_config(config, device=choose_device(args.device), dtype=dtype_of(args))
    parts.warn_if_changed(config, ["codec"])
    original = without_clipping(load_at_most(args.sound, MAX_DURATION_S, sample_rate=parts.codec.sample_rate))
    result = parts.codec.round_trip(original)
    result.save(args.output)

    before, after = (float(audio.samples.double().square().sum()) for audio in (original, result))
    level_db = 10 * math.log10(after / before) if before and after else None
    distance_db = log_spectral_distance(original.samples, result.samples, result.sample_rate)
    if args.json:
        print(json.dumps({"log_spectral_distance_db": distance_db, "level_change_db": level_db}, indent=2))
    else:
        level = "a silent sound" if level_db is None else f"level {level_db:+.2f} dB"
        print(f"{args.output}: log-spectral distance {distance_db:.2f} dB, {level}")
