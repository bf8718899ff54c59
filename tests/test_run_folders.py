"""Both models keep a run in the same kind of folder, and treat it alike."""

import importlib
import shutil

import pytest
import torch

from treadle.checkpointing import Checkpointer, FolderInUseError
from treadle.flowaudio import FlowAudio
from treadle.videotokenizer import Tokenizer

TINY = {
    "videotokenizer": "init=random clips.crop=16 clips.frames=5 clips.held_out_frames=5 model.channels=8",
    "flowaudio": "model.width=32 model.heads=2 model.joint_blocks=1 model.fused_blocks=1 model.duration_s=0.5 "
    "global_batch=2 previews.count=0 inference.every=null",
}
LOAD = {
    "videotokenizer": lambda path: Tokenizer.from_pretrained(path, device="cpu").state_dict(),
    "flowaudio": lambda path: FlowAudio.from_pretrained(path, device="cpu").network.state_dict(),
}


def train(package, folder, *settings):
    training = importlib.import_module(f"treadle.{package}.training")
    arguments = [*TINY[package].split(), f"run_dir={folder}", "device=cpu", "steps=2", "checkpoint_every=1", *settings]
    return training.train(training.TrainConfig.from_arguments(*arguments))


@pytest.fixture(scope="module", params=list(TINY))
def trained(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param) / "run"
    train(request.param, folder)
    return request.param, folder


def test_a_link_to_a_checkpoint_loads_that_checkpoint(trained, tmp_path):
    package, folder = trained
    (tmp_path / "best").symlink_to(folder / "checkpoints/step_000000001")
    linked, named, newest = map(LOAD[package], (tmp_path / "best", folder / "checkpoints/step_000000001", folder))
    torch.testing.assert_close(linked, named, rtol=0, atol=0)
    assert not all(torch.equal(linked[key], newest[key]) for key in newest)


def test_a_resume_names_each_fixed_key_that_changed(trained):
    package, folder = trained
    key = {"videotokenizer": "model.channels", "flowaudio": "model.width"}[package]
    before = (folder / "config.yaml").read_bytes()
    with pytest.raises(ValueError, match=f"has a checkpoint of a run with another {key}, freeze. Go on with its own"):
        train(package, folder, f"{key}=16", "freeze=decoder")
    assert (folder / "config.yaml").read_bytes() == before


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("inside", [".", "model"])
def test_a_fresh_start_never_replaces_a_trained_model(trained, inside, tmp_path):
    package, folder = trained
    finished = shutil.copytree(folder, tmp_path / "finished", ignore=shutil.ignore_patterns("checkpoints"))
    before = contents(finished)
    with pytest.raises(FileExistsError, match=r"holds a trained model.* add init_from="):
        train(package, finished / inside)
    assert contents(finished) == before


def test_a_resume_clears_what_a_killed_one_was_writing_and_warns_of_another_start(trained, tmp_path):
    package, folder = trained
    killed = shutil.copytree(folder, tmp_path / "killed")
    for name in (".config.yaml.123", ".summary.json.456", ".config.yaml.swp"):
        (killed / name).write_text("half")
    with pytest.warns(UserWarning, match="init_from=.* does nothing"):
        train(package, killed, f"init_from={folder}")
    assert [path.name for path in killed.glob(".*")] == [".config.yaml.swp"]


def test_a_config_that_the_user_put_in_the_run_folder_is_kept(tmp_path):
    (tmp_path / "config.yaml").write_text("seed: 7  # The one that worked.\n")
    for _ in range(2):
        train("videotokenizer", tmp_path, str(tmp_path / "config.yaml"))
    assert [path.read_text() for path in tmp_path.glob("config.*.yaml")] == ["seed: 7  # The one that worked.\n"]


@pytest.mark.parametrize("package", TINY)
def test_a_second_job_is_refused_before_it_writes_anything(package, tmp_path):
    with Checkpointer(tmp_path / "checkpoints") as first_job:
        first_job.claim()
        with pytest.raises(FolderInUseError):
            train(package, tmp_path)
    assert list(tmp_path.rglob("*")) == [tmp_path / "checkpoints"]


@pytest.mark.parametrize("package", TINY)
def test_a_command_that_is_refused_leaves_no_folder(package, tmp_path):
    with pytest.raises(OSError, match="missing"):
        train(package, tmp_path / "runs/a", f"data={tmp_path / 'missing'}")
    assert list(tmp_path.iterdir()) == []
