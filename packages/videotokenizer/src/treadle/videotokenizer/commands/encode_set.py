"""What `encode` does with the options that make a training set."""

import logging
import os
from argparse import Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path

from treadle.videotokenizer.commands import coding_handlers
from treadle.videotokenizer.commands.idle_flags import warn_of_idle_flags
from treadle.videotokenizer.commands.shared import print_skipped
from treadle.videotokenizer.commands.tasks import batch_tasks
from treadle.videotokenizer.networks.config import NetworkConfig
from treadle.videotokenizer.sets.cutting import Cutting
from treadle.videotokenizer.sets.encoding import ShardEncoder
from treadle.videotokenizer.sets.making import MadeSet, check_folder, make_set
from treadle.videotokenizer.sets.manifest import is_set
from treadle.videotokenizer.sets.plan import MAX_SHARD_CLIPS, Source
from treadle.videotokenizer.tokens.padding import ClipShape, window_has_effect
from treadle.videotokenizer.tokens.token_file import SUFFIX
from treadle.videotokenizer.video import Captions, find_media, note_lines
from treadle.videotokenizer.video.captions.finding import TABLE_NAMES
from treadle.videotokenizer.video.files import LIST_SUFFIXES, MASK

log = logging.getLogger(__name__)

_SET_OPTIONS = ("short_side", "crop", "fps", "clip_frames", "stride", "captions", "shard_clips")
_MAX_WORKERS = 256


def encode(args: Namespace) -> None:
    """Make a set if the options or the output ask for one, and otherwise token files."""
    given = [f"--{name.replace('_', '-')}" for name in _SET_OPTIONS if getattr(args, name) is not None]
    if not given and not is_set(args.output):
        return coding_handlers.encode(args)
    if given and (args.output.suffix.lower() == SUFFIX or coding_handlers.names_a_file(args.output)):
        raise ValueError(f"{given[0]} makes a training set, which is a folder. {args.output} is the name of a file.")
    _check_options(args)
    check_folder(args.output)
    files = _files(args)
    captions = _captions(files, args)
    ranks, coder = coding_handlers.start(args, args.context_frames, args.window)
    encoder = ShardEncoder(
        coder.tokenizer.network,
        coder.options,
        Cutting(args.short_side, args.crop, args.fps, args.clip_frames, args.stride or args.clip_frames),
        workers=args.workers or (1 if ranks.device.type == "cpu" else min(8, os.cpu_count() or 1)),
        batch_size=args.batch_size,
        chunk_frames=args.chunk_frames if "--chunk-frames" in getattr(args, "noted", ()) else None,
    )
    if ranks.is_main:
        _warn_of_padding(encoder.cutting, coder.tokenizer.config)
        for line in note_lines(captions.notes):
            log.warning("%s", line)
    options = {name: getattr(args, name) for name in ("precision", "shard_clips", "overwrite")}
    if made := make_set(files, captions, args.output, encoder, ranks, folder_rate=args.rate, **options):
        warn_of_idle_flags(args, _effective_flags(made.sources, encoder))
        _report(made, args, len(files))
    return None


def _check_options(args: Namespace) -> None:
    if args.stride and not args.clip_frames:
        raise ValueError("--stride is the step from one clip to the next, so it needs --clip-frames.")
    for flag, value, most in (
        ("--shard-clips", args.shard_clips, MAX_SHARD_CLIPS),
        ("--workers", args.workers, _MAX_WORKERS),
    ):
        if value and value > most:
            raise ValueError(f"{flag} is {value}; it takes {most} at most.")


def _files(args: Namespace) -> dict[str, Path]:
    """Return the inputs by their paths below their common folder. The loss masks of training are left out."""
    tasks = batch_tasks(args.inputs, args.output, find_media, lambda name: name)
    named = {task.output.relative_to(args.output).as_posix(): task.source for task in tasks}
    if files := {name: path for name, path in named.items() if not path.stem.lower().endswith(MASK)}:
        return files
    raise ValueError("The inputs are masks only.")


