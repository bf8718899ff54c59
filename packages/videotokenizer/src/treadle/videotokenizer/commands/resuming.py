"""Telling whether an earlier `encode` has made an output, from the same input and in the same way."""

from argparse import Namespace
from fractions import Fraction
from pathlib import Path

import torch

from treadle.checkpointing import NewerFormatError
from treadle.videotokenizer.commands.file_coder import source_digest
from treadle.videotokenizer.commands.tasks import FileTask
from treadle.videotokenizer.input_files import content_digest, stamp
from treadle.videotokenizer.tokens.coding import CodingOptions
from treadle.videotokenizer.tokens.tensor_files import read_metadata
from treadle.videotokenizer.tokens.token_file import TokenFile

_PRECISIONS = {torch.float32: "fp32", torch.bfloat16: "bf16"}


def origin_of(source: Path, args: Namespace) -> dict[str, str]:
    """Return the metadata that `finished_tokens` needs of a token file, beyond the fields of `TokenFile`."""
    return {
        "source_stamp": stamp(source),
        "source_hash": content_digest(source, whole=True),
        "precision": args.precision,
    }


def finished_tokens(task: FileTask, model: str, options: CodingOptions, args: Namespace) -> TokenFile | None:
    """Return the task's output if it was made from this input. Refuse one of another model or other options."""
    try:
        found = TokenFile.open(task.output)
    except NewerFormatError:
        raise
    except (FileNotFoundError, ValueError):
        return None
    origin = read_metadata(task.output)
    # Release 0.1.0 did not store the precision. Latents show it by their dtype; indices do not.
    precision = origin.get("precision") or _PRECISIONS.get(next(found.chunks(1)).dtype, args.precision)
    if (
        found.fingerprint != model
        or CodingOptions(found.context_frames, found.window, found.tile) != options
        or precision != args.precision
        or (task.source.is_dir() and found.rate != Fraction(args.rate).limit_denominator(1001))
    ):
        raise ValueError(f"{task.output} was made with another model or options. Use another folder, or --overwrite.")
    return found if _has_source(found, origin, task.source) else None


def _has_source(tokens: TokenFile, origin: dict[str, str], source: Path) -> bool:
    if "source_hash" not in origin:  # Release 0.1.0 knew a file by its two ends, and a folder not at all.
        return source.is_file() and tokens.source == source_digest(source)
    return origin.get("source_stamp") == stamp(source) or origin["source_hash"] == content_digest(source, whole=True)
