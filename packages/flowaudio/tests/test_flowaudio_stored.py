"""What version 0.1.0 stored. These samples must never be made again: users have such folders."""

import shutil
from pathlib import Path

import pytest
import torch
import yaml
from flowaudio_train_media import flowaudio
from safetensors.torch import load_file
from torch.testing import assert_close

from treadle.flowaudio import FlowAudio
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
