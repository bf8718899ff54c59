"""What docs/guides/callbacks-writing.md says and cannot run by itself."""

import re
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import torch

from treadle.checkpointing import Checkpointer
from treadle.trainloop import Callback, Media, Trainer

pytestmark = pytest.mark.filterwarnings("ignore:A list of batches")

PAGE = (Path(__file__).parents[1] / "docs/guides/callbacks-writing.md").read_text("utf-8")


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


def test_the_own_logger_has_one_value_for_each_step_after_a_resume(tmp_path):
    example = {}
    exec(re.search(r"```python\n(import sqlite3.*?)\nTrainer\(", PAGE, re.DOTALL)[1], example)

    def fit(steps):
        callbacks = [example["SQLite"](tmp_path / "log.db")]
        trainer(tmp_path / "run", callbacks, checkpoint_every=2).fit([torch.ones(1, 1)], steps=steps)
        with closing(sqlite3.connect(tmp_path / "log.db")) as database:
            return [step for (step,) in database.execute("SELECT step FROM scalars WHERE name = 'train/loss'")]

    assert fit(4) == [1, 2, 3, 4]
    with Checkpointer(tmp_path / "run") as checkpoints:
        checkpoints.rewind(2)  # As if the job had died before saving step 4.
    assert fit(3) == [1, 2, 3]
