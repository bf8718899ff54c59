"""Train the default flowaudio model on composed clips, and score its timing and its choice of sound on unseen ones.

The controls score the same model with the videos, and with the captions, dealt to other clips.
Arguments: a working folder (default runs/flowaudio_quality), then any `key=value` of `flowaudio train`.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import torch
from _commands import pace
from _composed_clips import CLASSES, DURATION_S, FPS, RATE, compose

from treadle.flowaudio import Audio, FlowAudio
from treadle.flowaudio.cli import main as flowaudio
from treadle.flowaudio.evaluation.onsets import Onset, find_onsets, onset_envelope, score_onsets
from treadle.flowaudio.sound.mel import LogMel, spectrogram
from treadle.videotokenizer.video import VideoWriter, probe

TRAINING_CLIPS, TEST_CLIPS = 600, 120
MEL = LogMel(RATE)


def onsets_of(audio):
    return find_onsets(onset_envelope(*audio))


def timbre(audio):
    """The shape of the spectrum over the 128 ms from the strongest onset, in dB, whatever its level."""
    strongest = max(onsets_of(audio), key=lambda onset: onset.strength, default=Onset(0.0))
    first = round(strongest.time_s * RATE / MEL.hop)
    level = 10 * (100 ** MEL(audio.samples[None])[0, :, first : first + 8]).mean(1).log10()
    level = (level - level.max()).clamp(min=-50)
    return level - level.mean()


def score(sounds, rows, examples):
    """Onset F1 against the true event times, and how often the nearest real example is of the true class."""
    timing = score_onsets(
        [([Onset(t) for t in row["times_s"]], onsets_of(sound)) for sound, row in zip(sounds, rows, strict=True)]
    )
    captions, timbres = zip(*examples, strict=True)
    nearest = torch.cdist(torch.stack([timbre(sound) for sound in sounds]), torch.stack(timbres)).argmin(1)
    return timing["onset_f1"], np.mean([captions[i] == row["caption"] for i, row in zip(nearest, rows, strict=True)])


def draw(path, videos, real, generated):
    """A column per clip: eight of its frames, then the spectrograms of its real and its generated sound."""
    columns = []
    for video, *sounds in zip(videos, real, generated, strict=True):
        frames = probe(video).clip(size=(32, 32))[np.linspace(3, DURATION_S * FPS - 3, 8).astype(int)]
        rows = [np.concatenate(frames, axis=1), *map(spectrogram, sounds)]
        columns.append(
            np.concatenate([np.pad(row[:, :250], ((0, 4), (0, 4), (0, 0)), constant_values=255) for row in rows])
        )
    with VideoWriter(path) as writer:
        writer.write(np.concatenate(columns, axis=1)[None])


def train(folder, settings):
    compose(folder / "train", TRAINING_CLIPS, seed=0)
    wall, cpu = time.perf_counter(), time.process_time()
    if flowaudio(["train", f"data={folder / 'train'}", f"run_dir={folder / 'run'}", *settings]):
        sys.exit(1)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    print(f"train, with extraction: {wall:.0f} s, {cpu:.0f} s of CPU on {torch.get_num_threads()} threads")
    print(pace(folder / "run"))


def report(folder):
    training, test = compose(folder / "train", TRAINING_CLIPS, seed=0), compose(folder / "test", TEST_CLIPS, seed=1)
    model = FlowAudio.from_pretrained(folder / "run")
    examples = [
        (row["caption"], timbre(Audio.load(folder / "train" / name))) for name, row in list(training.items())[:120]
    ]
    rows, videos = list(test.values()), [folder / "test" / name for name in test]
    same, shuffled = range(len(rows)), np.random.default_rng(0).permutation(len(rows))

    def generated(video_order, caption_order):
        pairs = enumerate(zip(video_order, caption_order, strict=True))
        return [model.generate(videos[v], rows[c]["caption"], seed=seed) for seed, (v, c) in pairs]

    sounds = {
        "real sound": [Audio.load(video) for video in videos],
        "model": generated(same, same),
        "model, videos shuffled": generated(shuffled, same),
        "model, captions shuffled": generated(same, shuffled),
    }
    print(f"{len(rows)} unseen clips, {len(CLASSES)} classes\n{'':26}onset F1  class accuracy")
    scores = {name: score(each, rows, examples) for name, each in sounds.items()}
    for name, (f1, accuracy) in scores.items():
        print(f"{name:26}{f1:8.3f}{accuracy:16.3f}")
    (folder / "scores.json").write_text(json.dumps(scores, indent=2))
    draw(folder / "clips.png", *(each[: len(CLASSES)] for each in (videos, sounds["real sound"], sounds["model"])))


if __name__ == "__main__":
    workplace = Path(sys.argv[1] if len(sys.argv) > 1 else "runs/flowaudio_quality")
    train(workplace, sys.argv[2:])
    report(workplace)
