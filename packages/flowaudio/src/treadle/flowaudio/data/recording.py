import math
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.flowaudio.sound.audio import stream_audio

_READ_AHEAD = 1 << 21  # Samples: 48 s at 44.1 kHz. A shorter file is decoded once, however often it is read.


class Recording:
    """The mono sound of a file of any length. Read its stretches in order, since going back decodes from the start."""

    def __init__(self, path: Path, sample_rate: int) -> None:
        self._path, self._sample_rate = path, sample_rate
        self._peak, self._length = torch.zeros(()), 0  # Of all that has been decoded.
        self._is_measured = False
        self._rewind()

    def measure(self) -> tuple[Tensor, int]:
        """Return the largest absolute sample of the whole file, and its number of samples."""
        while not self._is_measured:
            self._read_ahead(keep_from=self._stop)
        return self._peak, self._length

    def read(self, first: int, count: int) -> Tensor:
        """Return `count` samples from `first` on, with zeros past the end."""
        if first < self._stop - len(self._held):
            self._rewind()
        while self._stop < first + count and not (self._is_measured and self._stop >= self._length):
            self._read_ahead(keep_from=first)
        samples = self._held_from(first)[:count]
        return F.pad(samples, (0, count - len(samples)))

    def _rewind(self) -> None:
        self._chunks = stream_audio(self._path, sample_rate=self._sample_rate)
        self._held, self._stop = torch.zeros(0), 0  # The samples in memory, and the position after the last.

    def _held_from(self, position: int) -> Tensor:
        return self._held[len(self._held) - max(0, self._stop - position) :]

    def _read_ahead(self, *, keep_from: int) -> None:
        pieces, goal = [self._held_from(keep_from)], self._stop + _READ_AHEAD
        while self._stop < goal and (chunk := next(self._chunks, None)) is not None:
            pieces.append(chunk.samples)
            self._stop += len(chunk.samples)
        self._held = torch.cat(pieces)
        self._length = max(self._length, self._stop)
        if self._stop < goal:
            self._length, self._is_measured = self._stop, True
        if len(self._held):
            self._peak = torch.maximum(self._peak, torch.linalg.vector_norm(self._held, math.inf))
