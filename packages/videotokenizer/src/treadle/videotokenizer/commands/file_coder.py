"""Taking one file through a tokenizer in flat memory. Threads read and write while the network works."""

import hashlib
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from treadle.videotokenizer.tokenizer import Tokenizer
from treadle.videotokenizer.tokens.chunks import regroup
from treadle.videotokenizer.tokens.coding import CodingOptions
from treadle.videotokenizer.tokens.padding import ClipShape, token_shape
from treadle.videotokenizer.tokens.token_file import TokenFile, write_tokens
from treadle.videotokenizer.video import Video, VideoWriter, to_frames, to_tensor
from treadle.videotokenizer.video.decoding import Pixels

# A function that opens a bar for a number of frames. The bar is a function that counts frames as done.
ProgressBar = Callable[[int], AbstractContextManager[Callable[[int], None]]]
_DIGEST_BYTES = 1 << 16


class FileCoder:
    """Codes files with one model and one set of options, `chunk_frames` at a time, rounded up to whole tokens."""

    def __init__(self, tokenizer: Tokenizer, options: CodingOptions, chunk_frames: int) -> None:
        self.tokenizer, self.options = tokenizer, options
        self._latent_frames = math.ceil(chunk_frames / tokenizer.config.frames_per_token)

    def encode(self, video: Video, output: Path, fingerprint: str, bar: ProgressBar, **origin: str) -> None:
        steady = np.allclose(video.times_s, np.arange(video.frames) / float(video.rate), rtol=0, atol=1e-3)
        header = TokenFile(
            path=output,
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
        with bar(video.frames) as advance:
            chunks = self._read(video, lambda frames: advance(len(frames)))
            write_tokens(header, self.tokenizer.encode_stream(chunks, **vars(self.options)), origin)

    def decode(self, tokens: TokenFile, output: Path, bar: ProgressBar, *, lossless: bool) -> None:
        shape = ClipShape(tokens.frames, tokens.height, tokens.width)
        expected = token_shape(self.tokenizer.config, shape, tokens.window)
        if tokens.shape[1:] != expected:
            raise ValueError(
                f"{tokens.path} holds tokens of shape {tokens.shape[1:]}, "
                f"but this model codes a clip of {tuple(shape)} as {expected}."
            )
        # The first pass takes the frame that is coded alone as well, as it does in encoding.
        chunks = regroup(tokens.chunks(self._latent_frames), first=1 + self._latent_frames, step=self._latent_frames)
        pixels = self.tokenizer.decode_stream(
            chunks, shape=shape, context_frames=tokens.context_frames, window=tokens.window, tile=self.options.tile
        )
        _write(tokens, output, map(_to_rgb, pixels), bar, lossless=lossless)

    def reconstruct(self, video: Video, output: Path, bar: ProgressBar, *, side_by_side: bool, lossless: bool) -> None:
        originals: deque[Pixels] = deque()

        def compose(pixels: Tensor) -> Pixels:
            frames = _to_rgb(pixels)
            return np.concatenate([[originals.popleft() for _ in frames], frames], axis=2) if side_by_side else frames

        chunks = self._read(video, lambda frames: originals.extend(frames if side_by_side else ()))
        tokens = self.tokenizer.encode_stream(chunks, **vars(self.options))
        shape = (video.frames, video.height, video.width)
        pixels = self.tokenizer.decode_stream(tokens, shape=shape, **vars(self.options))
        _write(video, output, map(compose, pixels), bar, lossless=lossless, sound_from=video)

    def _read(self, video: Video, on_read: Callable[[Pixels], None]) -> Iterator[Tensor]:
        """Yield the video in the chunks that the encoder takes, each read while the one before is coded."""
        step = self._latent_frames * self.tokenizer.config.frames_per_token
        pictures, count = video.chunks(1), 0

        def take(frames: int) -> Pixels | None:
            return np.concatenate(taken) if (taken := list(islice(pictures, frames))) else None

        with ThreadPoolExecutor(1) as thread:
            coming = thread.submit(take, 1 + step)
            while (chunk := coming.result()) is not None:
                coming = thread.submit(take, step)
                if (count := count + len(chunk)) > video.frames:
                    break
                on_read(chunk)
                yield to_tensor(chunk)[None]  # Only now, as floats take four times the memory.
        if count != video.frames:
            raise ValueError(f"{video.path} is damaged: it stores {video.frames} frames, but {count} were decoded.")


def _to_rgb(pixels: Tensor) -> Pixels:
    return to_frames(pixels[0])


def _write(like: Video | TokenFile, output: Path, chunks: Iterable[Pixels], bar: ProgressBar, **options: Any) -> None:
    """Write a video with the timing and pixel shape of `like`, each chunk while the next is computed."""
    writer = VideoWriter(output, rate=like.rate, times_s=like.times_s, pixel_aspect=like.pixel_aspect, **options)
    with bar(like.frames) as advance, writer, ThreadPoolExecutor(1) as thread:
        writing: Future[None] | None = None
        for chunk in chunks:
            if writing:
                writing.result()
            writing = thread.submit(writer.write, chunk)
            advance(len(chunk))
            del chunk  # It would stay in memory while the next is computed.
        if writing:
            writing.result()


def source_digest(path: Path) -> str:
    """Return a quick digest of a file's length and two ends, which survives copying. A folder's is empty."""
    if not path.is_file():
        return ""
    size = path.stat().st_size
    with path.open("rb") as file:
        head = file.read(_DIGEST_BYTES)
        file.seek(max(0, size - _DIGEST_BYTES))
        return hashlib.sha256(f"{size}:".encode() + head + file.read()).hexdigest()[:16]
