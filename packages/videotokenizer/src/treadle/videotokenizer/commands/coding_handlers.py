"""What `encode`, `decode` and `reconstruct` do."""

import logging
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

from treadle.trainloop import Ranks
from treadle.videotokenizer.commands.file_coder import FileCoder, ProgressBar, source_digest
from treadle.videotokenizer.commands.idle_flags import warn_of_idle_flags
from treadle.videotokenizer.commands.resuming import finished_tokens, origin_of
from treadle.videotokenizer.commands.shared import load_model
from treadle.videotokenizer.commands.tasks import FileTask, Work, batch_tasks, run_tasks, single_task
from treadle.videotokenizer.heap import return_large_blocks
from treadle.videotokenizer.input_files import printable
from treadle.videotokenizer.loading.model_folder import MODEL_FOLDER_FILES
from treadle.videotokenizer.sets.manifest import is_set
from treadle.videotokenizer.tokens.coding import CodingOptions
from treadle.videotokenizer.tokens.padding import ClipShape, window_has_effect
from treadle.videotokenizer.tokens.token_file import (
    SUFFIX,
    TokenFile,
    find_token_files,
    fingerprint,
    holds_other_tensors,
)
from treadle.videotokenizer.video import IMAGE_SUFFIXES, VIDEO_SUFFIXES, Video, find_media, probe

log = logging.getLogger(__name__)

_WIDE_CHANNELS = 96  # The base width of the narrowest published model.
# Ranks meet only at the end of a batch, and their shares can differ by many hours.
_RANK_TIMEOUT_S = 14 * 24 * 3600


def encode(args: Namespace) -> None:
    tasks: FileTask | list[FileTask]
    if args.output.suffix.lower() == SUFFIX:
        tasks = single_task(args.inputs, args.output)
        model_path = Path(args.model).expanduser().resolve()
        if args.output.resolve() in (model_path, *(model_path / name for name in MODEL_FOLDER_FILES)):
            raise ValueError(f"{args.output} is the model itself. Choose another output.")
    elif names_a_file(args.output) or (args.output.suffix and _is_one_file(args.inputs) and not args.output.is_dir()):
        raise ValueError(f"The output {args.output} must end in {SUFFIX}, or be a folder for a batch.")
    else:
        tasks = batch_tasks(args.inputs, args.output, find_media, lambda name: name + SUFFIX)
    open_video = _opener(args, tasks)
    ranks, coder = start(args, args.context_frames, args.window)
    model = fingerprint(coder.tokenizer.network)
    resuming = isinstance(tasks, list) and not args.overwrite

    def work(task: FileTask, bar: ProgressBar) -> set[str]:
        if resuming and (tokens := finished_tokens(task, model, coder.options, args)):
            log.info("already encoded: %s", printable(task.source))
            return _effective_flags(coder, tokens, task)
        if holds_other_tensors(task.output):
            raise FileExistsError(f"{task.output} holds other tensors than tokens. Choose another output.")
        video = open_video(task.source)
        coder.encode(video, task.output, model, bar, **origin_of(task.source, args))
        return _effective_flags(coder, video, task, overwrite=isinstance(tasks, list))

    _run(args, ranks, tasks, work)


def decode(args: Namespace) -> None:
    if a_set := next(filter(is_set, args.inputs), None):
        raise ValueError(f"{a_set} is a training set. To see a clip, take it from TokenDataset to TokenFile.write.")
    tasks: FileTask | list[FileTask]
    if names_a_file(args.output) or (len(args.inputs) == 1 and not args.inputs[0].is_dir()):
        tasks = single_task(args.inputs, args.output)
        TokenFile.open(tasks.source)  # A bad input is refused before the model is fetched.
    else:
        tasks = batch_tasks(args.inputs, args.output, find_token_files, lambda name: _video_name(Path(name).stem, args))
    ranks, coder = start(args)
    model = fingerprint(coder.tokenizer.network)

    def work(task: FileTask, bar: ProgressBar) -> set[str]:
        tokens = TokenFile.open(task.source)
        if tokens.fingerprint != model and not args.allow_other_model:
            raise ValueError(
                f"{task.source} was encoded by another model (fingerprint {tokens.fingerprint[:12]}; {args.model} has "
                f"{model[:12]}). Pass that model, or --allow-other-model if the two share their tokens."
            )
        _check_original(tokens, task.output, in_batch=isinstance(tasks, list))
        coder.decode(tokens, task.output, bar, lossless=_lossless(args, task))
        return _effective_flags(coder, tokens, task, allow_other_model=tokens.fingerprint != model)

    _run(args, ranks, tasks, work)


