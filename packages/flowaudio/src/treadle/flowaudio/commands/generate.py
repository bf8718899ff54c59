import argparse
import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING

from treadle import flowaudio
from treadle.flowaudio.commands.list_file import COLUMNS, RequestedSound, read_list_file
from treadle.flowaudio.commands.options import (
    Subcommands,
    add_model_options,
    add_sampling_options,
    load_model,
    unused_sampling_options,
    warn_of_unused,
)
from treadle.flowaudio.generation.request import MAX_DURATION_S, GenerationRequest, check_seed
from treadle.flowaudio.memory import naming_out_of_memory
from treadle.trainloop.cli import path_argument

if TYPE_CHECKING:
    from treadle.videotokenizer.video import Video

log = logging.getLogger(__name__)
_SOUND_SUFFIXES = (".wav", ".flac", ".mp3", ".opus")
_VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm")
_MAX_VARIATIONS = 1000
_OPTIONS_BY_COLUMN = {  # The options that fill a list's empty cells.
    "prompt": ["--prompt", "--prompt-at"],
    "negative_prompt": ["--negative-prompt"],
    "duration": ["--duration"],
    "seed": ["--seed"],
}
_EXAMPLE = """\
flowaudio generate --video clip.mp4 --prompt "rain on a tin roof" -o rainy.mp4 --model large_44k_v2
flowaudio generate --prompt "a snare drum" --duration 4 --variations 3 -o snare.flac --model runs/drums
flowaudio generate --video rainy.mp4 --span 2 3.5 --prompt thunder -o stormy.mp4 --model large_44k_v2"""


def add_command(commands: Subcommands) -> None:
    parser = commands.add_parser("generate", help="make sound for a video, a prompt or both", example=_EXAMPLE)
    parser.set_defaults(handler=_generate)

    add = parser.add_argument_group("what to make").add_argument
    add("--video", type=path_argument, help="a video, a folder of frames or a still image")
    add("--prompt", help="a description of the sound")
    add(
        "--prompt-at",
        nargs=2,
        action="append",
        default=[],
        metavar=("S", "PROMPT"),
        help="change to this prompt at second S; may be repeated",
    )
    add("--negative-prompt", default="", metavar="PROMPT", help="what guidance steers away from")
    add(
        "--duration",
        type=float,
        metavar="S",
        help="the sound's length in seconds (default: the video's, or that of the model's training clips)",
    )
    add("--variations", type=int, default=1, metavar="N", help="make N sounds from consecutive seeds, as OUT-seedK")
    add(
        "--span",
        nargs=2,
        type=float,
        metavar=("START", "END"),
        help="regenerate only these seconds of an existing sound",
    )
    add("--audio", type=path_argument, help="the existing sound for --span (default: the video's)")
    add(
        "--list",
        type=path_argument,
        metavar="FILE",
        help=f"make a sound for each row of a table with the columns {', '.join(COLUMNS)}",
    )

    add = parser.add_argument_group("output").add_argument
    suffixes = " ".join(_SOUND_SUFFIXES + _VIDEO_SUFFIXES)
    add(
        "-o",
        "--output",
        type=path_argument,
        required=True,
        metavar="OUT",
        help=f"the file to write: {suffixes}; with --list, a folder",
    )
    add("--mix", action="store_true", help="add to the video's own sound instead of replacing it")
    add("--spectrogram", action="store_true", help="also write a spectrogram, as OUT.png")

    add = add_model_options(parser).add_argument
    add("--compile", action="store_true", help="compile the network, and on CUDA replay it as a graph")

    add = add_sampling_options(parser).add_argument
    add(
        "--window",
        type=float,
        metavar="S",
        help="seconds generated at a time (default: the length of the model's training clips)",
    )
    add(
        "--overlap",
        type=float,
        metavar="S",
        help="seconds that consecutive windows share (default: a quarter of a window)",
    )


