"""The embedded media, which `flowaudio train` uses when it is given none."""

from pathlib import Path

from treadle.flowaudio.data.media import Media, MediaFile, list_media
from treadle.videotokenizer.video import sample_clips

SAMPLE_SOUNDS = Path(__file__).parent / "sample_sounds"


def sample_media() -> Media:
    """98 short sounds, and the one sample clip that has a soundtrack. Their captions are model-written."""
    caption = "a large cartoon rabbit climbs out of its burrow and stretches"
    return Media([MediaFile("rabbit.mp4", sample_clips() / "rabbit.mp4", caption), *list_media(SAMPLE_SOUNDS).files])
