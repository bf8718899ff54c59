"""Composed clips for flowaudio_quality.py: drawn events, with real hits placed at their times.

A shape lights up and fades at each event, over a ball that drifts all the time. Colours, sizes and places are random
and say nothing of the sound, so only the caption can name the hit, and only the picture can time it.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch

from treadle.flowaudio import Audio
from treadle.flowaudio.data.media import SAMPLE_SOUNDS
from treadle.videotokenizer.video import VideoWriter, add_sound, probe

RATE, FPS, SIZE, DURATION_S = 16_000, 25, 64, 2.0
CLASSES = {
    "a bass drum": ["bd_haus", "bd_klub", "bd_tek", "bd_zum"],
    "a snare drum": ["drum_snare_hard", "drum_snare_soft", "sn_zome"],
    "a hi-hat": ["drum_cymbal_closed", "drum_cymbal_pedal"],
    "a cowbell": ["drum_cowbell"],
    "a tom": ["drum_tom_hi_hard", "drum_tom_mid_hard"],
    "a finger snap": ["perc_snap", "perc_snap2"],
}


def hit(name):
    samples = Audio.load(SAMPLE_SOUNDS / f"{name}.flac").samples
    return samples / samples.abs().max()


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


def compose(folder: Path, count: int, seed: int) -> dict:
    """Write `count` clips, equally many of each class, and their captions. Return each file's caption and times."""
    table = folder / "captions.jsonl"
    if not table.exists():
        folder.mkdir(parents=True, exist_ok=True)
        hits = {name: hit(name) for names in CLASSES.values() for name in names}
        rng, rows = np.random.default_rng(seed), []
        with tempfile.TemporaryDirectory() as scratch:
            for index in range(count):
                caption, times = list(CLASSES)[index % len(CLASSES)], event_times(rng)
                sound, track = hits[rng.choice(CLASSES[caption])], torch.zeros(round((DURATION_S + 2) * RATE))
                for time in times:
                    track[round(time * RATE) :][: len(sound)] += rng.uniform(0.5, 0.8) * sound
                with VideoWriter(Path(scratch, "silent.mkv"), rate=FPS) as writer:
                    writer.write(draw(times, rng))
                name = f"{index:04d}.mkv"
                add_sound(probe(Path(scratch, "silent.mkv")), folder / name, track.clamp(-1, 1).numpy(), RATE)
                rows.append({"file": name, "caption": caption, "times_s": times})
        table.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {row["file"]: row for row in map(json.loads, table.read_text().splitlines())}
