"""Weights and recordings that change under a model or a cache, and outputs that would cost someone a file."""

import re
import shutil
import warnings

import numpy as np
import pytest
import torch
from flowaudio_standins import write_mmaudio_files
from flowaudio_train_media import (
    QUICK,
    contents,
    disk_full_after,
    flowaudio,
    refusal,
    tone,
    write_media,
    write_mmaudio_store,
    write_sound,
)

from treadle.flowaudio import Audio, FlowAudio, ModelConfig
from treadle.flowaudio.data.dataset import FeatureDataset
from treadle.flowaudio.data.store import open_store
from treadle.flowaudio.evaluation.embedders import LogMelEmbedder
from treadle.flowaudio.training import data
from treadle.videotokenizer import PRESETS, Tokenizer


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(data, "_MIN_VALIDATION_ITEMS", 1)
    monkeypatch.chdir(tmp_path)
    write_media(tmp_path / "media", videos=0, sounds=3)
    return tmp_path


TRAIN = ["train", *QUICK, "ema.tracked=[]", "data=media", "run_dir=run"]


def test_a_model_knows_the_tokenizer_that_it_was_trained_with(folder, capsys):
    def train_further(half):
        for name, parameter in tokenizer.named_parameters():
            parameter.data *= 1.1 if name.startswith(half) else 1
        tokenizer.save_pretrained("tokenizer")

    def generate(source, dtype=torch.float32):
        with warnings.catch_warnings(action="error"):
            FlowAudio.from_pretrained(source, device="cpu", dtype=dtype).generate(
                "media/video0.mkv", steps=1, duration_s=0.1
            )

    (tokenizer := Tokenizer(PRESETS["tiny-CV"])).save_pretrained("tokenizer")
    run = [*TRAIN, "steps=0", "model.sync.kind=tokenizer", "model.sync.source=tokenizer"]
    flowaudio(*run)
    write_media(folder / "media", videos=1, sounds=0)
    train_further("decoder")
    generate("run")
    for dtype in (torch.bfloat16, torch.float16):
        model = FlowAudio.from_pretrained("run/model", device="cpu", dtype=dtype)
        assert model.parts.local_digests() == model.config.trained_with != {}

    train_further("encoder")
    changed = f"The weights in {folder / 'tokenizer'} are not those that the model's sync was trained with"
    for source in ("run", "run/model"):
        with pytest.raises(UserWarning, match=changed):
            generate(source)
    assert changed in refusal(capsys, *run)
    (folder / "media/video0.mkv").unlink()
    tuning = ["train", "init_from=run", "data=media", "run_dir=lora", "lora.rank=1"]
    assert "LoRA cannot adapt to another model.sync" in refusal(capsys, *tuning)
    flowaudio("export", "--model", "run", "-o", "exported")
    assert changed in capsys.readouterr().err


def test_statistics_are_not_misled_by_clips_that_come_in_a_pattern(monkeypatch):
    class LoudEveryFourth:
        def read(self, row, name):
            return torch.full((1, 1), float(row % 4 == 0))

    monkeypatch.setattr(data, "_STATISTICS_CLIPS", 500)
    mean, _ = data.latent_statistics([FeatureDataset(LoudEveryFourth(), range(2000), {})], [1.0])
    assert float(mean) == pytest.approx(0.25, abs=0.06)


def test_an_mmaudio_store_is_told_from_one_with_other_features(folder):
    arrays = write_mmaudio_store(folder / "store", with_video=False)
    before = open_store(folder / "store")
    np.flip(arrays["text_features"], 0).tofile(folder / "store/text_features.memmap")
    after = open_store(folder / "store")
    fingerprints = {FeatureDataset(store, range(2), {}).fingerprint for store in (before, after)}
    assert before.key == after.key and len(fingerprints) == 2


def test_a_run_says_when_its_held_out_clips_change_and_leaves_a_user_s_file_alone(folder, capsys):
    held_out = write_media(folder / "held_out", videos=0, sounds=1)
    run = [*TRAIN, "val_data=held_out", "inference.every=1"]
    flowaudio(*run, "steps=1")
    write_sound(held_out / "sound0.wav", tone(0.3, 2000))
    (notes := folder / "run/inference/latest/generated/notes.txt").write_text("mine")
    assert "held-out clips have changed" not in capsys.readouterr().err
    flowaudio(*run, "steps=2")
    err = capsys.readouterr().err
    assert "held-out clips have changed" in err and "scored but not written" in err
    assert notes.exists()


