"""Sound in memory, and reading, resampling and writing it."""

import os
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import av
import av.filter
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from treadle.checkpointing import atomic_output

Block = NDArray[np.float32]  # (samples, channels)

# Suffix: container, encoder, sample format, and bits a second for each channel if it is lossy.
FORMATS = {
    ".wav": ("wav", "pcm_s16le", "s16", None),
    ".flac": ("flac", "flac", "s16", None),
    ".mp3": ("mp3", "libmp3lame", "fltp", 96_000),
    ".opus": ("opus", "libopus", "flt", 80_000),
}
_BLOCK_SAMPLES = 1 << 16


class Audio(NamedTuple):
    """Float32 samples on the CPU, full scale at ±1: (samples,) for mono, otherwise (channels, samples)."""

    samples: Tensor
    sample_rate: int

    @property
    def duration_s(self) -> float:
        return self.samples.shape[-1] / self.sample_rate

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, sample_rate: int | None = None, mono: bool = True) -> "Audio":
        """Read a sound file, or a video's sound from the moment of its first frame.

        Args:
            sample_rate: Resample to this; by default keep the file's.
            mono: Average the channels.
        """
        pieces = list(stream_audio(path, sample_rate=sample_rate, mono=mono))
        return cls(torch.cat([piece.samples for piece in pieces], dim=-1), pieces[0].sample_rate)

    def resample(self, sample_rate: int) -> "Audio":
        """Change the rate with a Kaiser-windowed sinc, without delay."""
        if sample_rate == self.sample_rate or not self.samples.numel():
            return Audio(self.samples, sample_rate)
        return _audio(np.concatenate(list(_resampled(_blocks(self), self.sample_rate, sample_rate))), sample_rate)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write .wav or .flac (16 bits), .mp3 or .opus, whole or not at all. Too loud a sound is turned down."""
        suffix = Path(path).suffix.lower()
        if suffix not in FORMATS:
            raise ValueError(f"Cannot write sound to {path}: end its name with one of {', '.join(FORMATS)}.")
        if not self.samples.numel():
            raise ValueError(f"There are no samples to write to {path}.")
        container, encoder, sample_format, bit_rate = FORMATS[suffix]
        rates = sorted(av.Codec(encoder, "w").audio_rates or [self.sample_rate])
        rate = next((rate for rate in rates if rate >= self.sample_rate), rates[-1])
        channels = len(torch.atleast_2d(self.samples))
        if channels > (most := 2 if suffix == ".mp3" else 8):
            raise ValueError(f"A {suffix} file holds {most} channels at most, and this sound has {channels}.")

        def write(audio: Audio, file: Path) -> None:
            with av.open(str(file), "w", format=container) as output:
                stream = output.add_stream(encoder, rate=rate, layout=f"{channels}c", format=sample_format)
                assert isinstance(stream, av.AudioStream)
                if bit_rate:
                    stream.bit_rate = bit_rate * channels
                for index, block in enumerate(_blocks(audio)):
                    output.mux(stream.encode(_frame(block, rate, index * _BLOCK_SAMPLES)))
                output.mux(stream.encode(None))

        write_unclipped(self.resample(rate), path, write)


def write_unclipped(audio: Audio, path: str | os.PathLike[str], write: Callable[[Audio, Path], None]) -> None:
    """Have `write` make the file at `path`, whole or not at all, at a level that does not clip when it is played.

    Lossy codecs overshoot by an amount that depends on the sound, so the file is read back to see.
    """
    audio = without_clipping(audio)
    with atomic_output(path) as temporary:
        while True:
            try:
                write(audio, temporary)
            except av.FFmpegError as error:
                raise OSError(f"Cannot write {path}: {error.strerror}.") from error
            peak = max(piece.samples.abs().max().item() for piece in stream_audio(temporary, mono=False))
            if peak <= 1:
                return
            audio = Audio(audio.samples * (0.95 / peak), audio.sample_rate)


def without_clipping(audio: Audio) -> Audio:
    """Turn the whole sound down if its peak is over 1, which distorts nothing."""
    low, high = audio.samples.aminmax()
    peak = torch.maximum(-low, high)
    if not peak.isfinite():
        raise ValueError("The sound has samples that are not finite. If a model made it, its weights have diverged.")
    return audio if peak <= 1 else Audio(audio.samples / peak, audio.sample_rate)


def stream_audio(path: str | os.PathLike[str], *, sample_rate: int | None = None, mono: bool = True) -> Iterator[Audio]:
    """`Audio.load` in consecutive short pieces, for files too long to hold."""
    file = Path(path).expanduser()
    if not file.is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    try:
        # An absolute path, so that FFmpeg never takes a name with a colon for a protocol.
        with av.open(str(file.absolute()), metadata_errors="ignore") as container:
            if not container.streams.audio:
                raise ValueError(f"{path} has no sound.")
            frames = container.decode(audio=0)
            if (first := next(frames, None)) is None:
                raise ValueError(f"{path} has no sound: its audio stream is empty.")
            blocks = _placed(chain([first], frames), first, _picture_start_s(container))
            if mono:
                blocks = (block.mean(1, keepdims=True) for block in blocks)
            rate = sample_rate or first.sample_rate
            if rate != first.sample_rate:
                blocks = _resampled(blocks, first.sample_rate, rate)
            if (head := next(blocks, None)) is None:
                raise ValueError(f"{path} has no sound from its first frame on.")
            for block in chain([head], blocks):
                yield _audio(block, rate)
    except av.FFmpegError as error:
        raise ValueError(f"Cannot read sound from {path}: {error.strerror}.") from error


def _picture_start_s(container: av.container.InputContainer) -> float | None:
    for stream in container.streams.video:
        if not stream.disposition & av.stream.Disposition.attached_pic and stream.time_base:
            return float((stream.start_time or 0) * stream.time_base)
    return None


def _placed(frames: Iterable[av.AudioFrame], first: av.AudioFrame, start_s: float | None) -> Iterator[Block]:
    """Decoded frames in the format of the first. In a video, they lie at their stamps from `start_s` on."""
    rate, channels = first.sample_rate, first.layout.nb_channels
    converter, source, position = av.AudioResampler(), None, 0
    for frame in frames:
        if start_s is not None and frame.time is not None:
            gap = round((frame.time - start_s) * rate) - position
            # Stamps are rounded and jitter, so after the first one only a real hole counts.
            if frame is first or gap > rate // 20:
                for begin in range(0, gap, _BLOCK_SAMPLES):
                    yield np.zeros((min(_BLOCK_SAMPLES, gap - begin), channels), np.float32)
                position += gap
        if source != (source := (frame.format.name, frame.layout.name, frame.sample_rate)):
            converter = av.AudioResampler("flt", first.layout, rate)
        for converted in converter.resample(frame):
            block = _block(converted)[max(0, -position) :]
            position += converted.samples
            if len(block):
                yield block


def _resampled(blocks: Iterable[Block], source_rate: int, rate: int) -> Iterator[Block]:
    """The filter of MMAudio's extraction: 64 zero crossings each way, roll-off 0.9476, β 14.77."""
    blocks = iter(blocks)
    if (first := next(blocks, None)) is None:
        return
    graph = av.filter.Graph()
    layout = f"{first.shape[1]}c"
    graph.link_nodes(
        graph.add_abuffer(sample_rate=source_rate, format="flt", layout=layout, time_base=Fraction(1, source_rate)),
        graph.add("aresample", f"{rate}:filter_type=kaiser:filter_size=128:cutoff=0.9476:kaiser_beta=14.77"),
        graph.add("abuffersink"),
    ).configure()
    # The filter holds back its last samples; silence pushes them out, and the count cuts the silence off.
    silence = np.zeros((256 * (source_rate // rate + 1), first.shape[1]), np.float32)
    taken = given = 0
    for block in chain([first], blocks, [silence]):
        graph.push(_frame(block, source_rate, taken))
        taken += 0 if block is silence else len(block)
        for out in _drained(graph):
            out = out[: max(1, round(taken * rate / source_rate)) - given]
            given += len(out)
            yield out


def _drained(graph: av.filter.Graph) -> Iterator[Block]:
    while True:
        try:
            frame = graph.pull()
        except av.BlockingIOError:
            return
        assert isinstance(frame, av.AudioFrame)
        yield _block(frame)


def _frame(block: Block, rate: int, position: int) -> av.AudioFrame:
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(block).reshape(1, -1), "flt", f"{block.shape[1]}c")
    frame.sample_rate, frame.time_base, frame.pts = rate, Fraction(1, rate), position
    return frame


def _block(frame: av.AudioFrame) -> Block:
    return frame.to_ndarray().astype(np.float32).reshape(frame.samples, -1)


def _blocks(audio: Audio) -> Iterator[Block]:
    for piece in torch.atleast_2d(audio.samples.detach()).split(_BLOCK_SAMPLES, dim=1):
        yield piece.float().cpu().numpy().T


def _audio(block: Block, rate: int) -> Audio:
    return Audio(torch.from_numpy(np.ascontiguousarray(block.T)).squeeze(0), rate)
