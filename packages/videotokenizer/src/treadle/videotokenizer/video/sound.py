"""Sound tracks of an output file. Each yields its packets in time order, to be interleaved with the picture's."""

from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import Any, cast

import av
import numpy as np
from av.audio.stream import AudioStream
from av.container import InputContainer, OutputContainer
from numpy.typing import NDArray

Samples = NDArray[np.floating[Any]]
Packets = Iterator["av.Packet[Any]"]

_CODECS = {"matroska": "flac", "webm": "libopus"}
_MP4_CODECS = {"aac", "ac3", "eac3", "mp3"}
_COPYABLE = {"webm": {"opus", "vorbis"}, "matroska": _MP4_CODECS | {"flac", "opus", "vorbis"}}
_LAYOUTS = {1: "mono", 2: "stereo", 3: "3.0", 4: "quad", 5: "5.0", 6: "5.1", 7: "6.1", 8: "7.1"}
_BITS_PER_CHANNEL = 96_000
_BLOCK = 16_384


class Interleaver:
    """Feeds a sound track to the muxer in step with the picture, so that neither piles up in memory."""

    def __init__(self, output: OutputContainer, packets: Packets) -> None:
        self._output = output
        self._packets = packets
        self._reached_s = float("-inf")

    def advance(self, time_s: float) -> None:
        while self._reached_s < time_s and (packet := next(self._packets, None)) is not None:
            if packet.pts is not None and packet.time_base:
                self._reached_s = float(packet.pts * packet.time_base)
            self._output.mux(packet)


def new_track(output: OutputContainer, samples: Samples, sample_rate: int, duration_s: float) -> Packets:
    """Encode (channels, samples) floats, cut or padded with silence to `duration_s`."""
    stream = _add_stream(output, len(samples), sample_rate)
    total = round(duration_s * sample_rate)

    def frames() -> Iterator[av.AudioFrame]:
        for start in range(0, total, _BLOCK):
            block = np.zeros((min(_BLOCK, total - start), len(samples)), np.float32)
            known = samples[:, start : start + len(block)]
            block[: known.shape[1]] = known.T
            frame = av.AudioFrame.from_ndarray(block.reshape(1, -1), format="flt", layout=stream.layout.name)
            frame.sample_rate, frame.time_base, frame.pts = sample_rate, Fraction(1, sample_rate), start
            yield frame

    return _encode(stream, frames())


def kept_track(output: OutputContainer, source: InputContainer, start_s: float) -> Packets:
    """Return the source's sound, moved so that `start_s` becomes 0. It is copied if the output format allows."""
    old = source.streams.audio[0]
    # Other formats' packets (ADTS, or PCM in MP4) need rewriting or play badly, even where the muxer accepts them.
    same_format = output.format.name in source.format.name.split(",")
    if same_format and old.codec_context.codec.canonical_name in _COPYABLE.get(output.format.name, _MP4_CODECS):
        return _moved(source.demux(old), output.add_stream_from_template(old), start_s)
    stream = _add_stream(output, old.layout.nb_channels, old.sample_rate)
    return _encode(stream, _frames_from(source, old, start_s))


def _moved(packets: Packets, stream: AudioStream, start_s: float) -> Packets:
    for packet in packets:
        if packet.size and packet.pts is not None and packet.time_base:
            packet.pts = packet.dts = packet.pts - round(start_s / packet.time_base)
            # The decoder needs the packet or two before 0, and players skip them.
            if packet.pts >= -2 * (packet.duration or 0):
                packet.stream = stream
                yield packet


def _frames_from(source: InputContainer, old: AudioStream, start_s: float) -> Iterator[av.AudioFrame]:
    """Yield the decoded sound from `start_s` on, stamped by sample count from where it begins."""
    position = None
    for frame in source.decode(old):
        if position is None:
            position = round(((frame.time or 0.0) - start_s) * frame.sample_rate)
        frame.time_base, frame.pts = Fraction(1, frame.sample_rate), position
        position += frame.samples
        if position > 0:
            yield frame


def _add_stream(output: OutputContainer, channels: int, sample_rate: int) -> AudioStream:
    if channels not in _LAYOUTS:
        raise ValueError(f"Sound can have 1 to 8 channels, not {channels}.")
    codec = _CODECS.get(output.format.name, "aac")
    rates = av.Codec(codec, "w").audio_rates
    rate = sample_rate if not rates or sample_rate in rates else 48_000
    stream = cast(AudioStream, output.add_stream(codec, rate=rate, layout=_LAYOUTS[channels]))
    if codec != "flac":
        stream.bit_rate = min(_BITS_PER_CHANNEL, 4 * rate) * channels
    return stream


def _encode(stream: AudioStream, frames: Iterable[av.AudioFrame]) -> Packets:
    for frame in frames:
        yield from stream.encode(frame)
    yield from stream.encode(None)
