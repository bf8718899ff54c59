"""Seeking to a frame, with checks that the decoder really arrived there."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import chain
from pathlib import Path

import av

from treadle.videotokenizer.video.clock import stored_packets
from treadle.videotokenizer.video.decoding import open_decoder
from treadle.videotokenizer.video.opening import open_video


@dataclass(frozen=True)
class Timeline:
    """When each frame is shown, in ticks of `tick` seconds."""

    tick: Fraction
    stamps: Sequence[int]
    end: int
    keyframes: Sequence[int]  # The indices of the frames at which decoding can start.
    # Whether a decoded frame's own stamp can be believed. If not, the nth frame takes the nth stamp.
    labelled: bool = field(compare=False)

    def keyframe_before(self, index: int) -> int:
        position = bisect_right(self.keyframes, index)
        return self.keyframes[position - 1] if position else 0


def frames_after_seek(path: Path, timeline: Timeline, start: int, stop: int) -> Iterator[av.VideoFrame]:
    """Yield the frames `start` to `stop`, decoded from the keyframe before them.

    Raises ValueError unless decoding begins at a keyframe, reports no damage and gives exactly the expected stamps.
    """
    index = key = timeline.keyframe_before(start)
    with open_video(path) as (container, stream):
        # The first packet can hold settings that the rest depends on. Without the encoder version in it, FFmpeg
        # decodes 4:4:4 video from an old x264 as green frames.
        decoder = open_decoder(stream)
        decoder.decode(next(container.demux(stream)))
        # MPEG streams have no index and seek by decoding time, which can land past the keyframe: aim one earlier.
        aim = timeline.keyframe_before(key - 1) if container.format.name in ("mpeg", "mpegts") else key
        container.seek(timeline.stamps[aim] - (0 if aim else round(1 / timeline.tick)), stream=stream)
        decoder.flush_buffers()
        packets = chain(stored_packets(container, stream), [None])
        for frame in chain.from_iterable(map(decoder.decode, packets)):
            if index == key and frame.pts is not None and frame.pts < timeline.stamps[key]:
                continue
            if frame.pts != timeline.stamps[index] or frame.is_corrupt or (index == key and not frame.key_frame):
                break
            if index >= start:
                yield frame
            index += 1
            if index == stop:
                return
    raise ValueError(f"{path}: seeking did not give frame {index}.")
