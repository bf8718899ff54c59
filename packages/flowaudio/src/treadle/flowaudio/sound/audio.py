import base64
import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from fractions import Fraction
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import av
import av.filter
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from treadle.checkpointing import atomic_output
from treadle.videotokenizer.video import read_sound

SampleBlock = NDArray[np.float32]  # (samples, channels)

# Suffix: container, encoder, sample format, and bits a second for each channel if it is lossy.
FORMATS = {
    ".wav": ("wav", "pcm_s16le", "s16", None),
    ".flac": ("flac", "flac", "s16", None),
    ".mp3": ("mp3", "libmp3lame", "fltp", 96_000),
    ".opus": ("opus", "libopus", "flt", 80_000),
}
_BLOCK_SAMPLES = 1 << 16
_CANCELLED = 0.1  # An average has cancelled if it has less than this share of the power of unrelated channels' average.
_QUIET_POWER = 1e-7  # 70 dB under full scale. Below it, what cancels is hiss or an offset.
_MAX_PLAYER_SAMPLES = 30_000_000  # A notebook stores what it plays: 80 MB for these.
_MAX_SAMPLE_RATE = 768_000  # The highest in use. The resampler's filter grows with the rate.


class Audio(NamedTuple):
    """A sound: its samples and their rate. It unpacks as `samples, sample_rate`.

    As the result of a notebook cell, a sound of up to 30 million samples shows as a player.

    Attributes:
        samples: A float32 CPU tensor with full scale at ±1. It is (samples,) for mono, otherwise (channels, samples).
        sample_rate: Samples a second, in Hz.
    """

    samples: Tensor
    sample_rate: int

    @property
    def duration_s(self) -> float:
        """The length of the sound in seconds."""
        return self.samples.shape[-1] / self.sample_rate

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, sample_rate: int | None = None, mono: bool = True) -> "Audio":
        """Read a sound file, or the sound of a video from the moment of its first frame.

        Args:
            path: The sound or video file.
            sample_rate: Resample to this rate in Hz. By default the file's rate is kept.
            mono: Average the channels, as `mono` does.

        Raises:
            FileNotFoundError: There is no such file.
            ValueError: The file has no sound, or cannot be read.
        """
        return cls(*load_at_most(path, math.inf, sample_rate=sample_rate, mono=mono))

    def mono(self) -> "Audio":
        """Return the average of the channels, with a warning if they cancel each other."""
        if self.samples.ndim == 1 or not self.samples.numel():
            return Audio(self.samples.flatten(), self.sample_rate)
        return _to_audio(np.concatenate(list(_averaged(_split_blocks(self), "this sound"))), self.sample_rate)

    def resample(self, sample_rate: int) -> "Audio":
        """Return the sound at another rate in Hz. The filter is a Kaiser-windowed sinc, and adds no delay."""
        _check_rate(self.sample_rate, "The sound's sample rate")
        _check_rate(sample_rate, "sample_rate")
        if sample_rate == self.sample_rate or not self.samples.numel():
            return Audio(self.samples, sample_rate)
        blocks = _resampled(_split_blocks(self), self.sample_rate, sample_rate)
        return _to_audio(np.concatenate(list(blocks)), sample_rate)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the sound to a file, which appears whole or not at all. A sound that would clip is turned down.

        Args:
            path: Its suffix chooses the format: `.wav` or `.flac` (16 bits), `.mp3` or `.opus`. An `.mp3` holds two
                channels at most, and the others eight.
        """
        suffix = check_sound_suffix(path)
        if not self.samples.numel():
            raise ValueError(f"There are no samples to write to {path}.")
        _check_rate(self.sample_rate, "The sound's sample rate")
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
                for index, block in enumerate(_split_blocks(audio)):
                    output.mux(stream.encode(_to_frame(block, rate, index * _BLOCK_SAMPLES)))
                output.mux(stream.encode(None))

        write_unclipped(self.resample(rate), path, write)

    def _repr_html_(self) -> str | None:
        """Return a player for a notebook, or None, which shows the samples as text."""
        if not 0 < self.samples.numel() <= _MAX_PLAYER_SAMPLES:
            return None
        with TemporaryDirectory() as scratch:
            self.save(file := Path(scratch, "sound.wav"))
            return (
                f'<audio controls src="data:audio/wav;base64,{base64.b64encode(file.read_bytes()).decode()}"></audio>'
            )


def check_sound_suffix(path: str | os.PathLike[str]) -> str:
    """Return the suffix of a file that `Audio.save` can write, in lower case."""
    if (suffix := Path(path).suffix.lower()) not in FORMATS:
        raise ValueError(f"Cannot write sound to {path}: end its name with one of {', '.join(FORMATS)}.")
    return suffix


def load_at_most(
    path: str | os.PathLike[str], limit_s: float, *, sample_rate: int | None = None, mono: bool = True
) -> Audio:
    """Read a sound, as `Audio.load` describes. Refuse it as soon as it proves longer than `limit_s`."""
    pieces, length = [], 0
    for samples, rate in stream_audio(path, sample_rate=sample_rate, mono=mono):
        pieces.append(samples)
        if (length := length + samples.shape[-1]) > limit_s * rate:
            raise ValueError(f"{path} is past the limit of {limit_s} s. Cut out the part that you need.")
    return Audio(torch.cat(pieces, dim=-1), rate)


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
            peak = max(chunk.samples.abs().max().item() for chunk in stream_audio(temporary, mono=False))
            if peak <= 1:
                return
            audio = Audio(audio.samples * (0.95 / peak), audio.sample_rate)


def without_clipping(audio: Audio) -> Audio:
    """Return the sound, turned down as a whole if its peak is over 1."""
    low, high = audio.samples.aminmax()
    peak = torch.maximum(-low, high)
    if not peak.isfinite():
        raise ValueError("The sound has samples that are not finite. If a model made it, its weights have diverged.")
    return audio if peak <= 1 else Audio(audio.samples / peak, audio.sample_rate)


def stream_audio(path: str | os.PathLike[str], *, sample_rate: int | None = None, mono: bool = True) -> Iterator[Audio]:
    """Yield what `Audio.load` returns in consecutive chunks of at most 65,536 samples, for files too long to hold."""
    if sample_rate is not None:
        _check_rate(sample_rate, "sample_rate")
    file = Path(path).expanduser()
    if not file.is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    sound = read_sound(file)
    if (first := next(sound, None)) is None:
        raise ValueError(f"{path} has no sound: its audio stream is empty, or ends before the first frame.")
    _, file_rate = first
    blocks: Iterator[SampleBlock] = (samples.T for samples, _ in chain([first], sound))
    if mono:
        blocks = _averaged(blocks, path)
    rate = sample_rate or file_rate
    if rate != file_rate:
        _check_rate(file_rate, f"The sample rate of {path}")
        blocks = _resampled(blocks, file_rate, rate)
    for block in _no_longer_than(_BLOCK_SAMPLES, blocks):
        yield _to_audio(block, rate)


def _averaged(blocks: Iterable[SampleBlock], path: str | os.PathLike[str]) -> Iterator[SampleBlock]:
    """Yield the average of the channels. When the reader stops, warn if they have cancelled each other."""
    kept = unrelated = 0.0  # The average's energy, and what it would be if the channels had nothing in common.
    samples = 0
    with suppress(GeneratorExit):
        for block in blocks:
            average = block.mean(1, keepdims=True)
            kept += float(np.square(average, dtype=np.float64).sum())
            unrelated += float(np.square(block, dtype=np.float64).sum()) / block.shape[1] ** 2
            samples += len(block)
            yield average
    if kept < _CANCELLED * unrelated and unrelated > _QUIET_POWER * samples:
        warnings.warn(
            f"The channels of {path} cancel when they are averaged, so little of its sound is left. One probably has "
            "reversed polarity: invert it, or keep one channel only.",
            stacklevel=1,
        )


def _check_rate(rate: int, name: str) -> None:
    if not 1 <= rate <= _MAX_SAMPLE_RATE or rate % 1:
        raise ValueError(f"{name} must be a whole number from 1 to {_MAX_SAMPLE_RATE:,} Hz, not {rate}.")


def _no_longer_than(samples: int, blocks: Iterable[SampleBlock]) -> Iterator[SampleBlock]:
    for block in blocks:
        yield from (block[start : start + samples] for start in range(0, len(block), samples))


def _resampled(blocks: Iterable[SampleBlock], source_rate: int, rate: int) -> Iterator[SampleBlock]:
    """Resample with the filter of MMAudio's extraction: 64 zero crossings each way, roll-off 0.9476, β 14.77."""
    blocks = iter(blocks)
    if (first := next(blocks, None)) is None:
        return
    graph = av.filter.Graph()
    graph.threads = 1  # Only the garbage collector frees a graph, and in a forked worker it would wait for the others.
    layout = f"{first.shape[1]}c"
    graph.link_nodes(
        graph.add_abuffer(sample_rate=source_rate, format="flt", layout=layout, time_base=Fraction(1, source_rate)),
        graph.add("aresample", f"{rate}:filter_type=kaiser:filter_size=128:cutoff=0.9476:kaiser_beta=14.77"),
        graph.add("abuffersink"),
    ).configure()
    # The filter holds back its last samples; silence pushes them out, and the count cuts the silence off.
    silence = np.zeros((256 * (source_rate // rate + 1), first.shape[1]), np.float32)
    # From a low rate, one block could become hours of samples at once.
    step = max(1, _BLOCK_SAMPLES * source_rate // rate)
    taken = given = 0
    for block in chain([first], blocks, [silence]):
        for piece in _no_longer_than(step, [block]):
            graph.push(_to_frame(piece, source_rate, taken))
            taken += 0 if block is silence else len(piece)
            with suppress(av.BlockingIOError):  # Raised when the filter needs the next piece.
                while isinstance(frame := graph.pull(), av.AudioFrame):
                    out = _from_frame(frame)[: max(1, round(taken * rate / source_rate)) - given]
                    given += len(out)
                    yield out


def _to_frame(block: SampleBlock, rate: int, position: int) -> av.AudioFrame:
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(block).reshape(1, -1), "flt", f"{block.shape[1]}c")
    frame.sample_rate, frame.time_base, frame.pts = rate, Fraction(1, rate), position
    return frame


def _from_frame(frame: av.AudioFrame) -> SampleBlock:
    return frame.to_ndarray().astype(np.float32).reshape(frame.samples, -1)


def _split_blocks(audio: Audio) -> Iterator[SampleBlock]:
    for chunk in torch.atleast_2d(audio.samples.detach()).split(_BLOCK_SAMPLES, dim=1):
        yield chunk.float().cpu().numpy().T


def _to_audio(block: SampleBlock, rate: int) -> Audio:
    return Audio(torch.from_numpy(np.ascontiguousarray(block.T)).squeeze(0), rate)