def _generate(args: argparse.Namespace) -> None:
    requested = _requested_sounds(args)
    videos = _check_files(requested, args)

    from treadle.flowaudio.flow_matching import check_solver
    from treadle.flowaudio.generation.generate import Generation
    from treadle.flowaudio.networks.flow import compiled_velocity

    check_solver(args.solver, args.steps)
    old = _old_sound(args) if args.span else None
    model = load_model(args)
    warn_of_unused(args, _unused_options(args, requested, videos))
    compiled = compiled_velocity(model.network) if args.compile else None
    longest_s = 0.0
    for number, wanted in enumerate(requested, 1):
        if len(requested) > 1:
            log.info("%d of %d: %s", number, len(requested), wanted.output)
        outputs = _files_by_seed(wanted, args.variations)
        with naming_out_of_memory(wanted.output, "--frame-batch, --window or --variations"):
            generation = Generation(model.config, model.network, model.parts, compiled, wanted.request)
            if old is None:
                sounds = generation.generate(list(outputs))
            else:
                sounds = generation.regenerate(old, args.span[0], args.span[1], list(outputs))
            for audio, path in zip(sounds, outputs.values(), strict=True):
                _write(audio, path, wanted, args)
                longest_s = max(longest_s, audio.duration_s)
    if old is None and not generation.takes_several_windows(longest_s):
        options = ["--overlap", "--window"] if longest_s <= model.config.duration_s else ["--overlap"]
        warn_of_unused(args, dict.fromkeys(options, "the sound fits into one window"))


def _unused_options(args: argparse.Namespace, requested: list[RequestedSound], videos: list["Video"]) -> dict[str, str]:
    """Return why each option would do nothing for these sounds."""
    reasons = unused_sampling_options(args)
    if args.guidance == 1:
        reasons["--negative-prompt"] = "--guidance is 1"
    if args.guidance == 0:
        reasons |= dict.fromkeys(_OPTIONS_BY_COLUMN["prompt"], "--guidance is 0")
    if not any(video.frames > 1 for video in videos):
        reasons["--frame-batch"] = "there is no video of several frames"
    if not any(video.has_sound for video in videos):
        reasons["--mix"] = "there is no video with sound"
    for column, options in _OPTIONS_BY_COLUMN.items():
        if all(column in wanted.own_columns for wanted in requested):
            reasons |= dict.fromkeys(options, f"every row has its own {column}")
    return reasons


def _old_sound(args: argparse.Namespace) -> "flowaudio.Audio":
    """Read the sound for --span, padded to the video's length: a shorter sound would cut the picture off."""
    import torch.nn.functional as F

    from treadle.flowaudio.sound.audio import load_at_most
    from treadle.videotokenizer.video import probe

    path = args.audio or args.video
    with naming_out_of_memory(path, "its length"):
        samples, rate = load_at_most(path, MAX_DURATION_S, mono=False)
        short = round(probe(args.video).duration_s * rate) - samples.shape[-1] if args.video else 0
        return flowaudio.Audio(F.pad(samples, (0, max(0, short))), rate)


def _requested_sounds(args: argparse.Namespace) -> list[RequestedSound]:
    if not 1 <= args.variations <= _MAX_VARIATIONS:
        raise ValueError(f"--variations must be from 1 to {_MAX_VARIATIONS}, not {args.variations}.")
    if args.list and (args.video or args.span):
        raise ValueError("--list takes its videos from its rows, so it goes with neither --video nor --span.")
    if not (args.list or args.video or args.prompt is not None or args.prompt_at or args.span):
        raise ValueError("Say what to make: give --video, --prompt or both, or --list.")
    if args.audio and not args.span:
        raise ValueError("--audio needs --span START END, which says what part of it to regenerate.")
    if args.span and not (args.audio or args.video):
        raise ValueError("--span regenerates a part of a sound: give --audio, or a --video that has sound.")
    if args.span and args.mix and not args.audio:
        raise ValueError("--span already keeps the rest of the video's sound; --mix would double it.")
    prompts = {} if args.prompt is None else {0.0: args.prompt}
    for time, text in args.prompt_at:
        try:
            time_s = float(time)
        except ValueError:
            raise ValueError(f"--prompt-at takes seconds and then a prompt, and {time!r} is not a number.") from None
        if prompts.setdefault(time_s, text) != text:
            raise ValueError(f"Two prompts start at {time_s:g} s.")
    request = GenerationRequest(
        video=args.video,
        prompt=prompts,
        negative_prompt=args.negative_prompt,
        duration_s=args.duration,
        guidance=args.guidance,
        steps=args.steps,
        solver=args.solver,
        fast=args.fast,
        window_s=args.window,
        overlap_s=args.overlap,
        frame_batch=args.frame_batch,
        progress=True,
    )
    wanted = RequestedSound(request, args.seed, args.output)
    return read_list_file(args.list, wanted) if args.list else [wanted]


