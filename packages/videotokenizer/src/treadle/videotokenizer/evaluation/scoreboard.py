"""Scoring file after file, wherever the reconstructions come from, and adding up those that could be scored."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from treadle.trainloop.cli import is_out_of_memory
from treadle.videotokenizer.evaluation.embedders import Embedder
from treadle.videotokenizer.evaluation.frechet import Gaussian, frechet_distance
from treadle.videotokenizer.evaluation.lpips import LPIPS
from treadle.videotokenizer.evaluation.metrics import Distance, FileScores, mean_scores
from treadle.videotokenizer.input_files import printable
from treadle.videotokenizer.tokens.padding import ClipShape
from treadle.videotokenizer.video import Video, to_tensor

log = logging.getLogger(__name__)

AVERAGING = (
    "psnr: from each file's mean squared error, then the mean over files; "
    "the others: the mean over frames, then over files"
)
_VERSION = 1
_CHUNK_FRAMES = 16
_EMBEDDED_FRAMES = 8  # How many frames an image model gets at once, of each side.
_ENOUGH_EMBEDDINGS = 2048  # FVD is commonly reported on this many clips, and FID on 50,000 images.


@dataclass(frozen=True)
class Measures:
    """The scores that need a network of their own. Each is measured if it is given."""

    perceptual: Distance | None = None
    lpips: LPIPS | None = None
    embedder: Embedder | None = None


@dataclass(frozen=True)
class Framing:
    """The part of each original that is scored, and its size."""

    short_side: int | None = None
    max_frames: int | None = None

    def shape(self, video: Video) -> ClipShape:
        size = (video.height, video.width) if self.short_side is None else video.scaled(self.short_side)
        return ClipShape(min(video.frames, self.max_frames or video.frames), *size)

    def protocol(self) -> dict[str, str]:
        return {
            "resolution": f"short side resized to {self.short_side}, bicubic" if self.short_side else "each file's own",
            "frames": f"the first {self.max_frames} of each file" if self.max_frames else "all",
        }


def read_chunks(video: Video, shape: ClipShape) -> Iterator[Tensor]:
    """Yield a video's first `shape.frames` frames at that size, as (3, frames, height, width) chunks in [-1, 1]."""
    left = shape.frames
    for chunk in video.chunks(min(_CHUNK_FRAMES, left), size=(shape.height, shape.width)):
        yield to_tensor(chunk[:left])
        if (left := left - len(chunk)) <= 0:
            return
    raise ValueError(f"{video.path} is damaged: {left} of its frames could not be decoded.")


