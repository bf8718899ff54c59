"""What `encode`, `decode` and `reconstruct` do."""

import logging
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

from treadle.checkpointing import NewerFormatError
from treadle.trainloop import Ranks
from treadle.videotokenizer.commands.file_coder import FileCoder, ProgressBar, source_digest
from treadle.videotokenizer.commands.heap import return_large_blocks
from treadle.videotokenizer.commands.shared import load_model
from treadle.videotokenizer.commands.tasks import FileTask, batch_tasks, run_tasks, single_task
from treadle.videotokenizer.kernels.switch import MIN_CHANNELS
from treadle.videotokenizer.loading.model_folder import MODEL_FOLDER_FILES
from treadle.videotokenizer.tokens.coding import CodingOptions
from treadle.videotokenizer.tokens.token_file import TokenFile, fingerprint
from treadle.videotokenizer.video import IMAGE_SUFFIXES, VIDEO_SUFFIXES, Video, find_media, probe

log = logging.getLogger(__name__)

TOKEN_SUFFIX = ".safetensors"
# Ranks meet only at the end of a batch, and their shares can differ by many hours.
_RANK_TIMEOUT_S = 14 * 24 * 3600


def encode(args: Namespace) -> None:
    tasks: FileTask | list[FileTask]
    if args.output.suffix.lower() == TOKEN_SUFFIX:
        tasks = single_task(args.inputs, args.output)
        model_path = Path(args.model).expanduser().resolve()
        if args.output.resolve() in (model_path, *(model_path / name for name in MODEL_FOLDER_FILES)):
            raise ValueError(f"{args.output} is the model itself. Choose another output.")
    elif _names_a_file(args.output) or (args.output.suffix and _is_one_file(args.inputs) and not args.output.is_dir()):
        raise ValueError(f"The output {args.output} must end in {TOKEN_SUFFIX}, or be a folder for a batch.")
    else:
        tasks = batch_tasks(args.inputs, args.output, find_media, lambda name: name + TOKEN_SUFFIX)
    open_video = _opener(args, tasks)
    ranks, coder = _start(args, args.context_frames, args.window)
    model = fingerprint(coder.tokenizer.network)
    resuming = isinstance(tasks, list) and not args.overwrite

    def work(task: FileTask, bar: ProgressBar) -> None:
        if resuming and _is_done(task, model, coder.options):
            log.info("already encoded: %s", task.source)
        else:
            coder.encode(open_video(task.source), task.output, model, bar)

    run_tasks(ranks, tasks, work)


def decode(args: Namespace) -> None:
    tasks: FileTask | list[FileTask]
    if _names_a_file(args.output) or (len(args.inputs) == 1 and not args.inputs[0].is_dir()):
        tasks = single_task(args.inputs, args.output)
        TokenFile.open(tasks.source)  # A bad input is refused before the model is fetched.
    else:
        tasks = batch_tasks(args.inputs, args.output, _find_tokens, lambda name: _video_name(Path(name).stem, args))
    ranks, coder = _start(args)
    model = fingerprint(coder.tokenizer.network)

    def work(task: FileTask, bar: ProgressBar) -> None:
        tokens = TokenFile.open(task.source)
        if tokens.fingerprint != model and not args.allow_other_model:
            raise ValueError(
                f"{task.source} was encoded by another model (fingerprint {tokens.fingerprint[:12]}; {args.model} has "
                f"{model[:12]}). Pass that model, or --allow-other-model if the two share their tokens."
            )
        coder.decode(tokens, task.output, bar, lossless=_lossless(args, task))

    run_tasks(ranks, tasks, work)


def reconstruct(args: Namespace) -> None:
    tasks: FileTask | list[FileTask]
    if _names_a_file(args.output) or _is_one_file(args.inputs):
        tasks = single_task(args.inputs, args.output)
    else:
        tasks = batch_tasks(args.inputs, args.output, find_media, lambda name: _video_name(name, args))
    open_video = _opener(args, tasks)
    ranks, coder = _start(args, args.context_frames, args.window)

    def work(task: FileTask, bar: ProgressBar) -> None:
        video = open_video(task.source)
        coder.reconstruct(video, task.output, bar, side_by_side=args.side_by_side, lossless=_lossless(args, task))

    run_tasks(ranks, tasks, work)


def _opener(args: Namespace, tasks: FileTask | list[FileTask]) -> Callable[[Path], Video]:
    """Return a function that opens an input. A lone one is opened now, to refuse it before a model is fetched."""
    lone = probe(tasks.source, folder_rate=args.rate) if isinstance(tasks, FileTask) else None
    return lambda path: lone or probe(path, folder_rate=args.rate)


def _start(args: Namespace, context_frames: int | None = None, window: int | None = None) -> tuple[Ranks, FileCoder]:
    """Join the ranks and load the model."""
    options = CodingOptions(None if window else context_frames, window, args.tile)
    ranks = Ranks(args.device, timeout_s=_RANK_TIMEOUT_S)
    tokenizer = load_model(args, ranks.device)
    options.check(tokenizer.config)
    # Wide models are left alone: their tuned kernels are fast only while freed memory is reused.
    if ranks.device.type == "cpu" and tokenizer.config.channels < MIN_CHANNELS:
        return_large_blocks()
    if args.compile:
        tokenizer.compile()
    return ranks, FileCoder(tokenizer, options, args.chunk_frames)


def _is_done(task: FileTask, model: str, options: CodingOptions) -> bool:
    """Tell whether an earlier run wrote this output from this input. Refuse one of another model or options."""
    try:
        found = TokenFile.open(task.output)
    except NewerFormatError:
        raise
    except (FileNotFoundError, ValueError):
        return False
    if found.fingerprint != model or CodingOptions(found.context_frames, found.window, found.tile) != options:
        raise ValueError(f"{task.output} was made with another model or options. Use another folder, or --overwrite.")
    return found.source == source_digest(task.source)


def _names_a_file(output: Path) -> bool:
    return output.suffix.lower() in VIDEO_SUFFIXES | IMAGE_SUFFIXES


def _is_one_file(inputs: list[Path]) -> bool:
    """Tell whether the inputs are one media file, and not a folder, a glob or a list."""
    return len(inputs) == 1 and inputs[0].is_file() and find_media(inputs[0]) == inputs


def _find_tokens(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if found := sorted(file for file in path.rglob(f"*{TOKEN_SUFFIX}") if not file.name.startswith(".")):
        return found
    raise ValueError(f"{path} holds no {TOKEN_SUFFIX} files.")


def _video_name(name: str, args: Namespace) -> str:
    """Return a batch output's name: the input's, with the suffix of what is written added if it differs."""
    suffix = Path(name).suffix.lower()
    written = ".png" if suffix in IMAGE_SUFFIXES else ".mkv" if args.lossless else ".mp4"
    return name if suffix == written else name + written


def _lossless(args: Namespace, task: FileTask) -> bool:
    return bool(args.lossless) and task.output.suffix.lower() != ".png"  # PNG is exact without being asked.
