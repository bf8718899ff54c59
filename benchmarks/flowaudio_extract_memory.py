"""The peak memory of `flowaudio extract` for a set of sounds, and for one ten times as large."""

import tempfile
from pathlib import Path

from _commands import measure

from treadle.flowaudio.data.media import SAMPLE_SOUNDS

# Long clips and wide latents, so that the store outgrows what the process needs anyway.
SETTINGS = ["model.duration_s=8", "model.codec.channels=160"]


def sizes(files):
    """Return the store's size and the process's peak resident size, in MB."""
    with tempfile.TemporaryDirectory() as scratch:
        media, store = Path(scratch, "media"), Path(scratch, "store")
        media.mkdir()
        for index in range(files):
            (media / f"{index}.flac").symlink_to(SAMPLE_SOUNDS / "drum_roll.flac")
        cost = measure("flowaudio", "extract", media, "-o", store, "--config", *SETTINGS)
        return sum(path.stat().st_size for path in store.iterdir()) / 1e6, cost.peak_mb


if __name__ == "__main__":
    print("clips  store MB  peak memory MB")
    for count in (100, 1000):
        print("{:5}{:10.0f}{:16.0f}".format(count, *sizes(count)))