def reconstruct(args: Namespace) -> None:
    tasks: FileTask | list[FileTask]
    if names_a_file(args.output) or _is_one_file(args.inputs):
        tasks = single_task(args.inputs, args.output)
    else:
        tasks = batch_tasks(args.inputs, args.output, find_media, lambda name: _video_name(name, args))
    open_video = _opener(args, tasks)
    ranks, coder = start(args, args.context_frames, args.window)

    def work(task: FileTask, bar: ProgressBar) -> set[str]:
        video = open_video(task.source)
        coder.reconstruct(video, task.output, bar, side_by_side=args.side_by_side, lossless=_lossless(args, task))
        return _effective_flags(coder, video, task)

    _run(args, ranks, tasks, work)


def _opener(args: Namespace, tasks: FileTask | list[FileTask]) -> Callable[[Path], Video]:
    """Return a function that opens an input. A lone one is opened now, to refuse it before a model is fetched."""
    lone = probe(tasks.source, folder_rate=args.rate) if isinstance(tasks, FileTask) else None
    return lambda path: lone or probe(path, folder_rate=args.rate)


def start(args: Namespace, context_frames: int | None = None, window: int | None = None) -> tuple[Ranks, FileCoder]:
    """Join the ranks and load the model."""
    options = CodingOptions(None if window else context_frames, window, args.tile)
    ranks = Ranks(args.device, timeout_s=_RANK_TIMEOUT_S)
    tokenizer = load_model(args, ranks.device)
    options.check(tokenizer.config)
    # Wide models are left alone: their tuned kernels are fast only while freed memory is reused.
    if ranks.device.type == "cpu" and getattr(tokenizer.config, "channels", 0) < _WIDE_CHANNELS:
        return_large_blocks()
    if args.compile:
        tokenizer.compile()
    return ranks, FileCoder(tokenizer, options, args.chunk_frames)


def _run(args: Namespace, ranks: Ranks, tasks: FileTask | list[FileTask], work: Work) -> None:
    effective = run_tasks(ranks, tasks, work)
    if ranks.is_main:
        warn_of_idle_flags(args, effective)


def _effective_flags(coder: FileCoder, clip: Video | TokenFile, task: FileTask, **others: bool) -> set[str]:
    """Return the flags that have an effect on this clip. `others` says it for those that only the caller can judge."""
    config, shape = coder.tokenizer.config, ClipShape(clip.frames, clip.height, clip.width)
    effects = {
        "chunk_frames": clip.frames > 1,
        "context_frames": clip.frames > 1 and config.is_video and coder.tokenizer.network._attends_over_time,
        "lossless": task.output.suffix.lower() not in (".png", ""),
        "rate": task.source.is_dir(),
        "tile": max(clip.height, clip.width) > (coder.options.tile or 0),
        "window": window_has_effect(config, shape),
    }
    return {f"--{name.replace('_', '-')}" for name, has_effect in (effects | others).items() if has_effect}


def _check_original(tokens: TokenFile, output: Path, *, in_batch: bool) -> None:
    """Keep a batch, whose outputs the user did not name, from replacing the videos that were encoded."""
    if output.is_file() and source_digest(output) == tokens.source:
        if in_batch:
            raise FileExistsError(
                f"{output} is the original of {tokens.path}, and would be lost. Choose another folder."
            )
        log.warning("%s is the original of these tokens, and is being replaced by their decoding.", output)


def names_a_file(output: Path) -> bool:
    return output.suffix.lower() in VIDEO_SUFFIXES | IMAGE_SUFFIXES


def _is_one_file(inputs: list[Path]) -> bool:
    """Tell whether the inputs are one media file, and not a folder, a glob or a list."""
    return len(inputs) == 1 and inputs[0].is_file() and find_media(inputs[0]) == inputs


def _video_name(name: str, args: Namespace) -> str:
    """Return a batch output's name: the input's, with the suffix of what is written added if it differs."""
    suffix = Path(name).suffix.lower()
    written = ".png" if suffix in IMAGE_SUFFIXES else ".mkv" if args.lossless else ".mp4"
    return name if suffix == written else name + written


def _lossless(args: Namespace, task: FileTask) -> bool:
    return bool(args.lossless) and task.output.suffix.lower() != ".png"  # PNG is exact without being asked.
