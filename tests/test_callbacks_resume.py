"""Callbacks with real checkpoints, in one process."""

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import TensorDataset

from treadle.callbacks import EMA, Compile, EarlyStopping, JSONLines, PostHocEMA, SpikeRollback, TensorBoard
from treadle.checkpointing import Checkpointer, read_checkpoint
from treadle.trainloop import Callback, Loader, Trainer

INPUTS = torch.randn(400, 3, generator=torch.Generator().manual_seed(0))
DATA = TensorDataset(INPUTS, INPUTS.sum(1, keepdim=True).sin(), torch.arange(400))


class Crash(Callback):
    def __init__(self, step):
        self.step = step

    def on_step_start(self, run):
        if run.step == self.step:
            raise ZeroDivisionError


def regress(model, batch):
    return (model(batch[0]) - batch[1]).square().mean()


def trainer(folder, callbacks, step=regress, wrap=lambda model: model, **options):
    torch.manual_seed(0)
    model = wrap(nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1)))
    options = {"checkpoint_every": 10, "device": "cpu", "checkpointer": Checkpointer(folder / "checkpoints"), **options}
    return Trainer(model, torch.optim.SGD(model.parameters(), 0.02), step, callbacks=callbacks, **options)


def fit(folder, callbacks, steps, crash_at=None, data=DATA, **options):
    training = trainer(folder, [*callbacks, Crash(crash_at)], **options)
    arguments = Loader(data, 8), Loader(TensorDataset(*DATA[:8]), 8)
    if crash_at is None:
        return training.fit(*arguments, steps=steps)
    with pytest.raises(ZeroDivisionError):
        training.fit(*arguments, steps=steps)
    return training.run


def same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def both_weights(run):
    return run.full_weights(), run.full_weights("ema")


def test_a_checkpoint_on_a_validating_step_stores_raw_and_averaged_weights_apart(tmp_path, device):
    raw, averaged = both_weights(fit(tmp_path / "short", [EMA()], 10, device=device))
    assert not torch.equal(raw["0.weight"], averaged["0.weight"])
    fit(tmp_path, [EMA()], 20, crash_at=13, validate_every=10, device=device)
    stored = read_checkpoint(tmp_path / "checkpoints", entries=["model", "ema"]).state
    same_bits((dict(stored["model"]), stored["ema"]["weights"]), (raw, averaged))
    resumed = fit(tmp_path, [EMA()], 20, validate_every=10, device=device)
    same_bits(resumed.full_weights(), fit(tmp_path / "plain", [], 20, device=device).full_weights())


def test_an_ema_resumed_inside_its_warm_up(tmp_path, device):
    fit(tmp_path, [EMA(warmup=50)], 20, crash_at=13, device=device)
    resumed = fit(tmp_path, [EMA(warmup=50)], 20, device=device)
    assert resumed.callbacks["ema"].updates == 20
    same_bits(both_weights(resumed), both_weights(fit(tmp_path / "whole", [EMA(warmup=50)], 20, device=device)))


def test_early_stopping_restarted_inside_its_patience(tmp_path):
    options = {"validate_every": 5, "validation_step": lambda model, batch, run: torch.tensor(float(run.step))}
    fit(tmp_path, [EarlyStopping(patience=3)], 99, crash_at=12, **options)
    assert read_checkpoint(tmp_path / "checkpoints").state["early_stopping"]["waited"] == 1
    stops = [
        fit(folder, [EarlyStopping(patience=3)], 99, **options).step
        for folder in (tmp_path / "whole", tmp_path, tmp_path)
    ]
    assert stops == [20, 20, 20]
    assert fit(tmp_path, [EarlyStopping(patience=4)], 99, **options).step == 25


def test_logged_to_150_and_resumed_from_100(tmp_path):
    def curve(folder):
        reader = EventAccumulator(str(folder / "board"), purge_orphaned_data=False).Reload()
        return [(event.step, event.value) for event in reader.Scalars("train/loss")]

    options = {"checkpoint_every": 100, "log_every": 10}
    fit(tmp_path, [TensorBoard(tmp_path / "board")], 160, crash_at=150, **options)
    assert curve(tmp_path)[-1][0] == 150
    fit(tmp_path, [TensorBoard(tmp_path / "board")], 160, **options)
    fit(tmp_path / "whole", [TensorBoard(tmp_path / "whole" / "board")], 160, **options)
    assert curve(tmp_path) == curve(tmp_path / "whole")
    assert [step for step, _ in curve(tmp_path)] == list(range(10, 161, 10))


