import math

import numpy as np
import pytest
import torch
from flowaudio_train_media import bursts, tone

from treadle.flowaudio import Audio
from treadle.flowaudio.data.groups import StoredClip
from treadle.flowaudio.data.media import SAMPLE_SOUNDS
from treadle.flowaudio.evaluation import distances
from treadle.flowaudio.evaluation.onsets import Onset, envelope_offset_s, find_onsets, onset_envelope, score_onsets
from treadle.flowaudio.evaluation.output_folder import clip_names


@pytest.mark.parametrize(("items", "width"), [(200, 6), (5, 30)])
def test_frechet_distance_equals_the_textbook_formula(items, width):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(items, width)), rng.normal(1, 2, (items + 3, width)) @ rng.normal(size=(width, width))
    cov_a, cov_b = np.cov(a.T), np.cov(b.T)
    root_trace = np.sqrt(np.linalg.eigvals(cov_a @ cov_b).real.clip(0)).sum()
    wanted = np.square(a.mean(0) - b.mean(0)).sum() + np.trace(cov_a + cov_b) - 2 * root_trace
    assert distances.frechet_distance(torch.tensor(a), torch.tensor(b)) == pytest.approx(wanted, rel=1e-6)
    assert distances.frechet_distance(torch.tensor(b), torch.tensor(b)) == pytest.approx(0, abs=1e-8)


def test_kl_and_inception_score_on_known_distributions():
    real, generated = torch.tensor([[0.5, 0.5]]).log(), torch.tensor([[0.9, 0.1]]).log() + 3
    assert distances.paired_kl(real, generated) == pytest.approx(0.5 * math.log(0.5 / 0.9) + 0.5 * math.log(5))
    assert distances.inception_score(100 * torch.eye(4).repeat(3, 1)) == pytest.approx(4)
    assert distances.inception_score(generated.repeat(5, 1)) == pytest.approx(1)


def test_log_spectral_distance_of_a_gain_is_that_gain():
    noise = 0.1 * torch.randn(8000, generator=torch.Generator().manual_seed(0))
    assert distances.log_spectral_distance(noise, 10 * noise, 16_000) == pytest.approx(20, abs=0.01)
    assert distances.log_spectral_distance(0 * noise, 0 * noise, 16_000) == 0


@pytest.mark.parametrize("rate", [16_000, 44_100])
@pytest.mark.parametrize("name", ["bd_haus", "drum_cymbal_closed", "drum_tom_hi_hard", "tabla_na"])
def test_onsets_of_real_hits_are_found_at_their_times(name, rate):
    hit, track, times_s = (
        Audio.load(SAMPLE_SOUNDS / f"{name}.flac", sample_rate=rate).samples,
        torch.zeros(3 * rate),
        [0, 0.5, 1.23],
    )
    for time_s, gain in zip(times_s, [0.5, 0.2, 0.4], strict=True):
        track[round(time_s * rate) :][: len(hit)] += gain * hit
    assert [onset.time_s for onset in find_onsets(onset_envelope(track, rate))] == pytest.approx(times_s, abs=0.03)


def test_silence_has_no_onset_and_a_steady_sound_only_its_start():
    assert find_onsets(onset_envelope(torch.zeros(16_000), 16_000)) == []
    for steady in (tone(1.0), 0.1 * torch.randn(16_000, generator=torch.Generator().manual_seed(0))):
        assert [onset.time_s for onset in find_onsets(onset_envelope(steady, 16_000))] == pytest.approx([0], abs=0.02)


def test_onset_scores_of_a_worked_example():
    # By strength: right, a second claim on the same real onset, right, too late. One real onset is missed.
    first = [Onset(1.0), Onset(2.0)], [Onset(1.05, 9), Onset(0.98, 8), Onset(2.1, 7)]
    second = [Onset(0.5)], [Onset(0.62, 6)]
    assert score_onsets([first, second]) == pytest.approx(
        {"onset_accuracy": 0.5, "onset_f1": 2 * 2 / (3 + 4), "onset_ap": (1 / 1 + 2 / 3) / 3}
    )
    assert score_onsets([([], [])]) == {"onset_accuracy": 1.0, "onset_f1": None, "onset_ap": None}


@pytest.mark.parametrize("late_s", [-0.2, 0.0, 0.13])
def test_the_offset_is_how_late_the_sound_is(late_s):
    real = onset_envelope(bursts([0.3, 0.8, 1.5], 2), 16_000)
    generated = onset_envelope(bursts([time + late_s for time in (0.3, 0.8, 1.5)], 2, seed=1), 16_000)
    assert envelope_offset_s(real, generated) == pytest.approx(late_s, abs=0.011)
    assert envelope_offset_s(real, 0 * generated) is None


def test_clip_names_are_plain_unique_and_keep_a_video_s_own():
    sources = [("-abc_000010.mp4", 0), ("a.wav", 0), ("A.mp4", 0), ("a.wav", 2), ("../=b(1)", 0), ("x.y", 0)]
    names = clip_names([StoredClip(source, start_s, "", False) for source, start_s in sources])
    assert names == ["-abc_000010", "a", "A-2", "a_2000", "_.__b_1_", "x.y"]
