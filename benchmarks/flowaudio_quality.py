"""Train `foley` as the demo does, and score how it follows a prompt, and how it times hits that it never heard.

The controls score the same sounds against shuffled prompts, and against the events of other clips.
Arguments: a working folder (default runs/flowaudio_quality), then any `key=value` of `flowaudio train`.
A finished run in FOLDER/audio, such as the demo's, is scored as it is.
"""

import sys
import time
from pathlib import Path

import numpy as np
import torch
from _commands import pace

from treadle.flowaudio import Audio, FlowAudio
from treadle.flowaudio.cli import main as flowaudio
from treadle.flowaudio.evaluation.onsets import Onset, find_onsets, onset_envelope, score_onsets
from treadle.flowaudio.sound.mel import LogMel

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from composed_clips import CAPTIONS, KINDS, RATE, UNSEEN, hit, kind_of, write_data, write_set

SEEDS, TEST_CLIPS, TOLERANCE_S = 32, 120, 0.04
MEL = LogMel(RATE)


def spectrum(audio):
    """The shape of a sound's mean mel spectrum, in dB over a range of 60, whatever its level."""
    samples = torch.nn.functional.pad(audio.resample(RATE).samples, (0, MEL.fft_size))
    level = 10 * (100 ** MEL(samples[None])[0]).mean(1).log10()
    level = (level - level.max()).clamp(min=-60)
    return level - level.mean()


def judged(sounds):
    """The kind of the sample sound whose spectrum is nearest to each sound's."""
    names = [name for name in CAPTIONS if kind_of(name)]
    real = torch.stack([spectrum(Audio(hit(name), RATE)) for name in names])
    nearest = torch.cdist(torch.stack([spectrum(sound) for sound in sounds]), real).argmin(1)
    return np.array([kind_of(names[index]) for index in nearest])


def onset_f1(sounds, rows):
    events = ([Onset(time_s) for time_s in row["times_s"]] for row in rows)
    onsets = (find_onsets(onset_envelope(*sound)) for sound in sounds)
    return score_onsets(list(zip(events, onsets, strict=True)), TOLERANCE_S)["onset_f1"]


def train(folder, settings):
    data, began = write_data(folder / "composed"), time.perf_counter()
    if flowaudio(["train", "foley", *data, f"run_dir={folder / 'audio'}", *settings]):
        sys.exit(1)
    print(f"train, with extraction: {time.perf_counter() - began:.0f} s on {torch.get_num_threads()} threads")
    print(pace(folder / "audio"))


def report(folder):
    model, rng = FlowAudio.from_pretrained(folder / "audio"), np.random.default_rng(0)
    prompts = np.repeat(list(KINDS), SEEDS)
    kinds = judged([sound for prompt in KINDS for sound in model.variations(range(SEEDS), prompt=prompt)])
    right = kinds == prompts
    print(f"Of the prompted kind, over {SEEDS} seeds: {right.mean():.1%}", end="")
    print(f" ({', '.join(f'{kind} {right[prompts == kind].mean():.0%}' for kind in KINDS)})")
    print(f"  over the first 8 seeds: {right.reshape(len(KINDS), -1)[:, :8].mean():.1%}")
    print(f"  control, prompts shuffled: {(kinds == rng.permutation(prompts)).mean():.1%}")

    test = folder / "composed/test"
    rows = write_set(test, UNSEEN, TEST_CLIPS, seed=2)
    sounds = [model.generate(test / row["file"], row["kind"], seed=seed) for seed, row in enumerate(rows)]
    print(f"Onset F1 within {1000 * TOLERANCE_S:.0f} ms, on {len(rows)} unseen clips: {onset_f1(sounds, rows):.3f}")
    print(f"  control, clips shuffled: {onset_f1(sounds, rng.permutation(rows)):.3f}")
    print(f"  the real sound: {onset_f1([Audio.load(test / row['file']) for row in rows], rows):.3f}")
    print(f"  of the prompted kind: {(judged(sounds) == [row['kind'] for row in rows]).mean():.1%}")


if __name__ == "__main__":
    workplace = Path(sys.argv[1] if len(sys.argv) > 1 else "runs/flowaudio_quality")
    if not (workplace / "audio/model").exists():
        train(workplace, sys.argv[2:])
    report(workplace)
