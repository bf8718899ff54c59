"""The rows of docs/coming-from/lightning.md, and Lightning's cells in comparison.md, by running both trainers."""

import copy
import csv
import json
import os
import signal
import time
from datetime import timedelta
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch import callbacks as theirs
from lightning.pytorch import loggers, plugins
from torch import nn
from torch.optim.lr_scheduler import StepLR
from torch.testing import assert_close
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader
from torchmetrics.classification import BinaryAUROC

from treadle import callbacks as ours
from treadle.checkpointing import Checkpointer, CheckpointWarning, list_steps
from treadle.trainloop import Callback, Loader, Phase, Preempted, StepResult, Trainer

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")

SAMPLES = torch.randn(16, 4, generator=torch.Generator().manual_seed(0))  # Eight batches of two.
# Without the None, Lightning's callbacks take the 1 for 1.0, and wait for the end of the epoch.
EVERY_STEP = {"val_check_interval": 1, "check_val_every_n_epoch": None}


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def network(dropout=0.0):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.Dropout(dropout), nn.Linear(4, 1))


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1)


def loss_of(model, batch):
    return (model(batch) - 1).square().mean()


def weights(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()


class Module(lightning.LightningModule):
    def __init__(self, net=None, step=loss_of, configure=sgd, score=loss_of):
        super().__init__()
        self.net, self.step, self.configure, self.score = net or network(), step, configure, score
        self.validated_at = []

    def forward(self, batch):
        return self.net(batch)

    def training_step(self, batch):
        loss = self.step(self.net, batch)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.validated_at += [self.global_step] * (batch_idx == 0)
        self.log("val_loss", self.score(self.net, batch), sync_dist=True)

    test_step = validation_step

    def configure_optimizers(self):
        return self.configure(self.net)


def their_trainer(**options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    saves = any(isinstance(each, theirs.Checkpoint) for each in options.get("callbacks", ()))
    return lightning.Trainer(**{"accelerator": "cpu", "enable_checkpointing": saves, **quiet, **options})


def their_fit(module=None, data=None, *, validate=False, ckpt_path=None, **options):
    trainer = their_trainer(**options)
    validation = DataLoader(SAMPLES, 8) if validate else None
    trainer.fit(module or Module(), data or DataLoader(SAMPLES, 2), validation, ckpt_path=ckpt_path)
    return trainer


def our_trainer(model=None, step=loss_of, **options):
    model = model or network()
    return Trainer(model, sgd(model), step, device="cpu", **options)


def our_fit(model=None, step=loss_of, data=None, *, validate=False, steps=None, epochs=None, **options):
    validation = Loader(SAMPLES, 8) if validate else None
    return our_trainer(model, step, **options).fit(data or Loader(SAMPLES, 2), validation, steps=steps, epochs=epochs)


class Logged(Callback):
    """What a run logs under one name, by step."""

    def __init__(self, key):
        self.key, self.values = key, {}

    def on_log(self, run, scalars):
        if self.key in scalars:
            self.values[run.step] = scalars[self.key]


def scripted(values):
    """Validation steps for Lightning and for us, whose loss after step n is `values[n - 1]`."""
    module = Module(score=lambda model, batch: torch.tensor(values[module.global_step - 1]))
    return module, lambda model, batch, run: torch.tensor(values[run.step - 1])


def steps_in(folder):
    return sorted(torch.load(path)["global_step"] for path in Path(folder).glob("*.ckpt"))


@pytest.mark.parametrize(
    ("their_options", "our_options"),
    [
        ({"max_steps": 11}, {"steps": 11}),
        ({"max_epochs": 2}, {"epochs": 2}),
        ({"max_steps": 5, "accumulate_grad_batches": 2}, {"steps": 5, "accumulate": 2}),
        ({"max_steps": 3, "gradient_clip_val": 0.1}, {"steps": 3, "callbacks": [ours.GradClip(0.1)]}),
        (
            {"max_steps": 3, "gradient_clip_val": 0.1, "gradient_clip_algorithm": "value"},
            {"steps": 3, "callbacks": [ours.GradClip(max_value=0.1)]},
        ),
        ({"max_steps": 3, "precision": "32-true"}, {"steps": 3, "precision": "fp32"}),
        ({"max_steps": 3, "precision": "bf16-mixed"}, {"steps": 3, "precision": "bf16"}),
    ],
    ids=["steps", "epochs", "accumulation", "clip norm", "clip value", "fp32", "bf16"],
)
def test_these_settings_give_the_same_weights(their_options, our_options):
    trainer, run = their_fit(**their_options), our_fit(**our_options)
    assert trainer.global_step == run.step
    assert_close(weights(run.model), weights(trainer.model))


def test_fp16_is_autocast_with_a_loss_scaler():
    """On a CPU, Lightning turns "16-mixed" into bf16. This is the plugin that it makes for a GPU."""
    plugin = plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    trainer, run = their_fit(max_steps=6, plugins=[plugin]), our_fit(steps=6, precision="fp16")
    assert_close(weights(run.model), weights(trainer.model))
    assert not torch.equal(weights(run.model), weights(network()))


@pytest.mark.parametrize("name", ["bf16-mixed", "16-mixed", "bf16-true"])
def test_lightnings_names_for_precision_are_refused(name):
    with pytest.raises(ValueError, match="precision"):
        our_trainer(precision=name)


def test_accumulation_differs_on_unequal_batches_and_on_an_epochs_short_last_step():
    def update(model):
        return weights(model) - weights(network())

    def both(samples, accumulate):
        trainer = their_fit(data=DataLoader(samples, 2), max_epochs=1, accumulate_grad_batches=accumulate)
        run = our_fit(data=Loader(samples, 2), epochs=1, accumulate=accumulate)
        assert_close(update(run.model), update(our_fit(data=Loader(samples, len(samples)), steps=1).model))
        return update(trainer.model), update(run.model)

    assert not torch.allclose(*both(SAMPLES[:3], 2), atol=1e-3)
    their_update, our_update = both(SAMPLES[:4], 4)  # Two batches, where a step has four.
    assert_close(their_update, our_update / 2)


def test_max_steps_counts_each_optimizer_and_steps_does_not():
    class TwoOptimizers(Module):
        def training_step(self, batch):
            for optimizer in self.optimizers():
                optimizer.zero_grad()
                self.manual_backward(loss_of(self.net, batch))
                optimizer.step()

    module = TwoOptimizers(configure=lambda net: [sgd(net[0]), sgd(net[2])])
    module.automatic_optimization = False
    their_fit(module, max_steps=6)
    model = network()
    phases = [Phase(f"layer{index}", model[index], sgd(model[index]), loss_of) for index in (0, 2)]
    Trainer.from_phases(model, phases, device="cpu").fit(Loader(SAMPLES, 2), steps=3)
    assert_close(weights(model), weights(module))

    model = network()
    Trainer(model, [sgd(model[0]), sgd(model[2])], loss_of, device="cpu").fit(Loader(SAMPLES, 2), steps=3)
    assert_close(weights(model), weights(their_fit(max_steps=3).model))


@pytest.mark.parametrize(("interval", "options"), [(None, {"scheduler_every": "epoch"}), ("step", {})])
def test_a_scheduler_advances_by_epoch_in_lightning_and_by_step_here(interval, options):
    def configure(net):
        scheduler = StepLR(optimizer := sgd(net), 1, 0.5)
        return [optimizer], [{"scheduler": scheduler, "interval": interval} if interval else scheduler]

    trainer = their_fit(Module(configure=configure), max_epochs=2, accumulate_grad_batches=2)
    optimizer = sgd(model := network())
    scheduler = StepLR(optimizer, 1, 0.5)
    Trainer(model, optimizer, loss_of, scheduler=scheduler, accumulate=2, **options).fit(Loader(SAMPLES, 2), epochs=2)
    assert scheduler.last_epoch == trainer.lr_scheduler_configs[0].scheduler.last_epoch == (8 if interval else 2)
    assert_close(weights(model), weights(trainer.model))


@pytest.mark.parametrize(
    ("their_options", "our_options", "their_steps", "our_steps"),
    [
        ({"max_epochs": 2}, {"epochs": 2}, [8, 16], [8, 16]),
        ({"max_steps": 20}, {"steps": 20}, [8, 16], [20]),
        ({"max_steps": 20}, {"steps": 20, "validate_every": "epoch"}, [8, 16], [8, 16, 20]),
        ({"max_epochs": 4, "check_val_every_n_epoch": 2}, {"epochs": 4, "validate_every": 16}, [16, 32], [16, 32]),
        ({"max_steps": 16, "val_check_interval": 5}, {"steps": 16, "validate_every": 5}, [5, 13], [5, 10, 15, 16]),
        (
            {"max_steps": 6, "val_check_interval": 6, "check_val_every_n_epoch": None, "accumulate_grad_batches": 2},
            {"steps": 6, "validate_every": 3, "accumulate": 2},
            [3, 6],
            [3, 6],
        ),
        ({"max_epochs": 1, "num_sanity_val_steps": 2}, {"epochs": 1, "validate_first": True}, [0, 8], [0, 8]),
    ],
)
def test_when_validation_runs(their_options, our_options, their_steps, our_steps):
    assert their_fit(validate=True, **their_options).model.validated_at == their_steps
    our_fit(validate=True, callbacks=[logged := Logged("val/loss")], **our_options)
    assert list(logged.values) == our_steps


def test_limits_on_validation_and_what_the_sanity_check_reads():
    def count(fit, **options):
        seen = []
        fit(lambda model, batch: seen.append(batch) or loss_of(model, batch), **options)
        return len(seen)

    def their_run(score, **options):
        their_trainer(max_steps=1, **options).fit(Module(score=score), DataLoader(SAMPLES, 2), DataLoader(SAMPLES, 2))

    def our_run(score, **options):
        our_trainer(validation_step=score, **options).fit(Loader(SAMPLES, 2), Loader(SAMPLES, 2), steps=1)

    assert count(their_run, limit_val_batches=3, val_check_interval=1) == count(our_run, validation_batches=3) == 3
    assert count(their_run, num_sanity_val_steps=2) == 2
    assert count(our_run, validate_first=True) == 8 + 8  # Before the step, and after it.
    with pytest.raises((TypeError, ValueError), match="validation_batches"):
        our_trainer(validation_batches=0.5)


def test_scores_of_several_sets_a_metric_object_and_predictions_agree():
    def pair(model, batch):
        return model(batch)[:, 0].sigmoid(), (batch[:, 0] > 0).long()

    class WithAUROC(Module):
        def test_step(self, batch):
            self.auroc.update(*pair(self.net, batch))
            self.log("auroc", self.auroc)

    def step(model, batch):
        return StepResult(loss_of(model, batch), metrics={"auroc": pair(model, batch)})

    module, other = WithAUROC(), their_trainer()
    module.auroc = BinaryAUROC()
    trainer = our_trainer(step=step, metrics={"auroc": BinaryAUROC()})
    (scores,) = other.test(module, DataLoader(SAMPLES, 3), verbose=False)
    assert trainer.validate(Loader(SAMPLES, 3), name="test")["test/auroc"] == pytest.approx(scores["auroc"])

    near, far = other.validate(module, [DataLoader(SAMPLES, 3), DataLoader(SAMPLES + 1, 3)], verbose=False)
    scores = trainer.validate({"near": Loader(SAMPLES, 3), "far": Loader(SAMPLES + 1, 3)})
    assert scores["val/near/loss"] == pytest.approx(near["val_loss/dataloader_idx_0"])
    assert scores["val/far/loss"] == pytest.approx(far["val_loss/dataloader_idx_1"])
    assert_close(trainer.predict(Loader(SAMPLES, 3)), other.predict(module, DataLoader(SAMPLES, 3)))


def test_lightning_logs_the_last_batch_and_we_log_the_mean(tmp_path):
    def rows(every):
        logger = loggers.CSVLogger(tmp_path, version=every)
        monitor = theirs.LearningRateMonitor("step")
        their_fit(max_steps=4, log_every_n_steps=every, logger=logger, callbacks=[monitor])
        with (tmp_path / f"lightning_logs/version_{every}/metrics.csv").open() as file:
            found = list(csv.DictReader(file))
        assert {row["lr-SGD"] for row in found} == {"", "0.1"}
        return {int(row["step"]): float(row["loss"]) for row in found if row["loss"]}

    each = rows(1)
    assert rows(2) == {1: each[1], 3: each[3]}
    our_fit(steps=4, log_every=2, callbacks=[ours.JSONLines("log.jsonl")])
    reports = [json.loads(line) for line in (tmp_path / "log.jsonl").read_text().splitlines()]
    means = {report["step"]: report["train/loss"] for report in reports if "train/loss" in report}
    assert means == pytest.approx({2: (each[0] + each[1]) / 2, 4: (each[2] + each[3]) / 2})
    assert {report["lr"] for report in reports if "lr" in report} == {0.1}


@pytest.mark.parametrize(("options", "their_step", "our_step"), [({}, 5, 7), ({"patience": 2}, 4, 4)])
def test_patience_counts_validations_in_both_but_its_default_differs(options, their_step, our_step):
    module, score = scripted([3.0, 1.0, *[2.0] * 6])
    stop = theirs.EarlyStopping("val_loss", **options)
    assert their_fit(module, validate=True, max_steps=8, **EVERY_STEP, callbacks=[stop]).global_step == their_step
    stop = ours.EarlyStopping(**options)
    assert our_fit(validate=True, steps=8, validate_every=1, validation_step=score, callbacks=[stop]).step == our_step


def test_ema_replaces_the_weights_in_lightning_and_stands_beside_them_here():
    plain = our_fit(steps=8, validate=True)
    trainer = their_fit(validate=True, max_steps=8, callbacks=[theirs.EMAWeightAveraging(decay=0.9)])
    run = our_fit(steps=8, validate=True, callbacks=[ours.EMA(0.9, warmup=0)])
    assert torch.equal(weights(run.model), weights(plain.model))
    assert run.logged["val/loss"] == plain.logged["val/loss"] != run.logged["val_ema/loss"]
    assert trainer.callback_metrics["val_loss"].item() == pytest.approx(loss_of(trainer.model, SAMPLES).item())

    # Lightning's average starts at the weights after the first step, and ours at those before it.
    head_start = 0.9**8 * (weights(our_fit(steps=1).model) - weights(network()))
    with run.evaluating("ema"):
        average = weights(run.model)
    assert_close(average + head_start, weights(trainer.model))
    warmed_up = our_fit(steps=8, callbacks=[ours.EMA(0.9)])
    with warmed_up.evaluating("ema"):
        assert not torch.allclose(weights(warmed_up.model), average, atol=1e-2)


@pytest.mark.parametrize(("top_k", "keep_last", "kept"), [(1, 1, [8]), (-1, None, [2, 4, 6, 8])])
def test_without_a_monitor_save_top_k_is_keep_last(top_k, keep_last, kept):
    saver = theirs.ModelCheckpoint("theirs", every_n_train_steps=2, save_top_k=top_k)
    their_fit(max_steps=8, accumulate_grad_batches=2, callbacks=[saver])
    our_fit(steps=8, accumulate=2, checkpoint_every=2, checkpointer=Checkpointer("ours", keep_last=keep_last))
    assert steps_in("theirs") == list_steps("ours") == kept


def test_with_a_monitor_we_keep_the_newest_beside_the_best():
    module, score = scripted([3.0, 1.0, 2.0, 4.0, 5.0, 6.0])
    saver = theirs.ModelCheckpoint("theirs", monitor="val_loss", save_top_k=2)
    other = their_fit(module, validate=True, max_steps=6, **EVERY_STEP, callbacks=[saver])
    checkpointer = Checkpointer("ours", keep_best=2, monitor="val/loss", keep_last=1)
    trainer = our_trainer(validation_step=score, validate_every=1, checkpointer=checkpointer)
    trainer.fit(Loader(SAMPLES, 2), Loader(SAMPLES, 8), steps=6)
    assert (steps_in("theirs"), list_steps("ours")) == ([2, 3], [2, 3, 6])
    other.test(module, DataLoader(SAMPLES, 8), ckpt_path="best", verbose=False)
    assert trainer.restore("best") == 2
    assert_close(weights(trainer.run.model), weights(module))


def test_saving_by_the_clock_and_time_limits():
    def slow(model, batch):
        time.sleep(0.01)
        return loss_of(model, batch)

    saver = theirs.ModelCheckpoint("theirs", train_time_interval=timedelta(seconds=0.001), save_top_k=-1)
    their_fit(Module(step=slow), max_steps=4, callbacks=[saver])
    our_fit(step=slow, steps=4, checkpoint_every_s=0.001, checkpointer=Checkpointer("ours", keep_last=None))
    assert len(steps_in("theirs")) > 1 and len(list_steps("ours")) > 1

    stopped = their_fit(Module(step=slow), max_steps=1000, max_time=timedelta(seconds=0.2))
    stopped.save_checkpoint("timed.ckpt")
    resumed = their_fit(max_steps=1000, max_time=timedelta(seconds=0.2), ckpt_path="timed.ckpt")
    assert resumed.global_step == stopped.global_step < 1000
    reached = []
    for _ in range(2):
        with pytest.raises(Preempted) as stop:
            our_fit(step=slow, steps=1000, callbacks=[ours.TimeLimit(seconds=0.05)], checkpointer=Checkpointer("timed"))
        reached.append(stop.value.step)
        assert (stop.value.code, list_steps("timed")[-1]) == (75, stop.value.step)
    assert reached[0] < reached[1]


def test_lightning_writes_files_by_default_and_we_do_not(tmp_path):
    our_fit(steps=1)
    assert list(tmp_path.iterdir()) == []
    lightning.Trainer(max_steps=1, accelerator="cpu").fit(Module(), DataLoader(SAMPLES, 2))
    assert list(tmp_path.glob("lightning_logs/version_0/checkpoints/*.ckpt"))


def test_a_nan_loss_ruins_lightnings_weights_and_is_skipped_here():
    samples = torch.cat([SAMPLES[:2] * torch.nan, SAMPLES[:2]])
    assert weights(their_fit(data=DataLoader(samples, 2), max_steps=2).model).isnan().all()
    assert_close(weights(our_fit(data=Loader(samples, 2), steps=2).model), weights(our_fit(steps=1).model))


def test_hooks_fire_as_often_as_the_table_says():
    def recorder(base, names):
        calls = dict.fromkeys(names, 0)
        hooks = {name: lambda *_, name=name, **__: calls.update({name: calls[name] + 1}) for name in names}
        return type("Recorder", (base,), hooks)(), calls

    same = {
        "setup": "setup",
        "on_train_start": "on_fit_start",
        "on_before_optimizer_step": "before_update",
        "on_train_epoch_end": "on_epoch_end",
        "on_validation_start": "on_validation_start",
        "on_validation_batch_end": "on_validation_step_end",
        "on_validation_end": "on_validation_end",
        "on_train_end": "on_fit_end",
        "teardown": "teardown",
    }
    per_batch = {"on_train_batch_start": "on_step_start", "on_train_batch_end": "on_step_end"}
    module, transferred = Module(), []
    module.on_after_batch_transfer = lambda batch, index: transferred.append(batch) or batch
    callback, their_calls = recorder(theirs.Callback, same | per_batch)
    their_fit(module, validate=True, max_epochs=2, accumulate_grad_batches=2, callbacks=[callback])
    callback, our_calls = recorder(Callback, [*(same | per_batch).values(), "on_batch"])
    our_fit(validate=True, epochs=2, accumulate=2, callbacks=[callback])
    assert all(their_calls[name] == our_calls[same[name]] > 0 for name in same), (their_calls, our_calls)
    assert [(their_calls[name], our_calls[per_batch[name]]) for name in per_batch] == [(16, 8), (16, 8)]
    assert our_calls["on_batch"] == len(transferred) == 16 + 4


def test_the_state_of_a_callback_and_of_other_objects_comes_back():
    class State:
        value = None

        def state_dict(self):
            return {"value": self.value}

        def load_state_dict(self, state):
            self.value = state["value"]

    for value in (7, None):
        holders = [type("Holder", (State, base), {"value": value})() for base in (theirs.Callback, Callback, object)]
        saver = theirs.ModelCheckpoint("theirs", save_last=True)
        their_fit(max_epochs=1, ckpt_path="last", callbacks=[holders[0], saver])
        our_fit(epochs=1, callbacks=[holders[1]], extra={"mine": holders[2]}, checkpointer=Checkpointer("ours"))
        assert [each.value for each in holders] == [7, 7, 7]


def test_manual_seed_fixes_the_initial_weights_and_seed_fixes_the_run(monkeypatch):
    def built_after(set_seed):
        set_seed(1)
        return weights(nn.Linear(4, 1))

    monkeypatch.setattr(os, "environ", os.environ.copy())
    assert torch.equal(built_after(lightning.seed_everything), built_after(torch.manual_seed))
    model = network(0.5)
    ends = [
        weights(our_fit(copy.deepcopy(model), data=Loader(SAMPLES, 2, shuffle=True), steps=3, seed=seed).model)
        for seed in (1, 1, 2)
    ]
    assert torch.equal(ends[0], ends[1]) and not torch.equal(ends[0], ends[2])


def test_both_switch_on_deterministic_kernels(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    seen = []

    def step(model, batch):
        seen.append(torch.are_deterministic_algorithms_enabled())
        return loss_of(model, batch)

    our_fit(step=step, steps=1, deterministic=True)
    try:
        their_fit(Module(step=step), max_steps=1, deterministic=True)
    finally:
        torch.use_deterministic_algorithms(False)
    assert seen == [True, True]


def terminating_at(call):
    """A step function that sends its own process SIGTERM."""
    calls = iter(range(1, 1000))

    def step(model, batch):
        if next(calls) == call:
            signal.raise_signal(signal.SIGTERM)
        return loss_of(model, batch)

    return step


def test_on_sigterm_lightning_saves_only_if_asked():
    for asked, saved in [(False, []), (True, [3])]:
        saver = theirs.ModelCheckpoint(f"theirs-{asked}", save_on_exception=asked)
        with pytest.raises(SystemExit):
            their_fit(Module(step=terminating_at(3)), max_steps=8, callbacks=[saver])
        assert steps_in(saver.dirpath) == saved
    with pytest.raises(Preempted):
        our_fit(step=terminating_at(3), steps=8, checkpointer=Checkpointer("ours"))
    assert list_steps("ours") == [3]


@pytest.mark.parametrize(
    ("loader", "dropout", "is_exact"),
    [(DataLoader, 0.0, False), (StatefulDataLoader, 0.0, True), (StatefulDataLoader, 0.5, False)],
)
def test_lightning_resumes_the_data_of_a_stateful_loader_but_no_random_generator(loader, dropout, is_exact):
    def fit(**options):
        return weights(their_fit(Module(network(dropout)), loader(SAMPLES, 2), max_steps=6, **options).model)

    unbroken = fit(callbacks=[theirs.ModelCheckpoint("theirs", "{step}", every_n_train_steps=3, save_top_k=-1)])
    assert torch.equal(fit(ckpt_path="theirs/step=3.ckpt"), unbroken) == is_exact


def test_we_resume_exactly_without_being_asked():
    def fit(**options):
        return our_fit(network(0.5), data=Loader(SAMPLES, 2, shuffle=True), **options)

    fit(steps=3, checkpointer=Checkpointer("ours"))
    run = fit(steps=6, checkpointer=Checkpointer("ours"))
    assert run.resumed and torch.equal(weights(run.model), weights(fit(steps=6).model))


def test_lightning_loads_a_flipped_bit_and_we_go_back_one_checkpoint(tmp_path):
    def flip(path, model):
        content = bytearray(path.read_bytes())
        content[content.index(model[0].weight.detach().numpy().tobytes())] ^= 1
        path.write_bytes(content)

    trainer = their_fit(max_steps=2)
    trainer.save_checkpoint("last.ckpt")
    flip(tmp_path / "last.ckpt", trainer.model.net)
    assert not torch.equal(weights(their_fit(max_steps=2, ckpt_path="last.ckpt").model), weights(trainer.model))

    run = our_fit(steps=2, checkpoint_every=1, checkpointer=Checkpointer("ours"))
    flip(tmp_path / "ours/step_000000002/model.safetensors", run.model)
    with pytest.warns(CheckpointWarning):
        assert our_trainer(checkpointer=Checkpointer("ours")).restore() == 1
