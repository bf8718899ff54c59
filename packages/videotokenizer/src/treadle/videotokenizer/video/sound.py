"""Sound tracks of an output file. Each yields its packets in time order, to be interleaved with the picture's."""

from collections.abc import Iterable, Iterator
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import Any, cast

import av
import numpy as np
from av.audio.stream import AudioStream
from av.container import OutputContainer
from numpy.typing import NDArray

from treadle.videotokenizer.video.clock import Clock, shift_packet
from treadle.videotokenizer.video.listening import Block, decodable_sound, read_sound
from treadle.videotokenizer.video.opening import open_media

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
            yield _to_frame(block, stream.layout.name, sample_rate, start)

    return _encode(stream, frames())


def kept_track(output: OutputContainer, path: Path, start_s: float) -> Packets:
    """Return the sound of a video whose first frame is at `start_s`. It is copied if the output format allows."""
    with open_media(path) as source:
        old = decodable_sound(path, source)
        # Other formats' packets (ADTS, or PCM in MP4) need rewriting or play badly, even where the muxer accepts them.
        same_format = output.format.name in source.format.name.split(",")
        if same_format and old.codec_context.codec.canonical_name in _COPYABLE.get(output.format.name, _MP4_CODECS):
            return _copied(path, output.add_stream_from_template(old), start_s)
        layout = old.layout
    sound = read_sound(path)
    if (first := next(sound, None)) is None:
        return iter(())
    samples, sample_rate = first
    stream = _add_stream(output, len(samples), sample_rate)
    name = layout.name if layout.nb_channels == len(samples) else stream.layout.name
    return _encode(stream, _frames_from(chain([first], sound), name))


def _copied(path: Path, stream: AudioStream, start_s: float) -> Packets:
    with open_media(path) as source:
        newest = float("-inf")
        for packet in Clock(path, source).packets(sound=True):
            if packet.stream.type == "audio" and packet.pts is not None:
                shift_packet(packet, -start_s)
                # The decoder needs the packet or two before 0, and players skip them. Joined recordings can overlap.
                if packet.pts >= -2 * (packet.duration or 0) and packet.pts > newest:
                    newest = packet.dts = packet.pts
                    packet.stream = stream
                    yield packet


def _frames_from(sound: Iterable[Block], layout: str) -> Iterator[av.AudioFrame]:
    position = 0
    for samples, sample_rate in sound:
        yield _to_frame(samples.T, layout, sample_rate, position)
        position += samples.shape[1]


def _to_frame(block: NDArray[np.float32], layout: str, sample_rate: int, position: int) -> av.AudioFrame:
    """Wrap (samples, channels) that begin `position` samples into the track."""
    frame = av.AudioFrame.from_ndarray(block.reshape(1, -1), format="flt", layout=layout)
    frame.sample_rate, frame.time_base, frame.pts = sample_rate, Fraction(1, sample_rate), position
    return frame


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
