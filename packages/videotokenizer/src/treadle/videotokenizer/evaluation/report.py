"""Scoring a tokenizer on whole files, streamed so that memory is flat in their length."""

import logging
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from treadle.callbacks import progress_bar
from treadle.trainloop.cli import is_out_of_memory
from treadle.videotokenizer.evaluation.metrics import Distance, FileScores, TokenStats, mean_scores
from treadle.videotokenizer.input_files import printable
from treadle.videotokenizer.networks.config import CONTEXT_FRAMES
from treadle.videotokenizer.tokenizer import Tokenizer
from treadle.videotokenizer.tokens.coding import CodingOptions, encode_chunks
from treadle.videotokenizer.tokens.padding import ClipShape
from treadle.videotokenizer.video import Video, probe, to_tensor

log = logging.getLogger(__name__)

_VERSION = 1
_CHUNK_FRAMES = 16


def evaluate(
    tokenizer: Tokenizer,
    files: Mapping[str, Path],
    *,
    short_side: int | None = None,
    max_frames: int | None = None,
    window: int | None = None,
    perceptual: Distance | None = None,
) -> dict[str, Any]:
    """Return the overall scores, each file's under `files`, and the `protocol` behind them, as JSON values.

    A file that cannot be read, or is too large for the memory, is named in a warning and listed under `skipped`.
    """
    config, total = tokenizer.config, TokenStats()
    scores: dict[str, dict[str, float]] = {}
    details: dict[str, dict[str, Any]] = {}
    skipped: dict[str, str] = {}
    tokenizer.encode_stream([], window=window)  # Checks the window now, so that no file is blamed for it.
    for number, (name, path) in enumerate(zip(map(printable, files), files.values(), strict=True), 1):
        try:
            video = probe(path)
            size = (video.height, video.width) if short_side is None else video.scaled(short_side)
            frames = min(video.frames, max_frames or video.frames)
            label = f"{number}/{len(files)} {name}"
            measured, tokens = _score(tokenizer, video, ClipShape(frames, *size), window, perceptual, label)
        except (ValueError, OSError, RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                skipped[name] = f"{printable(path)} ran out of memory. Pass --short-side to resize it first."
            elif isinstance(error, RuntimeError) or len(files) == 1:
                raise
            else:
                skipped[name] = printable(error)
            if len(files) == 1:
                raise OSError(skipped[name]) from error
            log.warning("Skipping a file: %s", skipped[name])
            continue
        total.merge(tokens)
        scores[name] = measured.result()
        use = tokens.codebook(config.vocabulary_size) if config.vocabulary_size else {}
        details[name] = {**scores[name], **use, "frames": measured.frames, "height": size[0], "width": size[1]}
        details[name]["frames_left_out"] = video.frames - frames
    if not scores:
        raise ValueError(f"None of the {len(files)} files can be scored.")

    report: dict[str, Any] = mean_scores(scores.values())
    if config.vocabulary_size:
        report |= total.codebook(config.vocabulary_size)
    report["latent_mean"], report["latent_std"] = total.mean_and_std()
    protocol = _protocol(tokenizer, short_side, max_frames, window)
    return {**report, "files": details, "skipped": skipped, "protocol": protocol, "version": _VERSION}


@torch.no_grad()
def _score(
    tokenizer: Tokenizer, video: Video, shape: ClipShape, window: int | None, perceptual: Distance | None, label: str
) -> tuple[FileScores, TokenStats]:
    network, options = tokenizer.network, CodingOptions(CONTEXT_FRAMES, window)
    scores, stats = FileScores(perceptual), TokenStats()
    waiting: deque[Tensor] = deque()  # Frames that have gone in and not yet come out.

    def pixels() -> Iterator[Tensor]:
        left = shape.frames
        for chunk in video.chunks(min(_CHUNK_FRAMES, left), size=(shape.height, shape.width)):
            clip = to_tensor(chunk[:left])
            waiting.extend(clip.unbind(1))
            yield clip[None].to(next(network.parameters()))
            if (left := left - clip.shape[1]) == 0:
                return

    def tokens() -> Iterator[Tensor]:
        # `encode_stream` would not show the latents from before a quantizer.
        for latents in encode_chunks(network, pixels(), options):
            stats.add_latents(latents)
            chunk = network.to_tokens(latents)
            if network.config.is_discrete:
                stats.add_indices(chunk)
            yield chunk

    with progress_bar(label, shape.frames) as advance:
        for made in tokenizer.decode_stream(tokens(), shape=shape, window=window):
            target = torch.stack([waiting.popleft() for _ in range(made.shape[2])], dim=1)
            scores.add(made[0], target.to(made.device))
            advance(made.shape[2])
    return scores, stats


def _protocol(
    tokenizer: Tokenizer, short_side: int | None, max_frames: int | None, window: int | None
) -> dict[str, str]:
    streamed = f"none: one stream per file, with attention over the last {CONTEXT_FRAMES} frames"
    no_window = streamed if tokenizer.config.is_video else "1 frame"
    return {
        "pixel_range": "RGB in [0, 1] (peak 1); reconstructions are clamped, and not rounded to 8 bits",
        "resolution": f"short side resized to {short_side}, bicubic" if short_side else "each file's own",
        "frames": f"the first {max_frames} of each file" if max_frames else "all",
        "window": f"{window} frames, each coded alone" if window else no_window,
        "averaging": "psnr: from each file's mean squared error, then the mean over files; "
        "the others: the mean over frames, then over files; codebook and latent figures: over all tokens",
        "precision": str(next(tokenizer.parameters()).dtype).removeprefix("torch."),
    }