def test_evaluate_s_cache_follows_the_recordings_and_its_output_spares_its_inputs(folder, capsys, monkeypatch):
    FlowAudio(ModelConfig(width=16, heads=2, duration_s=0.5)).save_pretrained("model")
    flowaudio("extract", "media", "-o", "store", "--model", "model", "--no-normalize")
    options = ["--model", "model", "--steps", 1, "--cache", "cache", "-o", "out"]
    flowaudio("evaluate", "store", "--media", "media", *options)
    write_sound(folder / "media/sound1.wav", tone(0.5, 2000))
    flowaudio("evaluate", "store", "--media", "media", *options)
    assert "media/sound1.wav has changed since its clips were extracted" in capsys.readouterr().err
    assert Audio.load("out/real/sound1.flac").samples.equal(Audio.load("media/sound1.wav").samples)

    embed, calls = LogMelEmbedder.__call__, []
    monkeypatch.setattr(LogMelEmbedder, "__call__", lambda self, audio: calls.append(1) or embed(self, audio))
    write_sound(shutil.copytree(folder / "media", folder / "copy") / "a.wav", tone(0.5, 3000))
    flowaudio("evaluate", "copy", *options)
    assert len(calls) == 4 + 1  # Each generated sound, and the one new recording.

    before = contents(folder / "out")
    for cached in folder.glob("cache/real/*/*"):
        cached.write_bytes(b"torn")
    flowaudio("evaluate", "copy", *options)
    for inputs in (["out/real"], ["media", "--captions", "out/captions.csv"]):
        assert "would be lost" in refusal(capsys, "evaluate", *inputs, *options)
    assert contents(folder / "out") == before


def test_export_replaces_neither_its_source_nor_a_run(folder, capsys):
    flowaudio(*TRAIN, "steps=0")
    shutil.copytree("run/model", "model")
    before = contents(folder)
    for source, output in [("run/checkpoints", "run/model"), ("model/config.json", "model"), ("model", "run")]:
        assert "Choose another output" in refusal(capsys, "export", "--model", source, "-o", output)
    assert contents(folder) == before


def test_a_save_that_fails_leaves_the_old_model_with_its_own_parts(folder):
    model = FlowAudio.from_pretrained(write_mmaudio_files(folder / "files"), device="cpu")
    model.save_pretrained("model")
    (folder / "model/README.md").write_text("mine")
    before = contents(folder / "model")
    model.parts.codec._vocoder.conv_pre.weight.data *= 2
    old = FlowAudio.from_pretrained("model", device="cpu").parts.codec
    assert old.identity == model.parts.codec.identity and old.decoder_identity != model.parts.codec.decoder_identity
    with disk_full_after(max(map(len, before.values())) - 1), pytest.raises(OSError, match="Cannot write"):
        model.save_pretrained("model")
    assert contents(folder / "model") == before
    model.save_pretrained("model")
    after = contents(folder / "model")
    assert after.keys() == before.keys()
    assert [name for name in after if after[name] != before[name]] == ["vocoder.safetensors"]


@pytest.mark.parametrize(
    "command",
    ["generate --prompt a --steps 1 -o out.wav", "evaluate store --steps 1 --cache cache -o out", "export -o out"],
)
def test_a_full_disk_is_one_line_that_names_the_file_and_leaves_no_litter(folder, capsys, command):
    FlowAudio(ModelConfig(width=16, heads=2, duration_s=0.5)).save_pretrained("model")
    flowaudio("extract", "media", "-o", "store", "--config", "model.duration_s=0.5")
    before = contents(folder)
    with disk_full_after(3000):
        line = refusal(capsys, *command.split(), "--model", "model")
    assert re.search("Cannot write (out|cache/real)", line) and "partial" not in line
    assert contents(folder) == before and not list(folder.rglob(".*"))
