"""Adapters and model cards: what one user hands to another."""

import json

import pytest
import torch
from flowaudio_standins import small_model, write_mmaudio_files
from flowaudio_train_media import QUICK, flowaudio, refusal, write_media
from huggingface_hub import ModelCard
from torch.testing import assert_close

from treadle.flowaudio import Audio, FlowAudio
from treadle.flowaudio.training import TrainConfig

TUNING = [*QUICK, "optimizer.lr=0.01", "steps=2"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds the run `base`, and the run `lora`, which adapts it to one clip."""
    folder = tmp_path_factory.mktemp("sharing")
    media, one = write_media(folder / "media", videos=1, sounds=3), write_media(folder / "one", videos=1, sounds=0)
    flowaudio("train", *TUNING, "inference.every=9", f"data={media}", f"run_dir={folder / 'base'}")
    watched = ["previews.count=1", "inference.every=1000", "lora.rank=2"]
    flowaudio("train", *TUNING, *watched, f"init_from={folder / 'base'}", f"data={one}", f"run_dir={folder / 'lora'}")
    return folder


def weights(source, **options):
    return FlowAudio.from_pretrained(source, device="cpu", **options).network.state_dict()


def test_one_clip_is_enough_to_fine_tune(folder, capsys):
    summary = json.loads((folder / "lora/summary.json").read_text())
    assert (summary["step"], summary["before"], summary["after"]) == (2, None, None)
    flowaudio("train", folder / "lora/config.yaml", "steps=3", f"run_dir={folder / 'again'}")
    out, err = capsys.readouterr()
    assert "Trained for 3 steps, without validation" in out and "warning" not in err
    assert "Training on 1 clip (" in err and "Trained on 1 clip of" in (folder / "lora/model/README.md").read_text()


def test_a_val_fraction_of_0_trains_on_everything(folder, tmp_path, capsys):
    flowaudio("train", *TUNING, "val_fraction=0", f"data={folder / 'media'}", f"run_dir={tmp_path}")
    assert "Training on 4 clips (1 with video), without validation." in capsys.readouterr().err


@pytest.mark.filterwarnings("error")
def test_an_adapter_s_strength_scales_its_update(folder):
    base, tuned = weights(folder / "base"), weights(folder / "lora")
    assert any(not base[key].equal(tuned[key]) for key in base)
    for scale, adapter in ((0, "lora"), (0.7, "lora/adapter.safetensors"), (1, "lora")):
        adapted = weights(folder / "base", adapter=folder / adapter, adapter_scale=scale)
        assert_close(adapted, {key: torch.lerp(base[key], tuned[key], scale) for key in base}, atol=1e-6, rtol=0)


def test_the_command_takes_an_adapter_by_flag(folder, tmp_path, capsys):
    command = ["generate", "--prompt", "a bang", "--steps", 2, "--device", "cpu", "--model", folder / "base"]
    flowaudio(*command, "-o", tmp_path / "a.flac", "--adapter", folder / "lora", "--adapter-scale", 50)
    model = FlowAudio.from_pretrained(folder / "base", device="cpu", adapter=folder / "lora", adapter_scale=50)
    assert Audio.load(tmp_path / "a.flac").samples.allclose(model.generate(prompt="a bang", steps=2).samples, atol=2e-4)
    assert "but no adapter" in refusal(capsys, *command, "-o", tmp_path / "b.flac", "--adapter-scale", 0.5)


def test_an_adapter_names_its_base_model_to_any_other(folder, tmp_path):
    name = "Its base model is base."
    FlowAudio(TrainConfig.from_arguments(*QUICK).model).save_pretrained(tmp_path / "alike")
    with pytest.warns(UserWarning, match=f"another model's weights.*{name}"):
        weights(tmp_path / "alike", adapter=folder / "lora")
    small_model(width=32).save_pretrained(tmp_path / "wider")
    with pytest.raises(ValueError, match=f"does not fit.*{name}"):
        weights(tmp_path / "wider", adapter=folder / "lora")


def test_a_run_s_card_has_its_data_and_scores_and_no_path(folder, tmp_path):
    card = ModelCard.load(folder / "base/model/README.md")
    loss = json.loads((folder / "base/summary.json").read_text())["after"]["loss"]
    assert "Trained on 3 clips of 0.5 s, 1 with video and 3 with a caption." in card.text
    assert f"| loss | {loss:.4g} |" in card.text and r"log\_spectral\_distance\_db" in card.text
    assert card.data.license is None and "text-to-audio" in card.data.tags and folder.name not in str(card)
    flowaudio("export", "--model", folder / "base", "-o", tmp_path / "same")
    assert (tmp_path / "same/README.md").read_text() == (folder / "base/model/README.md").read_text()


@pytest.mark.parametrize("change", [["--no-ema"], ["--adapter", "lora"]])
def test_other_weights_do_not_get_the_scores(folder, tmp_path, monkeypatch, change):
    monkeypatch.chdir(folder)
    flowaudio("export", "--model", "base", *change, "-o", tmp_path)
    text = ModelCard.load(tmp_path / "README.md").text
    assert "Trained on 3 clips" in text and "Scores" not in text


def test_mmaudio_s_licence_carries_over_even_to_a_model_with_other_parts(folder, tmp_path):
    files = write_mmaudio_files(tmp_path / "files")
    parts = ["model.codec.kind=mel", *(f"model.{role}.kind=small" for role in ("clip", "sync", "text"))]
    quick = [each for each in TUNING if not each.startswith("model.") or "duration" in each]
    command = ["train", *quick, *parts, f"init_from={files}", f"data={folder / 'one'}", f"run_dir={tmp_path / 'run'}"]
    flowaudio(*command)
    flowaudio(*command, "steps=3")
    flowaudio("export", "--model", tmp_path / "run", "-o", tmp_path / "out")
    card = ModelCard.load(tmp_path / "out/README.md")
    assert (card.data.base_model, card.data.license) == ("hkchengrex/MMAudio", "cc-by-nc-4.0")
    assert "No commercial use" in card.text and card.text.count("Trained on") == 1


def test_a_folder_that_refers_to_local_files_says_so(tmp_path):
    model = FlowAudio.from_pretrained(write_mmaudio_files(tmp_path / "files"), device="cpu")
    for with_parts in (False, True):
        model.save_pretrained(tmp_path / "saved", with_parts=with_parts)
        assert ("refers to files outside it" in (tmp_path / "saved/README.md").read_text()) != with_parts


def test_saving_again_keeps_a_card_that_was_edited(tmp_path):
    (model := small_model()).save_pretrained(tmp_path)
    (tmp_path / "README.md").write_text(edited := (tmp_path / "README.md").read_text().replace("Origin", "Mine"))
    with pytest.warns(UserWarning, match="your own"):
        model.save_pretrained(tmp_path)
    assert (tmp_path / "README.md").read_text() == edited
