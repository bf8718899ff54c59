"""One steady clock for a file whose time stamps restart or jump, as they do where recordings were joined.

A stream is a series of runs, with a jump between each two. Each run of the picture is moved to follow the one before.
The sound that was recorded with it is moved by the same amount, so that the two stay in step.
"""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import av
from av.container import InputContainer

from treadle.videotokenizer.video.opening import is_mpeg, open_media, picture_stream, sound_stream

# Stamps that go back or forward by more than these have jumped. They are the limits of the ffmpeg command.
_BACK_S = 0.1
_FORWARD_S = 10.0
_OVERLAP_S = 0.5  # Where recordings meet, up to this much sound is cut so that the picture need not pause.


class Clock:
    """Reads the packets of an open file, with steady stamps. `jumps` counts those passed so far, by stream type."""

    def __init__(self, path: Path, container: InputContainer) -> None:
        self._path, self._container = path, container
        self._is_mpeg = is_mpeg(container)
        self._picture, self._sound = picture_stream(container), sound_stream(container)
        self._last: dict[str, tuple[float, float]] = {}  # When the last packet of each type began and ended.
        if self._picture and self._picture.start_time is not None and self._picture.time_base:
            # Sound that begins long after the picture has jumped too.
            self._last["audio"] = (-math.inf, float(self._picture.start_time * self._picture.time_base))
        self._frames_since_gap = 0
        self.jumps: Counter[str] = Counter()

    def packets(self, *, sound: bool = False) -> Iterator["av.Packet[Any]"]:
        """Yield the picture's packets in stored order, and with `sound` those of the sound among them."""
        for packet in self._stored_packets(sound):
            self.steady(packet)
            yield packet

    def steady(self, packet: "av.Packet[Any]") -> None:
        """Correct the stamps of the next packet of the picture or the sound."""
        kind = packet.stream.type
        if self._jumps_at(packet):
            self.jumps[kind] += 1
        if self.jumps and self._picture:
            shift_packet(packet, self._shifts_s.get((kind, self.jumps[kind]), 0.0))

    def _stored_packets(self, sound: bool) -> Iterator["av.Packet[Any]"]:
        streams = (self._picture, self._sound if sound else None)
        return stored_packets(self._container, *(stream for stream in streams if stream))

    def _jumps_at(self, packet: "av.Packet[Any]") -> bool:
        # Outside MPEG streams, decoding times are FFmpeg's guesses. But no keyframe is shown before an earlier packet.
        stamp = packet.dts if self._is_mpeg else packet.pts
        if stamp is None or packet.is_discard:
            return False
        kind, time_s = packet.stream.type, float(stamp * packet.time_base)
        began_s, ended_s = self._last.get(kind, (time_s, time_s))
        self._last[kind] = time_s, time_s + float((packet.duration or 0) * packet.time_base)
        follows_gap = time_s > ended_s + _FORWARD_S
        if kind == "video":
            frames_before = self._frames_since_gap
            self._frames_since_gap = 1 if follows_gap else frames_before + 1
            follows_gap &= self._is_mpeg and frames_before > 1  # One frame alone is a slide, not a recording.
        if time_s < began_s - _BACK_S:
            return self._is_mpeg or packet.is_keyframe
        return follows_gap

    @cached_property
    def _shifts_s(self) -> dict[tuple[str, int], float]:
        """How far to move each run, by its stream's type and the jumps before it. This reads through the file."""
        runs: dict[tuple[str, int], _Run] = {}
        with open_media(self._path) as container:
            clock = Clock(self._path, container)
            for position, packet in enumerate(clock._stored_packets(sound=True)):
                kind = packet.stream.type
                clock.jumps[kind] += clock._jumps_at(packet)
                if not packet.is_discard:
                    runs.setdefault((kind, clock.jumps[kind]), _Run(position)).add(position, packet)
        runs = {key: run for key, run in runs.items() if run.start_s < math.inf}
        pictures, sounds = ([run for key, run in runs.items() if key[0] == kind] for kind in ("video", "audio"))
        if pictures:
            _line_up(pictures, sounds)
        return {key: run.shift_s for key, run in runs.items()}


@dataclass
class _Run:
    """Packets of one stream with no jump among them. `first` and `last` count packets from the start of the file."""

    first: int
    last: int = 0
    start_s: float = math.inf
    end_s: float = -math.inf
    played_s: float = 0.0  # The sum of the packets' durations.
    lacks_stamps: bool = False
    shift_s: float = 0.0

    def add(self, position: int, packet: "av.Packet[Any]") -> None:
        duration_s = float((packet.duration or 0) * packet.time_base)
        self.last, self.played_s = position, self.played_s + duration_s
        if packet.pts is None:
            self.lacks_stamps = True
        else:
            time_s = float(packet.pts * packet.time_base)
            self.start_s, self.end_s = min(self.start_s, time_s), max(self.end_s, time_s + duration_s)
        if self.lacks_stamps and self.start_s < math.inf:
            self.end_s = max(self.end_s, self.start_s + self.played_s)

    def bridges(self, before: "_Run", after: "_Run") -> bool:
        """Tell whether this run lasts through the gap between two others, both in the file and by the stamps."""
        return self.first < after.first < self.last and self.start_s < before.end_s < after.start_s < self.end_s

    def is_near(self, other: "_Run") -> bool:
        return other.start_s - _FORWARD_S < self.end_s and self.start_s < other.end_s + _FORWARD_S


def _line_up(pictures: list[_Run], sounds: list[_Run]) -> None:
    """Set the shift of every run."""
    firsts = [picture.first for picture in pictures]
    sounds_of: list[list[_Run]] = [[] for _ in pictures]
    for sound in sounds:  # The streams jump at slightly different places in the file, so a run's middle decides.
        sounds_of[max(0, bisect_right(firsts, (sound.first + sound.last) // 2) - 1)].append(sound)

    picture_end_s, sound_end_s = pictures[0].start_s, -math.inf
    for before, picture, own_sounds in zip([None, *pictures], pictures, sounds_of, strict=False):
        in_step = [sound for sound in own_sounds if sound.is_near(picture)]
        picture.shift_s = picture_end_s - picture.start_s
        if before and any(sound.bridges(before, picture) for sound in sounds):
            picture.shift_s = before.shift_s  # The clock did not jump: the picture paused while the sound played.
        elif in_step and sound_end_s - (in_step[0].start_s + picture.shift_s) > _OVERLAP_S:
            picture.shift_s = sound_end_s - in_step[0].start_s
        picture_end_s = picture.end_s + picture.shift_s
        for sound in own_sounds:  # Sound that is stamped far from its picture can only follow the sound before it.
            follows_s = max(sound_end_s, picture.start_s + picture.shift_s) - sound.start_s
            sound.shift_s = picture.shift_s if sound.is_near(picture) else follows_s
            sound_end_s = sound.end_s + sound.shift_s


def stored_packets(container: InputContainer, *streams: av.stream.Stream) -> Iterator["av.Packet[Any]"]:
    """Yield the packets of these streams, or of all, as stored. Empty ones are left out: decoders refuse them."""
    for packet in container.demux(*streams):
        if packet.size:
            yield packet
        elif not packet.buffer_ptr:  # The end. Past it, PyAV trips over any track that began in mid-file.
            return


def shift_packet(packet: "av.Packet[Any]", seconds: float) -> None:
    ticks = round(seconds / packet.time_base)
    packet.pts = None if packet.pts is None else packet.pts + ticks
    packet.dts = None if packet.dts is None else packet.dts + ticks
