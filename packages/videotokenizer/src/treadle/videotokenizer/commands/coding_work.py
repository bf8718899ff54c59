"""What `encode`, `decode` and `reconstruct` do."""

import logging
from argparse import Namespace
from pathlib import Path

from treadle.checkpointing import NewerFormatError
from treadle.trainloop import Ranks
from treadle.videotokenizer.commands.batches import Job, Worker, batch_jobs, single_job
from treadle.videotokenizer.commands.file_coder import FileCoder, source_digest
from treadle.videotokenizer.commands.heap import return_large_blocks
from treadle.videotokenizer.commands.options import load_model
from treadle.videotokenizer.kernels.switch import MIN_CHANNELS
from treadle.videotokenizer.loading.layouts import MODEL_FOLDER_FILES
from treadle.videotokenizer.tokens.options import CodingOptions
from treadle.videotokenizer.tokens.token_file import TokenFile, fingerprint
from treadle.videotokenizer.video import IMAGE_SUFFIXES, VIDEO_SUFFIXES, Video, find_media, probe

logger = logging.getLogger(__name__)

TOKEN_SUFFIX = ".safetensors"
# Ranks meet only at the end of a batch, and their shares can differ by many hours.
_RANK_TIMEOUT_S = 14 * 24 * 3600


def encode(args: Namespace) -> None:
    jobs: Job | list[Job]
    if args.output.suffix.lower() == TOKEN_SUFFIX:
        jobs = single_job(_only_input(args), args.output)
        model_path = Path(args.model).expanduser().resolve()
        if args.output.resolve() in (model_path, *(model_path / name for name in MODEL_FOLDER_FILES)):
            raise ValueError(f"{args.output} is the model itself. Choose another output.")
    elif _names_a_file(args.output) or (args.output.suffix and _is_one_file(args.inputs) and not args.output.is_dir()):
        raise ValueError(f"The output {args.output} must end in {TOKEN_SUFFIX}, or be a folder for a batch.")
    else:
        jobs = batch_jobs(args.inputs, args.output, find_media, lambda name: name + TOKEN_SUFFIX)
    videos = _Videos(args, jobs)
    worker, coder = _start(args, _encoding_options(args))
    model = fingerprint(coder.tokenizer.network)
    resuming = isinstance(jobs, list) and not args.overwrite

    def work(job: Job) -> None:
        if resuming and _is_done(job, model, coder.options):
            logger.info("already encoded: %s", job.source)
        else:
            video = videos[job]
            coder.encode(video, coder.header(video, job.output, model))

    worker.run(jobs, work)


def decode(args: Namespace) -> None:
    jobs: Job | list[Job]
    if _names_a_file(args.output) or (len(args.inputs) == 1 and not args.inputs[0].is_dir()):
        jobs = single_job(_only_input(args), args.output)
        TokenFile.open(jobs.source)  # A bad input is refused before the model is fetched.
    else:
        jobs = batch_jobs(args.inputs, args.output, _find_tokens, lambda name: _playable(Path(name).stem, args))
    worker, coder = _start(args, CodingOptions(tile=args.tile))
    model = fingerprint(coder.tokenizer.network)

    def work(job: Job) -> None:
        tokens = TokenFile.open(job.source)
        if tokens.fingerprint != model and not args.allow_other_model:
            raise ValueError(
                f"{job.source} was encoded by another model (fingerprint {tokens.fingerprint[:12]}; {args.model} has "
                f"{model[:12]}). Pass that model, or --allow-other-model if the two share their tokens."
            )
        coder.decode(tokens, job.output, lossless=_lossless(args, job))

    worker.run(jobs, work)


def reconstruct(args: Namespace) -> None:
    jobs: Job | list[Job]
    if _names_a_file(args.output) or _is_one_file(args.inputs):
        jobs = single_job(_only_input(args), args.output)
    else:
        jobs = batch_jobs(args.inputs, args.output, find_media, lambda name: _playable(name, args))
    videos = _Videos(args, jobs)
    worker, coder = _start(args, _encoding_options(args))

    def work(job: Job) -> None:
        coder.reconstruct(videos[job], job.output, side_by_side=args.side_by_side, lossless=_lossless(args, job))

    worker.run(jobs, work)


class _Videos:
    """Opens each job's video. A lone one is opened at once, to refuse a bad input before a model is fetched."""

    def __init__(self, args: Namespace, jobs: Job | list[Job]) -> None:
        self._rate = args.rate
        self._lone = probe(jobs.source, folder_rate=args.rate) if isinstance(jobs, Job) else None

    def __getitem__(self, job: Job) -> Video:
        return self._lone or probe(job.source, folder_rate=self._rate)


def _start(args: Namespace, options: CodingOptions) -> tuple[Worker, FileCoder]:
    ranks = Ranks(args.device, timeout_s=_RANK_TIMEOUT_S)
    tokenizer = load_model(args, ranks.device)
    options.check(tokenizer.config)
    # Beside a wide model the heap's holes are small, and Winograd's temporaries are fast only while they are reused.
    if ranks.device.type == "cpu" and tokenizer.config.channels < MIN_CHANNELS:
        return_large_blocks()
    if args.compile:
        tokenizer.compile()
    worker = Worker(ranks)
    return worker, FileCoder(tokenizer, options, args.chunk_frames, worker.report)


def _encoding_options(args: Namespace) -> CodingOptions:
    return CodingOptions(None if args.window else args.context_frames, args.window, args.tile)


def _is_done(job: Job, model: str, options: CodingOptions) -> bool:
    """Whether an earlier run wrote this output from this input. Tokens of two kinds are never mixed in silence."""
    try:
        found = TokenFile.open(job.output)
    except NewerFormatError:
        raise
    except (FileNotFoundError, ValueError):
        return False
    if found.fingerprint != model or CodingOptions(found.context_frames, found.window, found.tile) != options:
        raise ValueError(f"{job.output} was made with another model or options. Use another folder, or --overwrite.")
    return found.source == source_digest(job.source)


def _names_a_file(output: Path) -> bool:
    return output.suffix.lower() in VIDEO_SUFFIXES | IMAGE_SUFFIXES


def _is_one_file(inputs: list[Path]) -> bool:
    """Whether the inputs are one media file, and not a folder, a glob or a list."""
    return len(inputs) == 1 and inputs[0].is_file() and find_media(inputs[0]) == inputs


def _only_input(args: Namespace) -> Path:
    if len(args.inputs) > 1:
        raise ValueError(f"{len(args.inputs)} inputs cannot all go to {args.output}. Name a folder as the output.")
    return Path(args.inputs[0])


def _find_tokens(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if found := sorted(file for file in path.rglob(f"*{TOKEN_SUFFIX}") if not file.name.startswith(".")):
        return found
    raise ValueError(f"{path} holds no {TOKEN_SUFFIX} files.")


def _playable(name: str, args: Namespace) -> str:
    """A batch output's name: the input's, with the suffix of what is written added if it differs."""
    suffix = Path(name).suffix.lower()
    written = ".png" if suffix in IMAGE_SUFFIXES else ".mkv" if args.lossless else ".mp4"
    return name if suffix == written else name + written


def _lossless(args: Namespace, job: Job) -> bool:
    """PNG is exact without being asked."""
    return bool(args.lossless) and job.output.suffix.lower() != ".png"
