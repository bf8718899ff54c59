"""One file through a tokenizer, in flat memory. Reading and writing overlap the network's work, on threads."""

import hashlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from treadle.videotokenizer.tokenizer import Tokenizer
from treadle.videotokenizer.tokens.chunks import regroup
from treadle.videotokenizer.tokens.options import CodingOptions
from treadle.videotokenizer.tokens.padding import ClipShape, token_shape
from treadle.videotokenizer.tokens.token_file import TokenFile, write_tokens
from treadle.videotokenizer.video import Video, VideoWriter, to_frames, to_tensor

Frames = NDArray[np.uint8]
_DIGEST_BYTES = 1 << 16


@dataclass
class FileCoder:
    """Codes files with one model and one set of options.

    Attributes:
        chunk_frames: Frames per pass, which is rounded up to whole latent frames.
        report: Is told the frames done and the frames in all, after each chunk.
    """

    tokenizer: Tokenizer
    options: CodingOptions
    chunk_frames: int
    report: Callable[[int, int], None]

    def header(self, video: Video, path: Path, fingerprint: str) -> TokenFile:
        """What the token file of `video` will record."""
        steady = np.allclose(video.times_s, np.arange(video.frames) / float(video.rate), rtol=0, atol=1e-3)
        return TokenFile(
            path=path,
            fingerprint=fingerprint,
            frames=video.frames,
            height=video.height,
            width=video.width,
            rate=video.rate,
            pixel_aspect=video.pixel_aspect,
            times_s=None if steady else video.times_s.tolist(),
            source=source_digest(video.path),
            **vars(self.options),
        )

    def encode(self, video: Video, header: TokenFile) -> None:
        pixels = _tensors(self._reported(self._read(video), video.frames))
        write_tokens(header, self.tokenizer.encode_stream(pixels, **vars(self.options)))

    def decode(self, tokens: TokenFile, output: Path, *, lossless: bool) -> None:
        shape = ClipShape(tokens.frames, tokens.height, tokens.width)
        expected = token_shape(self.tokenizer.config, shape, tokens.window)
        if tokens.shape[1:] != expected:
            raise ValueError(
                f"{tokens.path} holds tokens of shape {tokens.shape[1:]}, "
                f"but this model codes a clip of {tuple(shape)} as {expected}."
            )
        # The first pass takes the frame that is coded alone as well, as it does in encoding.
        chunks = regroup(tokens.chunks(self._latent_step), first=1 + self._latent_step, step=self._latent_step)
        pixels = self.tokenizer.decode_stream(
            chunks, shape=shape, context_frames=tokens.context_frames, window=tokens.window, tile=self.options.tile
        )
        writer = VideoWriter(
            output, rate=tokens.rate, times_s=tokens.times_s, pixel_aspect=tokens.pixel_aspect, lossless=lossless
        )
        _write_behind(writer, self._reported(_frames(pixels), tokens.frames))

    def reconstruct(self, video: Video, output: Path, *, side_by_side: bool, lossless: bool) -> None:
        originals: deque[Frames] = deque()

        def remember(frames: Frames) -> Frames:
            originals.extend(frames if side_by_side else ())
            return frames

        def compose(frames: Frames) -> Frames:
            return np.concatenate([[originals.popleft() for _ in frames], frames], axis=2) if side_by_side else frames

        shape = ClipShape(video.frames, video.height, video.width)
        tokens = self.tokenizer.encode_stream(_tensors(map(remember, self._read(video))), **vars(self.options))
        pixels = self.tokenizer.decode_stream(tokens, shape=shape, **vars(self.options))
        writer = VideoWriter(
            output,
            rate=video.rate,
            times_s=video.times_s,
            pixel_aspect=video.pixel_aspect,
            sound_from=video,
            lossless=lossless,
        )
        _write_behind(writer, map(compose, self._reported(_frames(pixels), video.frames)))

    @property
    def _latent_step(self) -> int:
        return -(-self.chunk_frames // self.tokenizer.config.frames_per_token)

    def _read(self, video: Video) -> Iterator[Frames]:
        """The video in the chunks that the encoder takes, each read while the one before is coded."""
        step = self._latent_step * self.tokenizer.config.frames_per_token
        pictures, count = video.chunks(1), 0

        def take(frames: int) -> Frames | None:
            return np.concatenate(taken) if (taken := list(islice(pictures, frames))) else None

        with ThreadPoolExecutor(1) as thread:
            coming = thread.submit(take, 1 + step)
            while (chunk := coming.result()) is not None:
                coming = thread.submit(take, step)
                if (count := count + len(chunk)) > video.frames:
                    break
                yield chunk
        if count != video.frames:
            raise ValueError(f"{video.path} is damaged: it stores {video.frames} frames, but {count} were decoded.")

    def _reported(self, chunks: Iterable[Frames], total: int) -> Iterator[Frames]:
        done = 0
        self.report(done, total)
        for chunk in chunks:
            yield chunk
            self.report(done := done + len(chunk), total)
            del chunk  # It would stay while the next is made.


def _tensors(chunks: Iterable[Frames]) -> Iterator[Tensor]:
    """Chunks wait as bytes, and become floats, four times the size, only for their own pass."""
    return (to_tensor(frames)[None] for frames in chunks)


def _frames(chunks: Iterable[Tensor]) -> Iterator[Frames]:
    return map(lambda pixels: to_frames(pixels[0]), chunks)  # noqa: C417 - a generator would keep the last chunk


def _write_behind(writer: VideoWriter, chunks: Iterable[Frames]) -> None:
    """Write each chunk while the next is computed."""
    with writer, ThreadPoolExecutor(1) as thread:
        writing: Future[None] | None = None
        for chunk in chunks:
            if writing:
                writing.result()
            writing = thread.submit(writer.write, chunk)
            del chunk  # It goes as soon as it is written.
        if writing:
            writing.result()


def source_digest(path: Path) -> str:
    """A quick digest of a file's length and its two ends. Unlike a date, it survives copying. A folder has none."""
    if not path.is_file():
        return ""
    size = path.stat().st_size
    with path.open("rb") as file:
        head = file.read(_DIGEST_BYTES)
        file.seek(max(0, size - _DIGEST_BYTES))
        return hashlib.sha256(f"{size}:".encode() + head + file.read()).hexdigest()[:16]
