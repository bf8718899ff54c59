"""Train the default flowaudio model briefly on real cartoons and captioned sounds, from two Debian packages."""

import json
import shutil
from pathlib import Path

from _commands import logged, measure, pace
from _downloads import unpacked

from treadle.checkpointing import atomic_output

WORK = Path("runs/flowaudio_real")


def fetch(media):
    with unpacked(debs=["planetblupi-common", "tuxpaint-stamps-default"]) as files, atomic_output(media) as folder:
        folder.mkdir()
        for cartoon in files.rglob("movie/*.mkv"):
            shutil.copy(cartoon, folder)
        (stamps,) = files.glob("usr/share/tuxpaint/stamps")
        for sound in stamps.rglob("*.ogg"):
            parts, caption = sound.relative_to(stamps).parts, sound.with_suffix(".txt")
            if parts[0] != "symbols" and "_desc" not in sound.name and caption.exists():  # The others are speech.
                shutil.copy(sound, folder / "_".join(parts))
                shutil.copy(caption, (folder / "_".join(parts)).with_suffix(".txt"))


def trained_run():
    """The media folder and the run folder. What is there already is not fetched or trained again."""
    media, run = WORK / "media", WORK / "run"
    if not media.exists():
        fetch(media)
    measure("flowaudio", "train", f"data={media}", f"run_dir={run}", "steps=400", "validate_every=100")
    return media, run


def main():
    media, run = trained_run()
    print(len(list(media.glob("*.mkv"))), "cartoons,", len(list(media.glob("*.ogg"))), "sounds;", pace(run))
    print("validation loss:", {step: round(loss, 3) for step, loss in logged(run, "val/loss").items()})
    print("held out:", json.loads((run / "inference/latest/scores.json").read_text()))


if __name__ == "__main__":
    main()