class FileTally:
    """All that is measured of one file. It counts in the totals only once it is given to `Scoreboard.add`."""

    def __init__(self, measures: Measures, shape: ClipShape) -> None:
        self.shape = shape
        self.originals, self.reconstructions = Gaussian(), Gaussian()
        self._scores, self._embedder = FileScores(measures.perceptual), measures.embedder
        fits = measures.lpips is not None and min(shape.height, shape.width) >= measures.lpips.min_side
        self._lpips, self._lpips_sum = measures.lpips if fits else None, 0.0
        self._waiting: list[Tensor] = []  # Preprocessed (reconstruction, original) pairs, until they fill a batch.

    def add(self, reconstruction: Tensor, target: Tensor) -> None:
        """Score the next chunk. Both are (3, frames, height, width) in [-1, 1], on the device of the measures."""
        self._scores.add(reconstruction, target)
        if self._lpips is None and self._embedder is None:
            return
        for made, wanted in zip(reconstruction.unbind(1), target.unbind(1), strict=True):
            pair = torch.stack([made.float().clamp(-1, 1), wanted])
            if self._lpips is not None:
                self._lpips_sum += self._lpips(pair[:1], pair[1:]).item()
            if self._embedder is not None:
                self._waiting.append(self._embedder.preprocess(pair))
                if len(self._waiting) >= _EMBEDDED_FRAMES and len(self._waiting) % self._embedder.clip_frames == 0:
                    self._embed_waiting()

    def finish(self) -> dict[str, float]:
        """Embed the last whole clips, and return the file's scores."""
        self._embed_waiting()
        lpips = {} if self._lpips is None else {"lpips": self._lpips_sum / self._scores.frames}
        return self._scores.result() | lpips

    def _embed_waiting(self) -> None:
        if self._embedder is not None and (clips := len(self._waiting) // self._embedder.clip_frames):
            made, wanted = torch.stack(self._waiting[: clips * self._embedder.clip_frames], dim=1)
            self.reconstructions.add(self._embedder(made))
            self.originals.add(self._embedder(wanted))
        self._waiting.clear()


class Scoreboard:
    """The scores of a set of `files` files, and the reasons for which some were skipped."""

    def __init__(self, measures: Measures, files: int) -> None:
        self._measures, self._files = measures, files
        self._scores: list[dict[str, float]] = []
        self._details: dict[str, dict[str, Any]] = {}
        self._skipped: dict[str, str] = {}
        self._originals, self._reconstructions = Gaussian(), Gaussian()

    @contextmanager
    def trying(self, name: str, path: Path) -> Iterator[str]:
        """Yield a label for a file's progress bar. A file that is bad or too large is skipped, unless it is alone."""
        try:
            yield f"{len(self._details) + len(self._skipped) + 1}/{self._files} {printable(name)}"
        except (ValueError, OSError, RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                reason = f"{printable(path)} ran out of memory. Pass --short-side to resize it first."
            elif isinstance(error, RuntimeError) or self._files == 1:
                raise
            else:
                reason = printable(error)
            if self._files == 1:
                raise OSError(reason) from error
            self._skipped[printable(name)] = reason
            log.warning("Skipping a file: %s", reason)

    def add(self, name: str, original: Video, tally: FileTally, **details: float | str) -> None:
        """Count a file whose last chunk has been scored. `details` are listed with it, and not averaged."""
        scores = tally.finish()
        self._originals.merge(tally.originals)
        self._reconstructions.merge(tally.reconstructions)
        self._scores.append(scores)
        row = {**scores, **details, **tally.shape._asdict(), "frames_left_out": original.frames - tally.shape.frames}
        if self._measures.embedder is not None:
            row["embeddings"] = tally.originals.count
        self._details[printable(name)] = row

    def check_not_empty(self) -> None:
        if not self._scores:
            raise ValueError(f"None of the {self._files} files can be scored.")

    def report(self, protocol: dict[str, str], **totals: Any) -> dict[str, Any]:
        """Return the report, with the caller's part of the protocol and its own overall figures."""
        self.check_not_empty()
        report: dict[str, Any] = mean_scores(self._scores)
        protocol = dict(protocol)
        if (lpips := self._measures.lpips) is not None:
            report |= {"lpips": report.get("lpips"), "lpips_network": lpips.network}
            protocol["lpips"] = lpips.description
            if small := sum("lpips" not in scores for scores in self._scores):
                left_out = f"leaves out {self._share(small)} with a side under {lpips.min_side} pixels"
                protocol["lpips"] += f"; it {left_out}"
                log.warning("LPIPS %s.", left_out)
        if (embedder := self._measures.embedder) is not None:
            count = self._originals.count
            distance = frechet_distance(self._originals, self._reconstructions) if count > 1 else None
            report |= {"frechet_distance": distance, "embedder": embedder.name, "embeddings": count}
            protocol |= self._frechet_protocol(embedder)
        files = {"files": self._details, "skipped": self._skipped}
        return {**report, **totals, **files, "protocol": protocol, "version": _VERSION}

    def _frechet_protocol(self, embedder: Embedder) -> dict[str, str]:
        """Describe the Fréchet distance, and warn of what makes it unreliable."""
        count, length = self._originals.count, embedder.clip_frames
        samples = f"{count} of each side, one for each frame"
        if length > 1:
            left_over = sum(file["frames"] % length for file in self._details.values())
            samples = (
                f"{count} of each side, one for each clip of {length} consecutive frames; clips lie end to end from "
                f"each file's start, and {left_over} frames that fill no clip are left out"
            )
        if short := sum(not file["embeddings"] for file in self._details.values()):
            log.warning("The Fréchet distance leaves out %s with under %d frames.", self._share(short), length)
        if count < (enough := max(_ENOUGH_EMBEDDINGS, embedder.width + 1)):
            samples += f"; too few for a steady figure, which takes {enough} or more"
            advice = "It is biased upwards, so compare it only with figures from the same files and settings."
            log.warning(
                "The Fréchet distance has too few embeddings: %d, where it takes %d to be steady. %s",
                *(count, enough, advice if count > 1 else "With under 2 there is none."),
            )
        return {
            "embedder": f"{embedder.name}: {embedder.output}, {embedder.width} wide",
            "embedder_input": str(embedder.preprocess),
            "embeddings": samples,
            "frechet_distance": "between the embeddings of all originals and of all reconstructions; not comparable "
            "with published FID or FVD, which use particular Inception and I3D networks",
        }

    def _share(self, files: int) -> str:
        return f"{files} of {len(self._scores)} files, those"
