"""What version 0.1.0 stored. These samples must never be made again: users have such folders."""

import shutil
from pathlib import Path

import pytest
import yaml
from safetensors.torch import load_file
from torch.testing import assert_close

from treadle.trainloop.config import to_yaml
from treadle.videotokenizer import Tokenizer
from treadle.videotokenizer.training import TrainConfig, train

STORED = Path(__file__).parent / "stored"


@pytest.mark.parametrize("source", ["run-v1", "run-v1/model", "run-v1/checkpoints/step_000000002"])
def test_a_stored_model_computes_what_it_did(source):
    model, expected = (
        Tokenizer.from_pretrained(STORED / source, device="cpu"),
        load_file(STORED / "run-v1.expected.safetensors"),
    )
    assert_close(model.encode(expected["pixels"]), expected["latents"], atol=1e-4, rtol=0)
    assert_close(model.decode(expected["latents"]), expected["decoded"], atol=1e-4, rtol=0)
    assert len(model.latent_stats.mean) == len(model.latent_stats.std) == 2


def test_a_stored_config_keeps_every_value(flattened):
    stored = flattened(yaml.safe_load((STORED / "run-v1/config.yaml").read_text()))
    read = flattened(yaml.safe_load(to_yaml(TrainConfig.from_arguments(str(STORED / "run-v1/config.yaml")))))
    assert {key: read[key] for key in stored} == stored


def test_a_stored_run_goes_on(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    stored = yaml.safe_load(Path("run-v1/summary.json").read_text())
    summary = train(TrainConfig.from_arguments("run-v1/config.yaml", "steps=4"))
    assert (summary["step"], summary["before"]) == (4, stored["before"])
    assert summary["after"]["psnr"] > stored["after"]["psnr"]
