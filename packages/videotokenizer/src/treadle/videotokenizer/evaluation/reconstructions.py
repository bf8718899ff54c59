"""Scoring the files that any model has written against their originals, as `evaluate` scores a tokenizer."""

import logging
from typing import Any

import torch

from treadle.callbacks import progress_bar
from treadle.videotokenizer.evaluation.pairing import Pairing
from treadle.videotokenizer.evaluation.scoreboard import (
    AVERAGING,
    FileTally,
    Framing,
    Measures,
    Scoreboard,
    read_chunks,
)
from treadle.videotokenizer.input_files import printable
from treadle.videotokenizer.tokens.padding import ClipShape
from treadle.videotokenizer.video import Video, probe

log = logging.getLogger(__name__)


@torch.no_grad()
def evaluate_reconstructions(
    pairing: Pairing, device: torch.device, *, framing: Framing, measures: Measures
) -> dict[str, Any]:
    """Return the report of `evaluate` without its figures on tokens, and with the names of the `unpaired` files.

    An original is skipped if its reconstruction is missing, or has another size or number of frames.
    """
    board, unpaired = Scoreboard(measures, len(pairing.originals)), list(map(printable, pairing.unpaired))
    if unpaired:
        log.warning("Reconstructions without an original are not scored: %d, such as %s.", len(unpaired), unpaired[0])
    resized = 0
    for name, path in pairing.originals.items():
        with board.trying(name, path) as label:
            if path not in pairing.reconstructions:
                raise FileNotFoundError(f"{path} has no reconstruction.")
            original, made = probe(path), probe(pairing.reconstructions[path])
            shape = framing.shape(original)
            _check_size(original, made, shape)
            _check_length(original, made, framing)
            tally = FileTally(measures, shape)
            with progress_bar(label, shape.frames) as advance:
                for ours, theirs in zip(read_chunks(made, shape), read_chunks(original, shape), strict=True):
                    tally.add(ours.to(device), theirs.to(device))
                    advance(ours.shape[1])
            board.add(name, original, tally, reconstruction=printable(made.path))
            resized += (made.height, made.width) != (shape.height, shape.width)

    pixels = "RGB in [0, 1] (peak 1); reconstructions are read from files, in 8 bits and with any loss of their codec"
    protocol = {"pixel_range": pixels, **framing.protocol(), "averaging": AVERAGING}
    if resized:
        protocol["resolution"] += f"; {resized} of the reconstructions were made at full size, and resized afterwards"
        log.warning(
            "--short-side resized %d of the reconstructions, which changes their errors. "
            "The scores are not those of a model that codes the resized files, as with --model.",
            resized,
        )
    return board.report(protocol, unpaired=unpaired)


def _check_size(original: Video, made: Video, shape: ClipShape) -> None:
    """A reconstruction must have the size that is scored, or its original's, from which both are then resized."""
    if (made.height, made.width) in ((shape.height, shape.width), (original.height, original.width)):
        return
    sizes = f"{made.path} is {made.width}x{made.height}, but {original.path} is {original.width}x{original.height}"
    if (shape.height, shape.width) != (original.height, original.width):
        sizes += f", and {shape.width}x{shape.height} with --short-side"
    side = min(made.height, made.width)
    fits = original.scaled(side) == (made.height, made.width)
    raise ValueError(f"{sizes}. If the model got resized files, pass --short-side {side}." if fits else f"{sizes}.")


def _check_length(original: Video, made: Video, framing: Framing) -> None:
    """Lengths may differ only past `max_frames`. Even then, frames may have been dropped anywhere, so it warns."""
    if made.frames == original.frames:
        return
    lengths = f"{made.path} has {made.frames} frames, but {original.path} has {original.frames}"
    shorter = min(made.frames, original.frames)
    if framing.max_frames is None or framing.max_frames > shorter:
        raise ValueError(f"{lengths}. If they differ only at the end, pass --max-frames {shorter}.")
    have_rates = original.path.is_file() and made.path.is_file()
    if have_rates and abs(made.rate / original.rate - 1) > 0.01:
        rates = f"at {float(made.rate):.4g} and {float(original.rate):.4g} a second"
        log.warning("%s, %s. The scores are wrong if frames were dropped or repeated.", printable(lengths), rates)
    elif made.frames != framing.max_frames:
        log.warning("%s. The first %d are taken to match.", printable(lengths), framing.max_frames)
