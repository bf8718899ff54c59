"""What docs/callbacks.md says and cannot run by itself."""

import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from treadle.callbacks import EveryN
from treadle.checkpointing import Checkpointer
from treadle.trainloop import Callback, Media, Trainer

pytestmark = pytest.mark.filterwarnings("ignore:A list of batches")

PAGE = (Path(__file__).parents[1] / "docs" / "callbacks.md").read_text("utf-8")


def trainer(folder, callbacks, **options):
    model = torch.nn.Linear(1, 1)
    options = {"callbacks": callbacks, "checkpointer": Checkpointer(folder), "log_every": 1, **options}
    return Trainer(model, torch.optim.SGD(model.parameters()), lambda model, batch: model(batch).sum(), **options)


def test_the_table_has_every_hook_in_firing_order(tmp_path):
    table = re.findall(r"^\| `(\w+)` \|", PAGE.split("## Hooks")[1].split("\n## ")[0], re.MULTILINE)
    hooks = {name for name, value in vars(Callback).items() if callable(value) and "state_dict" not in name}
    assert set(table) == hooks

    fired, data = [], [torch.ones(1, 1)]
    recorder = type("Recorder", (Callback,), {hook: lambda *_, hook=hook: fired.append(hook) for hook in hooks})()
    recorder.on_log = lambda run, scalars: (fired.append("on_log"), run.log_media("note", Media("text", "")))
    trainer(tmp_path, [recorder]).fit(data, data, steps=1)
    fired.clear()
    trainer(tmp_path, [recorder]).fit(data, data, steps=2)
    assert list(dict.fromkeys(fired)) == table


def test_the_weights_and_biases_example_sends_each_step_once(tmp_path, monkeypatch):
    sent, finished = [], []

    def init(*, project, id, resume):
        # A resumed run starts at the step after the last that it holds.
        return SimpleNamespace(
            starting_step=sent[-1][0] + 1 if sent else 0,
            log=lambda data, step: sent.extend((step, name, value) for name, value in data.items()),
            finish=lambda: finished.append(id),
        )

    audio = lambda samples, sample_rate: (samples.shape, sample_rate)  # noqa: E731
    monkeypatch.setitem(sys.modules, "wandb", SimpleNamespace(init=init, Audio=audio))
    example = {}
    exec(re.search(r"```python\n(import wandb.*?)```", PAGE, re.DOTALL)[1], example)

    def fit(steps):
        sound = EveryN(3, lambda run, *_: run.log_media("sound", Media("audio", torch.zeros(2, 5), rate=8000)))
        callbacks = [sound, example["WeightsAndBiases"]("project", "a")]
        trainer(tmp_path, callbacks, checkpoint_every=2).fit([torch.ones(1, 1)], steps=steps)

    fit(3)
    with Checkpointer(tmp_path) as checkpoints:
        checkpoints.rewind(2)  # As if the job had died before saving step 3.
    fit(5)
    assert [step for step, name, _ in sent if name == "train/loss"] == [1, 2, 3, 4, 5]
    assert [(step, value) for step, name, value in sent if name == "sound"] == [(3, ((5, 2), 8000))]
    assert finished == ["a", "a"]
