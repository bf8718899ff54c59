"""Scoring a tokenizer on whole files, streamed so that memory is flat in their length."""

from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from treadle.callbacks import progress_bar
from treadle.videotokenizer.evaluation.metrics import TokenStats
from treadle.videotokenizer.evaluation.scoreboard import (
    AVERAGING,
    FileTally,
    Framing,
    Measures,
    Scoreboard,
    read_chunks,
)
from treadle.videotokenizer.networks.config import CONTEXT_FRAMES
from treadle.videotokenizer.tokenizer import Tokenizer
from treadle.videotokenizer.tokens.coding import CodingOptions, encode_chunks
from treadle.videotokenizer.video import Video, probe


def evaluate(
    tokenizer: Tokenizer,
    files: Mapping[str, Path],
    *,
    framing: Framing | None = None,
    measures: Measures | None = None,
    window: int | None = None,
) -> dict[str, Any]:
    """Return the overall scores, each file's under `files`, and the `protocol` behind them, as JSON values.

    A file that cannot be read, or is too large for the memory, is named in a warning and listed under `skipped`.
    """
    framing, measures, codes = framing or Framing(), measures or Measures(), tokenizer.config.vocabulary_size
    board, total = Scoreboard(measures, len(files)), TokenStats()
    tokenizer.encode_stream([], window=window)  # Checks the window now, so that no file is blamed for it.
    for name, path in files.items():
        with board.trying(name, path) as label:
            video = probe(path)
            tally = FileTally(measures, framing.shape(video))
            tokens = _score(tokenizer, video, tally, window, label)
            board.add(name, video, tally, **(tokens.codebook(codes) if codes else {}))
            total.merge(tokens)
    board.check_not_empty()
    mean, std = total.mean_and_std()
    use = total.codebook(codes) if codes else {}
    return board.report(_protocol(tokenizer, framing, window), **use, latent_mean=mean, latent_std=std)


@torch.no_grad()
def _score(tokenizer: Tokenizer, video: Video, tally: FileTally, window: int | None, label: str) -> TokenStats:
    network, options, stats = tokenizer.network, CodingOptions(CONTEXT_FRAMES, window), TokenStats()
    waiting: deque[Tensor] = deque()  # Frames that have gone in and not yet come out.

    def pixels() -> Iterator[Tensor]:
        for clip in read_chunks(video, tally.shape):
            waiting.extend(clip.unbind(1))
            yield clip[None].to(next(network.parameters()))

    def tokens() -> Iterator[Tensor]:
        # `encode_stream` would not show the latents from before a quantizer.
        for latents in encode_chunks(network, pixels(), options):
            stats.add_latents(latents)
            chunk = network._to_tokens(latents)
            if network.config.is_discrete:
                stats.add_indices(chunk)
            yield chunk

    with progress_bar(label, tally.shape.frames) as advance:
        for made in tokenizer.decode_stream(tokens(), shape=tally.shape, window=window):
            target = torch.stack([waiting.popleft() for _ in range(made.shape[2])], dim=1)
            tally.add(made[0], target.to(made.device))
            advance(made.shape[2])
    return stats


def _protocol(tokenizer: Tokenizer, framing: Framing, window: int | None) -> dict[str, str]:
    streamed = "none: one stream per file"
    if tokenizer.network._attends_over_time:
        streamed += f", with attention over the last {CONTEXT_FRAMES} frames"
    no_window = streamed if tokenizer.config.is_video else "1 frame"
    return {
        "pixel_range": "RGB in [0, 1] (peak 1); reconstructions are clamped, and not rounded to 8 bits",
        **framing.protocol(),
        "window": f"{window} frames, each coded alone" if window else no_window,
        "averaging": f"{AVERAGING}; codebook and latent figures: over all tokens",
        "precision": str(next(tokenizer.parameters()).dtype).removeprefix("torch."),
    }
