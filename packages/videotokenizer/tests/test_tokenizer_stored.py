"""What versions 0.1.0 and 0.2.0 stored. These samples must never be made again: users have such folders."""

import shutil
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file
from tokenizer_fixtures import command
from torch.testing import assert_close

from treadle.checkpointing import Checkpointer
from treadle.trainloop.config import to_yaml
from treadle.videotokenizer import TokenFile, Tokenizer, media_index
from treadle.videotokenizer.training import TrainConfig, train
from treadle.videotokenizer.training.optimizers import build_optimizer
from treadle.videotokenizer.video import probe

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


def test_stored_statistics_by_frame_normalise_each_frame():
    model = Tokenizer.from_pretrained(STORED / "model-frame-stats-v1", device="cpu")
    normalized = model.normalize(torch.full((1, 4, 3, 1, 1), 5.0))
    # Channel c has the means (c, 1) and the deviations (1, 2). A later frame takes the last of each.
    assert normalized.flatten(2)[0].tolist() == [[5 - channel, 2, 2] for channel in range(4)]


def test_a_stored_index_spares_probing_a_copy_of_its_file(tmp_path, monkeypatch):
    index = media_index.MediaIndex(Path(shutil.copy(STORED / "index-v2.json", tmp_path)))
    clip = Path(shutil.copy(STORED / "clip.mkv", tmp_path / "copy.mkv"))
    monkeypatch.setattr(media_index, "probe", lambda path: pytest.fail(f"{path} was probed."))
    index.update([clip])
    assert_close(index.video(clip).clip(11, 3), probe(clip).clip(11, 3))


def test_a_batch_keeps_a_stored_token_file_that_has_its_input_s_hash(tmp_path):
    (tmp_path / "videos").mkdir()
    shutil.copy(STORED / "clip.mkv", tmp_path / "videos")
    (stored,) = shutil.copytree(STORED / "tokens-hashed-v1", tmp_path / "tokens").iterdir()
    written = stored.stat().st_mtime_ns
    arguments = ("encode", tmp_path / "videos", "--model", STORED / "run-v1", "--device", "cpu")
    for output in ("tokens", "again"):
        command(*arguments, "-o", tmp_path / output)
    assert stored.stat().st_mtime_ns == written
    assert_close(
        TokenFile.open(stored).read(), TokenFile.open(tmp_path / "again" / stored.name).read(), atol=1e-4, rtol=0
    )


def train_with_soap(folder, steps):
    model, settings = torch.nn.Conv2d(2, 3, 2), ("optimizer.name=soap", "optimizer.lr=0.05", "optimizer.warmup=0")
    optimizer, _ = build_optimizer(model, TrainConfig.from_arguments(*settings).optimizer, 100)
    with Checkpointer(folder) as checkpoints:
        for step in range(checkpoints.load(state := {"model": model, "optimizer": optimizer}) or 0, steps):
            optimizer.zero_grad()
            (model((torch.arange(32.0) ** 2 + step).sin().view(1, 2, 4, 4)) - 1).square().mean().backward()
            optimizer.step()
        checkpoints.save(steps, state)
    return model.state_dict()


def test_a_stored_state_of_soap_goes_on_from_step_11(tmp_path):
    weights = train_with_soap(shutil.copytree(STORED / "soap-v1", tmp_path / "soap"), 14)
    assert_close(weights, load_file(STORED / "soap-v1.expected.safetensors"), atol=1e-4, rtol=0)
