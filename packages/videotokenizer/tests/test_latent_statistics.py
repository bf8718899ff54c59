"""Latent statistics are measured on the training data, and go only with the weights that they were measured for."""

import copy
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from tokenizer_fixtures import command, tiny
from training_fixtures import SHALLOW, PreemptAt, footage, run, stills, two_videos, write

from treadle.checkpointing import Checkpointer, read_checkpoint
from treadle.trainloop import Preempted
from treadle.videotokenizer import LatentStats, Tokenizer
from treadle.videotokenizer.export import export
from treadle.videotokenizer.training import TrainConfig, latent_stats
from treadle.videotokenizer.video import probe, to_tensor

STORED = Path(__file__).parent / "stored/run-v1"
STATS = LatentStats([0.5] * 4, [2.0] * 4)
# With these, a sample is a whole file as it is.
PLAIN = ("clips={flip: false, reverse: false, resize_chance: 0}", *SHALLOW)


def load(source, **options):
    return Tokenizer.from_pretrained(source, device="cpu", **options)


def assert_measured_on(model, files):
    latents = torch.cat([model.encode(to_tensor(probe(file).clip())[None])[0].flatten(1) for file in files], dim=1)
    assert model.latent_stats.mean == pytest.approx(latents.mean(1).tolist(), abs=1e-5)
    assert model.latent_stats.std == pytest.approx(latents.std(1, correction=0).tolist(), abs=1e-5)


def test_they_are_those_of_all_the_training_files_without_padding(tmp_path):
    dark, small = stills(tmp_path / "data/dark", 1, high=60), stills(tmp_path / "data/small", 1, low=200, size=(8, 12))
    video = write(tmp_path / "data/video.mkv", footage(frames=5, size=(16, 16)))
    grey = stills(tmp_path / "val", 1, low=120, high=130)
    run(tmp_path / "data", tmp_path / "run", *PLAIN, f"val_data={grey}")
    assert_measured_on(load(tmp_path / "run"), [dark / "0.png", small / "0.png", *[video] * 6])  # A quarter stills.
    stats = load(tmp_path / "run").latent_stats
    assert load(tmp_path / "run/model").latent_stats == stats
    assert LatentStats(**json.loads((tmp_path / "run/latent_stats.json").read_text())) == stats


def test_each_checkpoint_has_its_own_or_none(tmp_path, monkeypatch):
    monkeypatch.setattr(latent_stats, "_SAMPLES_BETWEEN", 4)
    data, folder = stills(tmp_path / "data", 2), tmp_path / "run"
    settings = (*PLAIN, "clips.held_out_files=0", "checkpoint_every=1", "keep_last=null", "optimizer.lr=0.01")
    run(data, folder, *settings, "steps=3")
    assert load(folder / "checkpoints/step_000000001").latent_stats is None
    for step in (2, 3):
        assert_measured_on(load(folder / f"checkpoints/step_00000000{step}"), data.iterdir())
    assert load(folder, ema=False).latent_stats is None

    with pytest.raises(Preempted):
        run(data, folder, *settings, "steps=9", callbacks=[PreemptAt(5)])
    assert load(folder).latent_stats is None
    assert_measured_on(load(folder / "model"), data.iterdir())


@pytest.mark.parametrize(("batch", "every", "first"), [(2, 100, 500), (2, 1, 500), (8, 1000, 1000), (3, 100, 400)])
def test_measuring_is_rare_however_often_a_run_saves(batch, every, first):
    config = TrainConfig(global_batch=batch, checkpoint_every=every, steps=1234)
    assert [step for step in range(1, 1235) if latent_stats.is_due(config, step)] == [*range(first, 1234, first), 1234]


def test_a_frozen_encoder_keeps_them_at_every_step_and_for_raw_weights(tmp_path):
    source = copy.deepcopy(tiny("tiny-CI"))
    source.latent_stats = STATS
    source.save_pretrained(tmp_path / "source")
    settings = ("clips.crop=16", f"init_from={tmp_path / 'source'}", f"data={stills(tmp_path / 'data', 2)}")
    frozen = ("train", *settings, f"run_dir={tmp_path / 'frozen'}", "freeze=encoder", "checkpoint_every=1")
    for steps in (1, 2):
        assert command(*frozen, f"steps={steps}") == 0
    for place in ("model", "checkpoints/step_000000001", "."):
        assert load(tmp_path / "frozen" / place).latent_stats == STATS
    assert load(tmp_path / "frozen", ema=False).latent_stats == STATS
    assert command("train", *settings, f"run_dir={tmp_path / 'free'}", "freeze=encoder.conv_in", "steps=1") == 0
    assert load(tmp_path / "free").latent_stats not in (STATS, None)


def test_ranks_and_workers_do_not_change_them(tmp_path, launch):
    data, settings = two_videos(tmp_path / "data"), (*SHALLOW, "steps=0", "clips.held_out_files=0")
    run(data, tmp_path / "alone", *settings)
    launch(run, data, tmp_path / "two", *settings, "strategy=fsdp", "workers=1", ranks=2).results()
    alone, two = (load(tmp_path / name).latent_stats for name in ("alone", "two"))
    assert two.mean + two.std == pytest.approx(alone.mean + alone.std, abs=1e-6)


def test_a_released_run_gives_them_only_for_a_step_that_it_validated(tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "run")
    stats = LatentStats(**json.loads((folder / "latent_stats.json").read_text()))
    assert (load(folder).latent_stats, load(folder, ema=False).latent_stats) == (stats, None)
    state = read_checkpoint(folder / "checkpoints", entries=["model", "ema", "results"]).state
    with Checkpointer(folder / "checkpoints") as checkpoints:  # What that release saved between two validations.
        checkpoints.save(3, {k: SimpleNamespace(state_dict=v.copy, load_state_dict=None) for k, v in state.items()})
    assert load(folder).latent_stats is None


def test_saving_and_exporting_leave_them_out_for_another_encoder(tmp_path, caplog):
    source = copy.deepcopy(tiny("tiny-CV"))
    source.latent_stats = STATS
    other = tiny("tiny-CV", "other").state_dict()
    export(source, tmp_path / "a", weights=other, formats=["folder"])
    assert load(tmp_path / "a").latent_stats is None
    new_decoder = source.state_dict() | {key: value for key, value in other.items() if key.startswith("decoder.")}
    export(source, tmp_path / "b", weights=new_decoder, formats=["folder"], dtype=torch.bfloat16)

    model = load(tmp_path / "b")
    model.half().save_pretrained(tmp_path / "c")
    assert load(tmp_path / "c").latent_stats == STATS
    model.load_state_dict(other)
    model.save_pretrained(tmp_path / "d")
    assert load(tmp_path / "d").latent_stats is None
    assert caplog.text.count("belong to other weights") == 2


def test_a_diverged_model_of_the_release_opens_without_them(tmp_path):
    folder = shutil.copytree(STORED / "model", tmp_path / "model")
    record = json.loads((folder / "config.json").read_text())
    record["config"]["latent_stats"]["std"][0] = float("nan")
    (folder / "config.json").write_text(json.dumps(record))
    assert load(folder).latent_stats is None
