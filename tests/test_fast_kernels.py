"""The keys `tf32` and `cudnn_benchmark` set torch's switches while a run trains. What a GPU then does is not tested."""

import importlib

import pytest
import torch
from resumable import hooks
from test_run_folders import TINY

from treadle.checkpointing import Checkpointer
from treadle.trainloop import Loader, RunFolder, Trainer
from treadle.trainloop.config import RunConfig, read_config

BOTH = {"tf32": True, "cudnn_benchmark": True}


def switches():
    return torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.benchmark


def train(folder, look=switches, **keys):
    """Returns what `look` gave in the last step."""
    config, model, seen = RunConfig(**{"run_dir": str(folder), "steps": 1, **keys}), torch.nn.Linear(1, 1), []

    def step(model, batch):
        seen.append(look())
        return model(batch).mean()

    with RunFolder(config, Checkpointer) as run_folder:
        run_folder.check_resume(config, fixed=[])
        run_folder.write_config(config)
        options = {**config.trainer_options(), "checkpointer": run_folder.checkpointer}
        trainer = Trainer(model, torch.optim.SGD(model.parameters()), step, **options)
        run_folder.fit(trainer, Loader(torch.ones(4, 1), 1), None)
    return seen[-1]


@pytest.mark.parametrize(
    ("keys", "expected"), [({}, (False, False)), (BOTH, (True, True)), (BOTH | {"deterministic": True}, (True, False))]
)
def test_the_switches_are_set_while_training_and_deterministic_wins(keys, expected, tmp_path):
    assert train(tmp_path, **keys) == expected
    assert switches() == (False, False)


def after_a_script_has_set_them(folder):
    def look():
        return torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.benchmark

    torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.benchmark = "tf32", True
    return [train(folder / "off", look), train(folder / "on", look, **BOTH), look()]


def test_a_scripts_own_switches_stay(launch, tmp_path):
    assert launch(after_a_script_has_set_them, tmp_path).results() == [[("tf32", True)] * 3]


def test_a_resume_keeps_its_tf32_until_its_config_file_is_changed(tmp_path, caplog):
    train(tmp_path)
    path = tmp_path / "config.yaml"
    path.write_text(path.read_text().replace("tf32: false\n", ""))  # As 0.1.0 wrote it.
    assert train(tmp_path, steps=2, **BOTH) == train(tmp_path, steps=3, **BOTH) == (False, True)
    assert caplog.text.count("A resumed run keeps its tf32=false") == 2
    path.write_text(path.read_text().replace("tf32: false", "tf32: true"))
    assert train(tmp_path, steps=4, **BOTH) == (True, True)


@pytest.mark.parametrize("package", list(TINY))
def test_each_command_sets_them_and_so_do_its_configs_for_gpus(package, tmp_path):
    training, seen = importlib.import_module(f"treadle.{package}.training"), []
    ready = importlib.import_module(f"treadle.{package}.training.config").READY_CONFIGS
    for path in ready.glob("*.yaml"):
        keys = read_config(path)
        assert ("tf32" in keys) == ("cudnn_benchmark" in keys) == (not path.stem.startswith(("laptop", "foley"))), path
    settings = [*TINY[package].split(), f"run_dir={tmp_path}", "steps=1", "tf32=true", "cudnn_benchmark=true"]
    noting = hooks(on_step_start=lambda run: seen.append(switches()))
    training.train(training.TrainConfig.from_arguments(*settings), callbacks=[noting])
    assert seen == [(True, True)]
