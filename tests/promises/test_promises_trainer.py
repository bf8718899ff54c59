"""Checkpoints, model folders and `Trainer` runs that release 0.1 stored."""

import dataclasses
from pathlib import Path

import pytest
from releases import LOSS_IN_FLOAT32, SCRIPTS, Stop, beyond, upgrade_midway

pytest_plugins = ["releases"]
pytestmark = pytest.mark.promises


def test_each_side_runs_its_own_code_and_so_do_its_children(old, new, tmp_path):
    assert not set(old.packages.values()) & set(new.packages.values())
    for code in (old, new):
        files = code.run(tmp_path, SCRIPTS / "show_origin.py").stdout.splitlines()
        assert [Path(file).parent for file in files] == 2 * list(code.packages.values())


def test_a_job_that_imports_the_wrong_code_fails(old, tmp_path):
    with pytest.raises(AssertionError, match=r"treadle\.checkpointing\S* came from"):
        dataclasses.replace(old, search_first=()).run(tmp_path, "treadle-checkpoint --version")


def test_a_checkpoint_a_snapshot_and_a_model_folder_give_their_values_back(old, new, tmp_path):
    assert old.run(tmp_path, SCRIPTS / "every_value.py").stdout == "stored\n"
    assert new.run(tmp_path, SCRIPTS / "every_value.py").stdout == "checked\n"
    new.run(tmp_path, "treadle-checkpoint verify checkpoints")


def every_callback(old, new, folder, *arguments, ranks=1, killed=False):
    """Return all that differs at the end. The rollback repeats 4 updates, so update 18 belongs to step 14."""
    stop = Stop(18, "run/checkpoints/step_000000012" if killed else None)
    command = (SCRIPTS / "every_callback.py", *arguments)
    runs = upgrade_midway(old, new, folder, *command, stop=stop, resumes_from=16 if killed else 18, ranks=ranks)
    found = runs.checkpoint_differences("run/checkpoints")
    for pattern in ("results.pt", "run/ema/*.safetensors", "run/metrics.jsonl"):
        found |= runs.file_differences(pattern)
    return found


@pytest.mark.parametrize("data", ["shuffled", "mixed", "weighted", "stream", "dataloader"])
def test_a_preempted_run_ends_on_the_same_bits(old, new, tmp_path, data):
    assert every_callback(old, new, tmp_path, "ddp", 2, data) == {}


def test_a_run_in_fp16_with_a_plateau_schedule_ends_on_the_same_bits(old, new, tmp_path):
    assert every_callback(old, new, tmp_path, "ddp", 2, "shuffled", "fp16") == {}


def test_a_killed_run_ends_on_the_same_bits(old, new, tmp_path):
    assert every_callback(old, new, tmp_path, "ddp", 2, "shuffled", killed=True) == {}


# While it accumulates, FSDP reduces the gradients of each batch. 0.1 added up the batches first, and reduced once.
SUMS_IN_ANOTHER_ORDER = {"*": 1e-6}


@pytest.mark.parametrize(
    ("strategy", "accumulate", "tolerances"),
    [("ddp", 2, LOSS_IN_FLOAT32), ("fsdp", 1, {}), ("fsdp", 2, SUMS_IN_ANOTHER_ORDER)],
    ids=["ddp", "fsdp", "fsdp with accumulation"],
)
def test_a_run_on_two_ranks_goes_on(old, new, tmp_path, strategy, accumulate, tolerances):
    assert beyond(tolerances, every_callback(old, new, tmp_path, strategy, accumulate, "shuffled", ranks=2)) == {}
