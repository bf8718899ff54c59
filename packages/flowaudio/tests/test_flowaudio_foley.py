"""The ready config `foley`: its augmentation, and that it learns to follow a prompt."""

import pytest
import torch
from flowaudio_train_media import bursts, flowaudio, tone, write_sound

from treadle.flowaudio import CodecConfig, FlowAudio
from treadle.flowaudio.parts.codecs import BandCodec
from treadle.flowaudio.training.augment import augmented
from treadle.flowaudio.training.config import AugmentConfig

CODEC = BandCodec(CodecConfig("bands", channels=80))
SMALL = ["model.duration_s=0.25", "model.width=32", "model.heads=2", "model.joint_blocks=1", "model.fused_blocks=1"]


@pytest.fixture
def batch(device):
    torch.manual_seed(0)
    latents = CODEC.encode(tone(0.128, 1000)[None]).mean
    return {"mean": latents.repeat(64, 1, 1).to(device), "text": torch.ones(64, 16, 4, device=device)}


def test_a_change_of_level_is_in_decibels(batch):
    before, after = (
        each["mean"] ** (2 / CODEC.exponent) for each in (batch, augmented(batch, AugmentConfig(gain_db=6)))
    )
    decibels = 10 * (after.sum((1, 2)) / before.sum((1, 2))).log10()
    assert -6.001 < decibels.min() < -5 and 5 < decibels.max() < 6.001


def test_pitch_moves_both_ways_and_whole_words_are_dropped(batch):
    changed = augmented(batch, AugmentConfig(shift_bands=2, drop_words=0.25))
    assert set((changed["mean"][:, 1].argmax(1) - batch["mean"][:, 1].argmax(1)).tolist()) == {-2, -1, 0, 1, 2}
    assert set(changed["text"].sum(2).flatten().tolist()) == {0, 4}
    assert changed["text"].mean().item() == pytest.approx(0.75, abs=0.05)


def test_without_augmentation_no_random_number_is_drawn(batch):
    state = torch.get_rng_state()
    assert augmented(batch, AugmentConfig())["mean"] is batch["mean"]
    assert torch.get_rng_state().equal(state)


def test_it_learns_which_sound_a_prompt_names(tmp_path):
    sounds = {"a hum": tone(0.25, 200), "a hiss": bursts([0, 0.05, 0.1, 0.15, 0.2], 0.25)}
    for index, (caption, samples) in enumerate(sounds.items()):
        write_sound(tmp_path / f"media/{index}.wav", samples)
        (tmp_path / f"media/{index}.txt").write_text(caption)
    quick = ["steps=100", "optimizer.lr=3e-3", "val_fraction=0", "previews.count=0", "ema.tracked=[]"]
    flowaudio("train", "foley", *SMALL, *quick, f"data={tmp_path / 'media'}", f"run_dir={tmp_path / 'run'}")
    model = FlowAudio.from_pretrained(tmp_path / "run", device="cpu")
    for prompt, is_low in (("a hum", True), ("a hiss", False)):
        for sound in model.variations(range(3), prompt=prompt, fast=True):
            power = torch.fft.rfft(sound.samples).abs().square()
            assert (power[:125].sum() > power[125:].sum()) == is_low  # Below and above 500 Hz.


def test_fine_tuning_without_its_objective_is_warned_of(tmp_path, caplog):
    write_sound(tmp_path / "media/hum.wav", tone(0.25, 200))
    quick = ["steps=1", "previews.count=0", "ema.tracked=[]", f"data={tmp_path / 'media'}"]
    flowaudio("train", "foley", *SMALL, *quick, f"run_dir={tmp_path / 'base'}")
    assert "learns poorly" not in caplog.text
    flowaudio("train", *quick, f"init_from={tmp_path / 'base'}", f"run_dir={tmp_path / 'tuned'}")
    assert "learns poorly" in caplog.text
