"""Showing frames as a player does: where a packet gives no frame, the one before stays on the screen."""

import warnings
from bisect import bisect_left
from collections import deque
from collections.abc import Iterator
from itertools import repeat
from pathlib import Path

import av

from treadle.videotokenizer.video.decoding import UPRIGHT, Orientation, decode, first_frame
from treadle.videotokenizer.video.images import image_format, needs_pillow, pillow_frames
from treadle.videotokenizer.video.opening import open_video
from treadle.videotokenizer.video.seeking import Timeline

_MAX_REORDERING = 16  # No codec moves a frame further than this between stored and shown order.
# These have no way to say "nothing changed" without a frame, so a missing one was lost. But an interlaced frame may
# take two packets.
_CODECS_THAT_CODE_EVERY_FRAME = {"av1", "h264", "hevc", "mpeg1video", "mpeg2video"}


def read_still(path: Path) -> tuple[av.VideoFrame, Orientation]:
    """Return the first frame of an image, and how to turn it upright."""
    if not needs_pillow(path):
        try:
            return first_frame(path)[:2]
        except ValueError:
            if image_format(path) is None:
                raise
    return next(pillow_frames(path)), UPRIGHT


def play(path: Path, timeline: Timeline) -> Iterator[av.VideoFrame]:
    """Yield exactly one frame for each stamp of `timeline`, from the start.

    The first damage gets a warning. A file that loses more than half of its frames raises ValueError.
    """
    total = len(timeline.stamps)
    with open_video(path) as (container, stream):
        codes_every_frame = stream.codec_context.codec.canonical_name in _CODECS_THAT_CODE_EVERY_FRAME
        frames = _Frames(decode(path, container, stream), timeline)
        if (shown := frames.take()) is None:
            raise ValueError(f"{path} is damaged: it has no frame that can be decoded.")
        index = lost = 0
        warned = False
        while index < total:
            following = frames.take()
            held = total - index - 1 if following is None else frames.missing_before(following, index + 1)
            lost_here = held if frames.met_damage or (codes_every_frame and not shown.interlaced_frame) else 0
            lost += lost_here + shown.is_corrupt
            if lost > total / 2:
                raise ValueError(f"{path} is damaged: more than half of its {total} frames cannot be decoded.")
            if lost and not warned:
                warned = True
                warnings.warn(
                    f"{path} is damaged at frame {index + (not shown.is_corrupt)}. As in a player, damaged frames are "
                    "patched up, and a lost one repeats the frame before it.",
                    stacklevel=1,
                )
            yield from repeat(shown, min(1 + held, total - index))
            index += 1 + held
            if following is None:
                return
            shown = following
        warnings.warn(f"{path} has more frames than time stamps. Those past {total} are left out.", stacklevel=1)


class _Frames:
    """A decoder's frames, with a look ahead that tells how many are missing between them."""

    def __init__(self, decoded: Iterator[av.VideoFrame | None], timeline: Timeline) -> None:
        self._decoded, self._timeline = decoded, timeline
        self._ahead: deque[av.VideoFrame] = deque()
        self._bad_packets = 0  # Since missing frames were last counted.
        self._started = False  # The timeline begins with the first frame that can be decoded.
        self.met_damage = False

    def take(self) -> av.VideoFrame | None:
        return self._ahead.popleft() if self._ahead else self._decode_next()

    def missing_before(self, frame: av.VideoFrame, index: int) -> int:
        """Return how many frames are missing before the one just taken, which would otherwise be number `index`."""
        stamps, stamp = self._timeline.stamps, frame.pts
        bad_packets, self._bad_packets = self._bad_packets, 0
        if not self._timeline.labelled or stamp is None:
            return bad_packets
        due = bisect_left(stamps, stamp)
        if not index < due < len(stamps) or stamps[due] != stamp:
            return 0
        # Some files, such as Xvid's, give frames each other's stamps. Then the missing ones are still to come.
        while len(self._ahead) < _MAX_REORDERING and (coming := self._decode_next()) is not None:
            self._ahead.append(coming)
        return max(0, due - index - sum(later.pts is not None and later.pts < stamp for later in self._ahead))

    def _decode_next(self) -> av.VideoFrame | None:
        for frame in self._decoded:
            if frame is not None:
                self._started = True
                self.met_damage |= frame.is_corrupt
                return frame
            if self._started:
                self.met_damage = True
                self._bad_packets += 1
        return None