def _captions(files: Mapping[str, Path], args: Namespace) -> Captions:
    """Read the captions of the files, from the table that was named or from what lies in their folders."""
    name, path = next(iter(files.items()))
    root = Path(os.path.abspath(path)).parents[name.count("/")]  # noqa: PTH100 - `resolve` would leave the tree
    folders = {root / parent for name in files for parent in Path(name).parents}
    lists = [each.resolve() for each in args.inputs if each.suffix.lower() in LIST_SUFFIXES]
    beside = [
        each.relative_to(root).as_posix()
        for folder in filter(Path.is_dir, folders)
        for each in folder.iterdir()
        if each.name[0] != "." and (each.suffix.lower() == ".txt" or each.name.lower() in TABLE_NAMES)
        if each.resolve() not in lists
    ]
    table = args.captions
    if table is None and lists and TABLE_NAMES.isdisjoint(map(str.lower, beside)):
        table = min((each for each in lists[0].parent.iterdir() if each.name.lower() in TABLE_NAMES), default=None)
    try:
        captions = Captions.from_folder(root, beside, list(files), table)
    except ValueError as error:  # Nobody named a table `metadata`, or one beside a list. It may be about other things.
        others = [name for name in beside if not name.lower().startswith("metadata.")]
        captions = Captions.from_folder(root, others, list(files), args.captions)
        captions.notes["tables that give no captions"].append(str(error))
    if any(captions.by_file.values()):
        captions.notes["files with no caption"] = [name for name in files if not captions.by_file.get(name)]
    elif args.captions:
        raise ValueError(f"{args.captions} has no captions: its rows, or their caption column, are empty.")
    return captions


def _warn_of_padding(cutting: Cutting, config: NetworkConfig) -> None:
    frames, time, space = cutting.clip_frames or 1, config.frames_per_token, config.spatial_compression
    if spare := (frames - 1) % time:
        below = frames - spare
        log.warning(
            "Each clip's last frame is repeated to fill its tokens. --clip-frames %d or %d fits this model.",
            below,
            below + time,
        )
    if any(side % space for side in cutting.crop or ()):
        log.warning(
            "Each clip's edge is repeated to fill its tokens. A --crop in multiples of %d fits this model.", space
        )


def _effective_flags(sources: Sequence[Source], encoder: ShardEncoder) -> list[str]:
    config = encoder.network.config
    shapes = {ClipShape(source.cut.frames, *source.cut.size) for source in sources}
    has_motion = any(shape.frames > 1 for shape in shapes)
    effects = {
        "--chunk-frames": has_motion,
        "--context-frames": has_motion and config.is_video and encoder.network._attends_over_time,
        "--fps": any(source.video.frames > 1 for source in sources),
        "--rate": any(source.video.path.is_dir() for source in sources),
        "--tile": any(max(shape[1:]) > (encoder.options.tile or 0) for shape in shapes),
        "--window": any(window_has_effect(config, shape) for shape in shapes),
    }
    return ["--overwrite", "--workers", "--batch-size", *(flag for flag, has_effect in effects.items() if has_effect)]


def _report(made: MadeSet, args: Namespace, files: int) -> None:
    manifest, sources = made.manifest, made.sources
    notes = {
        "files too short for one clip": [each.name for each in sources if not each.cut.clips],
        "files resized further, to cover the crop": [
            each.name for each in sources if each.cut.enlarged and each.cut.clips
        ],
        "files slower than --fps, whose frames repeat": [
            each.name for each in sources if args.fps and each.video.frames > 1 and each.video.rate < 0.99 * args.fps
        ],
    }
    for line in note_lines(notes):
        log.warning("%s", line)
    if len({(each.cut.frames, each.cut.size) for each in sources if each.cut.clips}) > 1:
        log.warning("The clips differ in shape. For batches of one shape, pass --crop and --clip-frames.")
    clips, dropped = manifest["clips"], manifest["dropped_clips"]
    log.info(
        "Clips in the set: %d. Encoded now: %d. Last clips dropped as too short: %d.", clips, made.new_clips, dropped
    )
    print(args.output)
    print_skipped(manifest["skipped"])
    if manifest["skipped"]:
        raise ValueError(f"{len(manifest['skipped'])} of {files} files failed, as named above. The set has the rest.")
