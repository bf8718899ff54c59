"""What versions 0.1.0 and 0.2.0 stored. These samples must never be made again: users have such folders."""

import shutil
from pathlib import Path

import pytest
import torch
import yaml
from flowaudio_train_media import flowaudio, tone, write_sound
from safetensors.torch import load_file
from torch.testing import assert_close

from treadle.flowaudio import Audio, FlowAudio
from treadle.flowaudio.data.store import open_store
from treadle.flowaudio.training import TrainConfig, train
from treadle.trainloop.config import to_yaml

STORED = Path(__file__).parent / "stored"
EXPECTED = load_file(STORED / "run-v1.expected.safetensors")


@torch.no_grad()
def velocity(source):
    model, latents = FlowAudio.from_pretrained(source, device="cpu"), torch.linspace(-1, 1, 640).view(1, 16, 40)
    return model.network(latents, torch.tensor([0.5]), text=model.parts.text.encode(["a bang"]))


@pytest.mark.parametrize("source", ["run-v1", "run-v1/model", "run-v1/checkpoints/step_000000020"])
def test_a_stored_model_computes_what_it_did(source):
    assert_close(velocity(STORED / source), EXPECTED["velocity"], atol=1e-4, rtol=0)


def test_a_stored_adapter_merges(tmp_path, capsys):
    flowaudio("export", "--model", STORED / "run-v1", "--adapter", STORED / "adapter-v1.safetensors", "-o", tmp_path)
    assert "warning" not in capsys.readouterr().err
    assert_close(velocity(tmp_path), EXPECTED["adapted"], atol=1e-4, rtol=0)
    assert (EXPECTED["adapted"] - EXPECTED["velocity"]).abs().max() > 1e-3


def test_a_stored_config_keeps_every_value(flattened):
    stored = flattened(yaml.safe_load((STORED / "run-v1/config.yaml").read_text()))
    read = flattened(yaml.safe_load(to_yaml(TrainConfig.from_arguments(str(STORED / "run-v1/config.yaml")))))
    assert {key: read[key] for key in stored} == stored


def test_a_stored_run_goes_on(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    stored = yaml.safe_load(Path("run-v1/summary.json").read_text())
    summary = train(TrainConfig.from_arguments("run-v1/config.yaml", "steps=22"))
    assert (summary["step"], summary["before"]) == (22, stored["before"])
    assert summary["after"]["loss"] == pytest.approx(stored["after"]["loss"], rel=0.1)
    assert not velocity("run-v1").equal(velocity(STORED / "run-v1"))


@pytest.fixture(scope="module")
def foley(tmp_path_factory):
    """A model folder that predicts data, with the `bands` codec. Most of its weights are 0, so that it packs small."""
    folder = tmp_path_factory.mktemp("foley")
    shutil.unpack_archive(STORED / "foley-v1.zip", folder)
    return folder


@torch.no_grad()
def foley_velocity(source, **options):
    model, latents = FlowAudio.from_pretrained(source, device="cpu", **options), torch.linspace(-1, 1, 128)
    return model.network(latents.view(1, -1, 8), torch.tensor([0.25]), text=model.parts.text.encode(["a bang"]))


def test_a_stored_foley_model_computes_what_it_did(foley):
    assert_close(
        foley_velocity(foley), load_file(STORED / "foley-v1.expected.safetensors")["velocity"], atol=1e-4, rtol=0
    )
    model = FlowAudio.from_pretrained(foley, device="cpu")
    assert (model.config.predicts, model.config.codec.kind) == ("data", "bands")
    assert model.card.history == ("Trained on 1 clip of 0.5 s, 0 with video and 1 with a caption.",)


@pytest.mark.filterwarnings("error")
def test_a_stored_adapter_knows_its_base_model_and_names_it_on_another(foley, tmp_path):
    adapter, expected = STORED / "adapter-foley-v1.safetensors", load_file(STORED / "foley-v1.expected.safetensors")
    assert_close(foley_velocity(foley, adapter=adapter), expected["adapted"], atol=1e-4, rtol=0)
    assert (expected["adapted"] - expected["velocity"]).abs().max() > 1e-3

    FlowAudio.from_pretrained(foley, device="cpu", adapter=adapter).save_pretrained(tmp_path / "other")
    with pytest.warns(UserWarning, match="foley-v1"):
        FlowAudio.from_pretrained(tmp_path / "other", device="cpu", adapter=adapter)


def test_a_stored_store_of_bands_has_what_the_codec_and_the_text_encoder_give(foley, tmp_path):
    store, model = open_store(STORED / "store-bands-v1"), FlowAudio.from_pretrained(foley, device="cpu")
    store.check(model.config, model.parts)
    assert [(clip.source, clip.caption) for clip in store.items] == [("tone.wav", "a tone")]
    write_sound(tmp_path / "tone.wav", tone(0.5, 300))  # The quiet bands hold the rounding to 16 bits.
    samples = Audio.load(tmp_path / "tone.wav").samples.flatten()
    wave = torch.nn.functional.pad(0.95 * samples / samples.abs().max(), (0, 16 * 512 - len(samples)))
    assert_close(store.read(0, "mean"), model.parts.codec.encode(wave[None]).mean[0], atol=1e-3, rtol=0)
    assert_close(store.read(0, "text", caption=1), model.parts.text.encode(["a hum"])[0])
