"""Read, write and mux video. Frames are upright 8-bit RGB arrays, shaped (frames, height, width, 3).

This package imports no model code, and imports torch only inside `to_tensor`.
"""

from pathlib import Path

from treadle.videotokenizer.video.decoding import MAX_PIXELS
from treadle.videotokenizer.video.files import IMAGE_SUFFIXES, VIDEO_SUFFIXES, find_media
from treadle.videotokenizer.video.muxing import add_sound, check_add_sound
from treadle.videotokenizer.video.probing import probe
from treadle.videotokenizer.video.reader import Video
from treadle.videotokenizer.video.tensors import to_frames, to_tensor
from treadle.videotokenizer.video.writer import VideoWriter

__all__ = [
    "IMAGE_SUFFIXES",
    "MAX_PIXELS",
    "VIDEO_SUFFIXES",
    "Video",
    "VideoWriter",
    "add_sound",
    "check_add_sound",
    "find_media",
    "probe",
    "sample_clips",
    "to_frames",
    "to_tensor",
]


def sample_clips() -> Path:
    """The folder of the embedded clips: `rabbit.mp4` (with sound), `city.mp4` and their attribution."""
    return Path(__file__).parent / "samples"