@pytest.mark.filterwarnings("ignore:The run goes on")
def test_compiled_and_plain_runs_take_each_others_checkpoints(tmp_path):
    fit(tmp_path, [Compile(backend="eager"), EMA()], 5)
    fit(tmp_path, [EMA()], 10)
    fit(tmp_path, [EMA()], 15, wrap=lambda model: torch.compile(model, backend="eager"))
    mixed = fit(tmp_path, [Compile("0", start=3, backend="eager"), EMA()], 20)
    same_bits(both_weights(mixed), both_weights(fit(tmp_path / "whole", [EMA()], 20)))


@pytest.mark.filterwarnings("ignore:The run goes on")
def test_an_ema_added_later_starts_from_the_loaded_weights(tmp_path):
    before = fit(tmp_path, [], 10).full_weights()
    restored = trainer(tmp_path, [EMA()])
    restored.restore()
    same_bits(restored.run.full_weights("ema"), before)
    after, averaged = both_weights(fit(tmp_path, [EMA(0.5, warmup=0)], 11))
    torch.testing.assert_close(averaged, {key: (before[key] + after[key]) / 2 for key in before})


def poisoned(*batches):
    """A step that wrecks the weights on those batches of the first epoch, though their own loss looks usual."""

    def step(model, batch, run):
        loss = regress(model, batch)
        if run.epoch == 0 and int(batch[2][0]) // 8 + 1 in batches:
            bias = model[2].bias.sum()
            loss = loss + 5000 * (bias - bias.detach())
        return loss

    return step


def without(first, last):
    return TensorDataset(*DATA[[index for index in range(400) if not first <= index // 8 + 1 <= last]])


@pytest.mark.parametrize(("bad", "options"), [(25, {}), (29, {}), (25, {"checkpoint_every": None})])
def test_a_rollback_ends_as_a_run_that_never_had_the_batches(tmp_path, caplog, bad, options):
    def callbacks(folder):
        return [EMA(), PostHocEMA(folder / "ema", snapshot_every=4), JSONLines(folder / "log"), SpikeRollback()]

    run = fit(tmp_path, callbacks(tmp_path), 40, step=poisoned(bad), log_every=1, **options)
    clean = fit(tmp_path / "clean", callbacks(tmp_path / "clean"), 40, data=without(bad, bad + 5), **options)
    same_bits(both_weights(run), both_weights(clean))
    same_bits(*(each.callbacks["post_hoc_ema"].synthesize(0.08) for each in (run, clean)))
    assert (run.logged["rollbacks"], clean.rollbacks) == (1, 0)
    assert (tmp_path / "log").read_text().count("train/loss") == 40
    assert "rollback 1 of at most 3" in caplog.text


@pytest.mark.filterwarnings("ignore:The run goes on")
def test_a_rollback_to_before_the_averages_were_added_forgets_the_bad_weights(tmp_path):
    def later(folder, **options):
        fit(folder, [SpikeRollback()], 20, **options)
        run = fit(folder, [EMA(), PostHocEMA(folder / "ema", snapshot_every=4), SpikeRollback()], 30, **options)
        return both_weights(run), run.callbacks["post_hoc_ema"].synthesize(0.08)

    same_bits(later(tmp_path / "a", step=poisoned(23)), later(tmp_path / "b", data=without(23, 28)))


def test_the_count_of_rollbacks_outlasts_a_restart(tmp_path):
    run = fit(tmp_path, [SpikeRollback(max_rollbacks=1)], 50, crash_at=31, step=poisoned(25, 40))
    assert run.rollbacks == 1
    with pytest.raises(FloatingPointError, match="max_rollbacks=1"):
        fit(tmp_path, [SpikeRollback(max_rollbacks=1)], 50, step=poisoned(25, 40))


@pytest.mark.parametrize(("keep_last", "warnings_given"), [(1, 1), (2, 1), (3, 0), (None, 0)])
def test_too_few_checkpoints_for_a_rollback_are_named_before_step_1(tmp_path, recwarn, keep_last, warnings_given):
    model, checkpointer = torch.nn.Linear(3, 1), Checkpointer(tmp_path, keep_last=keep_last)
    options = {"callbacks": [SpikeRollback()], "checkpointer": checkpointer, "checkpoint_every": 4}
    Trainer(model, torch.optim.SGD(model.parameters()), poisoned(), **options).fit(Loader(DATA, 4), steps=0)
    assert sum("SpikeRollback goes back 6 steps" in str(each.message) for each in recwarn) == warnings_given
