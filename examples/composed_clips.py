"""Makes the demo's data: the sample sounds, and composed clips, which are drawn events with real hits at their times.

A shape lights up and fades at each event, over a ball that drifts all the time. Colours, sizes and places are random
and say nothing of the sound, so only the caption can name the hit, and only the picture can time it.

python examples/composed_clips.py FOLDER
"""

import csv
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

from treadle.checkpointing import atomic_output
from treadle.flowaudio import Audio, sample_sounds
from treadle.videotokenizer.video import VideoWriter, add_sound, probe

RATE, FPS, SIZE, DURATION_S = 16_000, 25, 64, 2.0
# Each prompt, and the words by which a caption names that kind of sound.
KINDS = {"a bass drum": ("bass", "kick"), "a snare drum": ("snare",), "a cymbal": ("cymbal",), "a tom": ("tom",)}
# Training never hears these, alone or in a clip.
UNSEEN = {"bd_fat", "bd_haus", "elec_filt_snare", "sn_dolf", "drum_splash_soft", "drum_tom_mid_hard"}
with (sample_sounds() / "captions.csv").open(encoding="utf-8") as table:
    CAPTIONS = {Path(row["file"]).stem: row["caption"] for row in csv.DictReader(table)}


def kind_of(name):
    """Return the prompt that describes a sample sound, or None."""
    return next((kind for kind, words in KINDS.items() if set(words) & set(CAPTIONS[name].split())), None)


def hit(name):
    samples = Audio.load(sample_sounds() / f"{name}.flac").samples
    return 0.95 * samples / samples.abs().max()


def event_times(rng):
    """One to four times, at least 0.3 s apart."""
    count = rng.integers(1, 5)
    while True:
        times = np.sort(rng.uniform(0.1, DURATION_S - 0.2, count))
        if (np.diff(times) >= 0.3).all():
            return times.tolist()


def draw(times, rng):
    """Return uint8 (frames, height, width, 3)."""
    t = np.arange(round(DURATION_S * FPS))[:, None, None] / FPS
    y, x = np.mgrid[:SIZE, :SIZE]
    frames = np.broadcast_to(rng.uniform(0, 90, 3), (len(t), SIZE, SIZE, 3))
    (ball_x, ball_y), (speed_x, speed_y) = rng.uniform(16, 48, 2), rng.uniform(-12, 12, 2)
    layers = [np.clip(6 - np.hypot(x - ball_x - speed_x * t, y - ball_y - speed_y * t), 0, 1)]
    for time in times:
        (centre_x, centre_y), radius = rng.uniform(10, 54, 2), rng.uniform(6, 14)
        across, down = abs(x - centre_x), abs(y - centre_y)
        distance = [np.hypot(across, down), np.maximum(across, down), across + down][rng.integers(3)]
        layers.append((distance < radius) * (t >= time) * np.exp(-abs(t - time) / rng.uniform(0.08, 0.25)))
    for opacity in layers:
        frames = frames + opacity[..., None] * (rng.uniform(130, 255, 3) - frames)
    return frames.round().astype(np.uint8)


def compose(path, sound, rng):
    """Write a clip in which `sound` is heard at each event, and return the events' times."""
    times, track = event_times(rng), torch.zeros(round(DURATION_S * RATE) + len(sound))
    for time in times:
        track[round(time * RATE) :][: len(sound)] += rng.uniform(0.5, 0.8) * sound
    with tempfile.TemporaryDirectory() as scratch:
        with VideoWriter(silent := Path(scratch, "silent.mp4"), rate=FPS) as writer:
            writer.write(draw(times, rng))
        add_sound(probe(silent), path, track.clamp(-1, 1).numpy(), RATE)
    return times


def write_set(folder, names, clips, seed):
    """Write these sounds, and that many clips of them, equally many of each kind. Return the rows of the clips."""
    if not folder.exists():
        rng, hits = np.random.default_rng(seed), {name: hit(name) for name in sorted(names)}
        rows = [{"file": f"{name}.flac", "caption": CAPTIONS[name]} for name in hits]
        with atomic_output(folder) as unfinished:
            for name, sound in hits.items():
                Audio(sound, RATE).save(unfinished / f"{name}.flac")
            for index in range(clips):
                kind, file = list(KINDS)[index % len(KINDS)], f"composed_{index:03d}.mkv"
                name = rng.choice([each for each in hits if kind_of(each) == kind])
                times = compose(unfinished / file, hits[name], rng)
                rows.append({"file": file, "caption": CAPTIONS[name], "kind": kind, "times_s": times})
            (unfinished / "captions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return [row for row in map(json.loads, (folder / "captions.jsonl").read_text().splitlines()) if "times_s" in row]


def write_data(folder):
    """Write `train` and `unseen` in `folder`, and return the keys of `flowaudio train foley` for them."""
    write_set(folder / "train", CAPTIONS.keys() - UNSEEN, clips=160, seed=0)
    write_set(folder / "unseen", UNSEEN, clips=8, seed=1)
    # The clips are only there for the timing. The sounds alone show what a prompt without a video means.
    return [f"data={folder / 'train'}", f"val_data={folder / 'unseen'}", "video_weight=0.25", "objective.drop_video=0"]


if __name__ == "__main__":
    print(*write_data(Path(sys.argv[1])))
