"""`Trainer` runs that version 0.2.0 stored at step 6. These samples must never be made again: users have such runs.

Each `NAME.expected.safetensors` has the weights at step 14, and the samples of steps 7 to 14, of an unbroken run.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

from treadle.checkpointing import Checkpointer, read_checkpoint
from treadle.trainloop import Loader, Shards, Trainer

STORED = Path(__file__).parent / "stored"
pytestmark = pytest.mark.filterwarnings("error:The run goes on")


def network():
    """Its first layer is frozen. The weights are multiples of 1/8, which every machine makes alike."""
    model = nn.Sequential(nn.Linear(1, 3).requires_grad_(False), nn.Tanh(), nn.Linear(3, 1))
    nn.utils.vector_to_parameters(torch.arange(-4.0, 6.0) / 8, model.parameters())
    return model


def fit(folder, model, optimizer, data, steps, **options):
    """Return the weights, and under "seen" the samples that this call trained on."""
    seen = []

    def step(model, batch):
        seen.append(batch)
        x = batch[:, None] / 10
        return (model(x) - x.sin()).square().mean()

    trainer = Trainer(model, optimizer, step, checkpointer=Checkpointer(folder), device="cpu", **options)
    return {**trainer.fit(data, steps=steps).full_weights(), "seen": torch.cat(seen)}


def fit_schedule_free(folder, steps, model=None):
    """With a list of optimizers, `training_weights`, `frozen_weights` and batches by length."""
    from schedulefree import AdamWScheduleFree

    model = model or network()
    optimizers = [AdamWScheduleFree([model[2].weight], 0.1), torch.optim.SGD([model[2].bias], 0.1, momentum=0.9)]
    data = Loader(range(30), lengths=[1 + index % 7 for index in range(30)], max_tokens=12, shuffle=True)
    return fit(folder, model, optimizers, data, steps, save_frozen=False)


def number_in(sample):
    return int(sample["txt"])


def fit_on_shards(folder, kind, steps):
    """On three shards of the numbers 0 to 23, in which sample 5 and sample 13 cannot be decoded."""
    model = network()
    shards = Shards(f"{folder}/*.{kind}", number_in, window=2)
    data = Loader(shards, 2, shuffle=True, max_bad_samples=2)
    return fit(folder, model, torch.optim.SGD(model[2].parameters(), 0.1), data, steps)


@pytest.fixture
def copy(tmp_path):
    return lambda name: shutil.copytree(STORED / name, tmp_path / name)


def test_a_schedule_free_run_without_its_frozen_weights_goes_on(copy):
    folder = copy("run-schedule-free-v1")
    state = read_checkpoint(folder).state
    assert {"training_weights", "optimizer.0", "optimizer.1"} <= state.keys()
    assert (list(state["model"]), list(state["trainer"]["frozen_weights"])) == (
        ["2.weight", "2.bias"],
        ["0.weight", "0.bias"],
    )
    assert_close(fit_schedule_free(folder, 14), load_file(STORED / "run-schedule-free-v1.expected.safetensors"))


def test_its_digests_tell_other_frozen_weights(copy):
    model = network()
    model[0].bias[0] += 1
    with pytest.raises(ValueError, match=r"save_frozen=False.*0\.bias"):
        fit_schedule_free(copy("run-schedule-free-v1"), 14, model)


@pytest.mark.parametrize(("name", "kind"), [("run-tar-shards-v1", "tar.gz"), ("run-parquet-shards-v1", "parquet")])
def test_a_run_on_shards_goes_on_and_adds_to_its_events(copy, name, kind):
    folder = copy(name)
    before = (folder / "events.jsonl").read_text().splitlines()
    assert_close(fit_on_shards(folder, kind, 14), load_file(STORED / f"{name}.expected.safetensors"))
    after = (folder / "events.jsonl").read_text().splitlines()
    assert after[: len(before)] == before
    events = [json.loads(line) for line in after]
    stored, added = (
        [("start", 0), ("bad_sample", 5), ("bad_sample", 6), ("end", 6)],
        [("resume", 6), ("bad_sample", 13), ("end", 14)],
    )
    assert [(event["event"], event["step"]) for event in events] == stored + added
    assert events[0].keys() == events[len(before)].keys() == {"time", "event", "step", "ranks"}
