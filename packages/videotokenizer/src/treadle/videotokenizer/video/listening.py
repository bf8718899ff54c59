"""Reading a file's sound as a player plays it: in step with the picture, and on past a bad packet."""

import math
import os
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import av
import numpy as np
from av.audio.stream import AudioStream
from av.container import InputContainer
from numpy.typing import NDArray

from treadle.videotokenizer.video.clock import Clock
from treadle.videotokenizer.video.decoding import first_frame
from treadle.videotokenizer.video.opening import format_name, open_media, picture_stream, sound_stream

Block = tuple[NDArray[np.float32], int]  # Samples, shaped (channels, samples), and their rate.

_SILENCE_BLOCK = 1 << 16
_JITTER_S = 0.05  # Stamps are rounded and uneven, so only a longer gap counts as one.
_MAX_LOSS_S = 10.0  # In a file with no picture, a longer gap is a wrong stamp or another recording.
# These formats pass over damage with no error. But their stamps count samples, so a gap of this length shows it.
_LOST_AFTER_S = {"flac": 0.001, "ogg": 0.2}
_CUT_SLACK_S = 0.5  # More than a bad last packet can hold.
_MAX_UPSAMPLING = 48  # A frame whose rate is this far under the first one's is damaged, and would become huge.


def read_sound(path: str | os.PathLike[str]) -> Iterator[Block]:
    """Yield the sound of a video or a sound file in short blocks.

    A video's sound starts at its first frame, and gaps are filled with silence. A packet that cannot be decoded also
    becomes silence, with a warning.

    Yields:
        `(samples, sample_rate)`, where `samples` is a float32 array with the shape (channels, samples).

    Raises:
        ValueError: If the file has no sound, is cut off, or is mostly damaged.
    """
    path = Path(path)
    try:
        with open_media(path) as container:
            frames = _frames(path, container, decodable_sound(path, container))
            yield from _placed(frames, _picture_start_s(path, container))
    except MemoryError:
        raise
    except av.FFmpegError as error:
        raise ValueError(f"Cannot read sound from {path}: {error.strerror}.") from error


def decodable_sound(path: Path, container: InputContainer) -> AudioStream:
    stream = sound_stream(container)
    if stream is None:
        raise ValueError(f"{path} has no sound.")
    if stream.codec_context is None:
        raise ValueError(f"{path} uses a sound codec that FFmpeg cannot decode.")
    return stream


def _picture_start_s(path: Path, container: InputContainer) -> float | None:
    picture = picture_stream(container)
    if picture is None or not picture.time_base:
        return None
    stamp = None
    if format_name(container) != "avi":  # AVI stores no stamps: its picture and sound just begin together.
        with suppress(ValueError):  # The sound of a broken picture can still be read.
            stamp = first_frame(path)[0].pts  # Later than the stream's start, if that lies between keyframes.
    return float(((picture.start_time or 0) if stamp is None else stamp) * picture.time_base)


def _frames(path: Path, container: InputContainer, stream: AudioStream) -> Iterator[tuple[av.AudioFrame, bool]]:
    """Yield each frame, and whether it follows a break: the start, damage, or a jump of the clock."""
    clock = Clock(path, container)
    lost_after_s = _LOST_AFTER_S.get(format_name(container), math.inf)
    good = bad = jumps = first_rate = 0
    after_break, end_s, frames = True, math.inf, None
    for packet in clock.packets(sound=True):
        if packet.stream.index != stream.index:
            continue
        after_break |= jumps != (jumps := clock.jumps["audio"])
        frames = _decode(stream, packet)
        if frames is None or any(first_rate > _MAX_UPSAMPLING * frame.sample_rate for frame in frames):
            _warn_of_damage(path)
            bad, after_break = bad + 1, True
            continue
        good += 1
        for frame in frames:
            first_rate = first_rate or frame.sample_rate
            if frame.time is not None:
                if lost_after_s < frame.time - end_s < _MAX_LOSS_S:
                    _warn_of_damage(path)
                    after_break = True
                end_s = frame.time
            end_s += frame.samples / frame.sample_rate
            yield frame, after_break
            after_break = False
    if bad > good:
        raise ValueError(f"Cannot read sound from {path}: it is damaged in {bad} of its {bad + good} packets.")
    if not clock.jumps:
        _check_length(path, container, stream, end_s, ends_in_a_bad_packet=frames is None)
    yield from ((frame, False) for frame in _decode(stream, None) or ())


def _decode(stream: AudioStream, packet: "av.Packet[AudioStream] | None") -> list[av.AudioFrame] | None:
    try:
        return stream.decode(packet)
    except MemoryError:  # The packet may be intact, so silence must not stand in for it.
        raise
    except av.FFmpegError:
        return None


def _warn_of_damage(path: Path) -> None:
    # Python shows the same words from the same line once.
    warnings.warn(f"The sound of {path} is damaged. What cannot be decoded becomes silence.", stacklevel=1)


def _check_length(
    path: Path, container: InputContainer, stream: AudioStream, end_s: float, *, ends_in_a_bad_packet: bool
) -> None:
    """Compare the end of the sound with the length that the file declares, in the formats that do."""
    stated_s = 0.0
    if format_name(container) in ("flac", "mov") and stream.time_base:
        stated_s = float((stream.duration or 0) * stream.time_base)
    elif format_name(container) == "matroska" and len(container.streams) == 1:
        stated_s = (container.duration or 0) / 1e6
    if stated_s > end_s + _CUT_SLACK_S:
        problem = f"{path} is cut off or damaged: its sound ends after {end_s:.2f} s of {stated_s:.2f} s."
        if ends_in_a_bad_packet:
            raise ValueError(problem)
        warnings.warn(problem, stacklevel=1)


def _placed(frames: Iterator[tuple[av.AudioFrame, bool]], start_s: float | None) -> Iterator[Block]:
    """Yield `frames` in the format of the first. In a video, place each at its time stamp, counted from `start_s`."""
    first = source = None
    end_s = math.inf
    converter = av.AudioResampler()
    position = given = 0  # Where the next sample belongs, and how many have been yielded.
    for frame, after_break in frames:
        first = first or frame
        rate, channels = first.sample_rate, first.layout.nb_channels
        if frame.time is not None:
            if start_s is not None:
                due = round((frame.time - start_s) * rate)
                if after_break or due - position > _JITTER_S * rate:
                    position = due
            elif after_break and 0 < frame.time - end_s < _MAX_LOSS_S:
                position += round((frame.time - end_s) * rate)
            end_s = frame.time
        end_s += frame.samples / frame.sample_rate
        while given < position:
            silence = np.zeros((min(_SILENCE_BLOCK, position - given), channels), np.float32)
            given += len(silence)
            yield silence.T, rate
        if source != (source := (frame.format.name, frame.layout.name, frame.sample_rate)):
            # One thread: only the garbage collector frees this, and in a forked worker it would wait for the others.
            converter = av.AudioResampler("flt", first.layout, rate, threads=1)
        for converted in converter.resample(frame):
            block = converted.to_ndarray().astype(np.float32).reshape(converted.samples, -1)[given - position :]
            position += converted.samples
            given += len(block)
            if len(block):
                yield block.T, rate
