"""Finding the weights in a run folder, by every path that leads into it."""

import shutil

import pytest
import torch

from treadle.checkpointing import Checkpointer, find_run, list_steps, read_run_weights, save_model_folder


@pytest.fixture
def run(tmp_path):
    """Steps 1 and 2, whose weight is the step and whose average is ten times that."""
    with Checkpointer(tmp_path / "run/checkpoints") as checkpointer:
        for step in (1, 2):
            model = {"weight": torch.tensor(step), "frozen": torch.tensor(7)}
            checkpointer.save(step, {"model": model, "ema": {"weights": {"weight": torch.tensor(10 * step)}}})
    (tmp_path / "run/config.yaml").write_text("steps: 2\n")
    return tmp_path / "run"


@pytest.mark.parametrize("linked", [False, True])
@pytest.mark.parametrize(("inside", "step"), [(".", 2), ("checkpoints", 2), ("checkpoints/step_000000001", 1)])
def test_a_run_is_found_by_each_of_its_folders_and_by_links_to_them(run, tmp_path, inside, step, linked):
    path = run / inside
    if linked:
        path = tmp_path / "best"
        path.symlink_to(run / inside)
    assert find_run(path).samefile(run)
    assert read_run_weights(path) == {"weight": 10 * step, "frozen": 7}
    assert read_run_weights(path, ema=False) == {"weight": step, "frozen": 7}


def test_a_run_folder_has_the_steps_of_its_checkpoints(run, tmp_path):
    assert list_steps(run) == list_steps(run / "checkpoints") == [1, 2]
    assert list_steps(run, snapshots=True) == list_steps(tmp_path) == list_steps(tmp_path / "missing") == []
    with Checkpointer(run) as own:  # A folder's own checkpoints come first.
        own.save(7, {"epoch": 1})
    assert list_steps(run) == [7]


def test_the_checkpoints_may_lie_on_another_disk(run, tmp_path):
    (run / "checkpoints").symlink_to((run / "checkpoints").rename(tmp_path / "scratch"))
    assert find_run(run / "checkpoints/step_000000001") == run
    assert read_run_weights(run / "checkpoints")["weight"] == 20


def test_other_folders_belong_to_no_run(run, tmp_path):
    save_model_folder(run / "model", kind="test", config={}, weights={"weight": torch.tensor(3)})
    assert find_run(run / "model") is find_run(tmp_path) is None
    with pytest.raises(FileNotFoundError, match="not a run folder"):
        read_run_weights(tmp_path)


def test_without_checkpoints_only_the_model_folder_is_left(run):
    shutil.rmtree(run / "checkpoints")
    with pytest.raises(FileNotFoundError, match="no checkpoint yet"):
        read_run_weights(run)
    save_model_folder(run / "model", kind="test", config={}, weights={"weight": torch.tensor(3)})
    assert read_run_weights(run) is None
    with pytest.raises(FileNotFoundError, match="only its averaged weights"):
        read_run_weights(run, ema=False)