def _files_by_seed(wanted: RequestedSound, variations: int) -> dict[int, Path]:
    """Return the file to write for each seed."""
    if variations == 1:
        return {wanted.seed: wanted.output}
    seeds = range(wanted.seed, wanted.seed + variations)
    return {seed: wanted.output.with_stem(f"{wanted.output.stem}-seed{seed}") for seed in seeds}


def _check_files(requested: list[RequestedSound], args: argparse.Namespace) -> list["Video"]:
    """Refuse outputs that cannot be written or would overwrite an input, before any work. Return the videos."""
    from treadle.videotokenizer.video import check_add_sound, probe

    sources = {Path(path) for path in (args.audio, *(wanted.request.video for wanted in requested)) if path}
    frames = (frame for source in sources if source.is_dir() for frame in source.glob("*.png") if args.spectrogram)
    inputs = {_file_id(path) for path in (*sources, *frames) if path.exists()}
    written, videos = set(), []
    for wanted in requested:
        suffix, video = wanted.output.suffix.lower(), probe(wanted.request.video) if wanted.request.video else None
        videos += [video] if video else []
        if suffix not in _SOUND_SUFFIXES + _VIDEO_SUFFIXES:
            choices = ", ".join(_SOUND_SUFFIXES + _VIDEO_SUFFIXES)
            raise ValueError(f"Cannot tell what to write as {wanted.output}. End its name with one of {choices}.")
        if suffix in _VIDEO_SUFFIXES:
            if video is None:
                raise ValueError(f"{wanted.output} would be a video, and none was given. Write .flac or .wav instead.")
            check_add_sound(video, wanted.output)
        elif args.mix and video is None and not args.list:
            raise ValueError("--mix needs a --video, whose sound the new one is added to.")
        for seed, output in _files_by_seed(wanted, args.variations).items():
            check_seed(seed)
            for path in (output, output.with_suffix(".png")) if args.spectrogram else (output,):
                if path.exists() and _file_id(path) in inputs:
                    raise ValueError(f"{path} is an input too, and would be lost. Choose another output.")
                if path.resolve() in written:
                    raise ValueError(f"Two rows would both write {path}. Give each an output of its own.")
                _check_writable(path)
                written.add(path.resolve())
    return videos


def _file_id(path: Path) -> tuple[int, int]:
    """Return a file's device and inode, which all its names share. On macOS, clip.mov is a name of clip.MOV."""
    status = path.stat()
    return status.st_dev, status.st_ino


def _check_writable(path: Path) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Name a file to write.")
    parent = next(folder for folder in path.absolute().parents if folder.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise PermissionError(f"Cannot write {path}: {parent} is not a folder that you may write to.")


def _write(audio: "flowaudio.Audio", path: Path, wanted: RequestedSound, args: argparse.Namespace) -> None:
    from treadle.flowaudio.sound.pictures import spectrogram
    from treadle.flowaudio.sound.soundtrack import mixed_with, save_video
    from treadle.videotokenizer.video import VideoWriter, probe

    video = wanted.request.video
    if args.mix and video:
        audio = mixed_with(audio, probe(video))
    if video and path.suffix.lower() in _VIDEO_SUFFIXES:
        save_video(video, audio, path)
    else:
        audio.save(path)
    print(path, flush=True)
    if args.spectrogram:
        with VideoWriter(path.with_suffix(".png")) as writer:
            writer.write(spectrogram(audio)[None])
        print(path.with_suffix(".png"), flush=True)
