"""What may change during a run or between two scripts: a resume is exact, or names the difference."""

import warnings

import pytest
import torch
from resumable import Noisy, assert_same_bits, build, fit, hooks
from torch import nn
from torch.ao.quantization import FakeQuantize, MovingAveragePerChannelMinMaxObserver
from torch.utils.data import ConcatDataset, Subset

from treadle.callbacks import EMA, EveryN
from treadle.checkpointing import Checkpointer, list_steps
from treadle.trainloop import Loader, Mix, Run, StepResult, Trainer, schedule

INPUTS = torch.randn(16, 4, generator=torch.Generator().manual_seed(0))


def layers(*more):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), *more)


def mean_square(model, x):
    return model(x["x"] if isinstance(x, dict) else x).square().mean()


def trainer_for(folder, model, *callbacks, parameters=None, keep=None, **options):
    optimizer = torch.optim.AdamW(parameters or model.parameters(), 0.01)
    checkpointer = Checkpointer(folder, **(keep or {"keep_last": None}))
    options = {"scheduler": schedule(optimizer, "cosine", steps=20), "checkpointer": checkpointer, **options}
    return Trainer(model, optimizer, mean_square, callbacks=[*callbacks, EMA(0.8)], device="cpu", **options)


def trained(trainer, steps):
    run = trainer.fit(Loader(INPUTS, 4), steps=steps)
    return run.full_weights(), run.full_weights("ema")


def marked(fingerprint):
    dataset = Noisy()
    if fingerprint is not None:
        dataset.fingerprint = fingerprint
    return dataset


WRAPPERS = {
    "data.dataset": lambda dataset: dataset,
    "data.dataset.datasets[1]": lambda dataset: Mix([Noisy(5), dataset], [1, 1]),
    "data.dataset.dataset.datasets[0]": lambda dataset: Subset(ConcatDataset([dataset]), range(9)),
}


@pytest.mark.parametrize("path", WRAPPERS)
def test_other_data_of_the_same_length_is_refused_by_its_fingerprint(path, tmp_path):
    def data(fingerprint):
        return Loader(WRAPPERS[path](marked(fingerprint)), 3)

    fit(build(tmp_path), 1, data=data("cats"))
    with pytest.raises(ValueError, match="cannot go on") as refusal:
        fit(build(tmp_path), 2, data=data("dogs"))
    assert f"the fingerprint of {path} was cats and is now dogs" in str(refusal.value)
    with pytest.warns(UserWarning, match="was cats and is now dogs"):
        assert build(tmp_path).fit(data("dogs"), steps=2, new_data=True).step == 2


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("before", "after"), [(None, "cats"), ("cats", None), ("cats", "cats")])
def test_a_fingerprint_on_one_side_only_stops_neither_a_resume_nor_a_rollback(before, after, tmp_path):
    once = hooks(on_step_end=lambda run, *unused: (run.step, run.rollbacks) == (2, 0) and run.request_rollback())
    fit(build(tmp_path, callbacks=[once]), 1, data=Loader(marked(before), 3))
    outcome = fit(build(tmp_path, callbacks=[once]), 2, data=Loader(marked(after), 3))
    assert (outcome["seen"][1][0], outcome["counters"]["rollbacks"]) == (
        15,
        1,
    )  # The third global batch ends with 15 to 17.


def thawing(folder, late, *callbacks, **options):
    """A trainer whose first layer is unfrozen after 3 steps, and whose last bias is frozen after 4."""

    def change(run):
        if run.step == 3:
            run.model[0].requires_grad_(True)
            if late:
                run.optimizers["main"].add_param_group({"params": list(run.model[0].parameters()), "lr": 0.003})
        if run.step == 4:
            run.model[2].bias.requires_grad_(False)

    model = layers()
    model[0].requires_grad_(False)
    parameters = model[2].parameters() if late else None
    return trainer_for(folder, model, hooks(on_step_start=change), *callbacks, parameters=parameters, **options)


def cut_and_whole(folder, late, options):
    with warnings.catch_warnings(action="error", category=UserWarning):
        for steps in (2, 4, 5, 6):
            trained(thawing(folder / f"cut {late}", late, **options), steps)
        return [trained(thawing(folder / f"{name} {late}", late, **options), 8) for name in ("cut", "whole")]


@pytest.mark.parametrize("late", [False, True])
def test_what_a_callback_froze_or_unfroze_is_resumed_exactly(late, tmp_path):
    cut, whole = cut_and_whole(tmp_path, late, {})
    assert_same_bits(cut, whole)
    assert not torch.equal(whole[0]["0.weight"], layers()[0].weight)


def test_a_group_added_during_the_run_is_resumed_exactly_under_fsdp(launch, tmp_path):
    for cut, whole in launch(
        cut_and_whole, tmp_path, True, {"strategy": "fsdp", "shard": nn.Linear}, ranks=2
    ).results():
        assert_same_bits(cut, whole)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("cut", [0, 5])
def test_a_rollback_freezes_and_unfreezes_as_the_checkpoint_had_it(late, cut, tmp_path):
    def roll_back_once(run, *unused):
        if (run.step, run.rollbacks) == (6, 0):
            run.request_rollback(4)

    def trainer(name, *functions):
        return thawing(tmp_path / name, late, *functions, checkpoint_every=1)

    same_batch = [INPUTS]  # So that the batches that the rollback leaves out make no difference.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "A list of batches")
        trainer("a", hooks(on_step_end=roll_back_once)).fit(same_batch, steps=cut)
        runs = [trainer("a", hooks(on_step_end=roll_back_once)), trainer("b")]
        rolled_back, plain = (each.fit(same_batch, steps=8) for each in runs)
    assert rolled_back.rollbacks == 1
    assert_same_bits(*([run.full_weights(), run.full_weights("ema")] for run in (rolled_back, plain)))


def test_what_the_script_freezes_otherwise_is_obeyed_and_named(tmp_path):
    def model(frozen):
        model = layers()
        model[frozen].requires_grad_(False)
        return model

    before, _ = trained(trainer_for(tmp_path, model(0)), 2)
    with pytest.warns(UserWarning, match="now trainable: 0.weight, 0.bias; .* now frozen: 2.weight, 2.bias"):
        after, _ = trained(trainer_for(tmp_path, model(2)), 4)
    assert [torch.equal(before[key], after[key]) for key in ("0.weight", "2.weight")] == [False, True]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("cut", [1, 3, 5])
def test_a_script_that_unfreezes_between_its_stages_resumes_in_either(cut, tmp_path):
    def script(name, limit):
        model = layers()
        model[0].requires_grad_(False)
        trainer = trainer_for(tmp_path / name, model)
        outcome = trained(trainer, min(3, limit))
        model[0].requires_grad_(True)
        return trained(trainer, limit) if limit > 3 else outcome

    script("cut", cut)
    assert_same_bits(script("cut", 7), script("whole", 7))


def first_stage(folder, *callbacks, **options):
    model = layers()
    return trainer_for(folder, model, *callbacks, parameters=model[2].parameters(), **options)


def add_first_layer(trainer):
    trainer.run.optimizers["main"].add_param_group({"params": trainer.run.model[0].parameters()})


@pytest.mark.filterwarnings("error")
def test_a_script_that_adds_a_group_between_its_stages_resumes_in_the_second(tmp_path):
    def script(name, limit):
        trained(trainer := first_stage(tmp_path / name), 3)
        add_first_layer(trainer)
        return trained(trainer, limit)

    script("cut", 5)
    assert_same_bits(script("cut", 7), script("whole", 7))


def test_a_group_that_the_script_added_is_never_dropped_in_silence(tmp_path):
    roll_back = hooks(on_step_end=lambda run, *unused: (run.step, run.rollbacks) == (4, 0) and run.request_rollback())
    trained(continued := first_stage(tmp_path, roll_back), 3)
    restored = first_stage(tmp_path, roll_back)
    restored.restore()
    for trainer in (restored, continued):
        add_first_layer(trainer)
        with pytest.raises(ValueError, match="step 3 lacks a parameter group"):
            trained(trainer, 6)


def test_a_hand_written_loop_gets_back_what_trains_and_what_was_logged(tmp_path):
    def loop(steps):
        model = layers()
        model[0].requires_grad_(False)
        with Run(model) as run, Checkpointer(tmp_path) as checkpoints:
            checkpoints.load(state := {"model": model, **run.entries()})
            run.start()
            while run.step < steps:
                model[0].requires_grad_(True)
                run.end_step(INPUTS, StepResult(mean_square(model, INPUTS)))
                run.log({"score": 0.5})
                checkpoints.save(run.step, state)
        return model[0].weight.requires_grad, run.logged["score"]

    assert loop(1) == loop(1) == (True, 0.5)


def test_a_mode_that_a_callback_set_once_is_named_and_one_that_it_always_sets_is_not(tmp_path):
    def trainer(name, when):
        fix_statistics = hooks(on_step_start=lambda run: when(run.step) and run.model[3].eval())
        return trainer_for(tmp_path / name, layers(nn.BatchNorm1d(4)), fix_statistics)

    with warnings.catch_warnings(action="error"):
        for steps in (2, 4):
            trained(trainer("always", lambda step: step >= 1), steps)
        trained(trainer("once", lambda step: step == 1), 2)
    with pytest.warns(UserWarning, match=r"in eval mode were \[3\] in the checkpoint, and are now \[\]"):
        trained(trainer("once", lambda step: step == 1), 4)


class Growing(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(0, 4))
        self.register_buffer("first", None)

    def forward(self, x):
        self.seen = torch.cat([self.seen, x.detach()])
        self.first = x.detach()[0] if self.first is None else self.first
        return x + self.seen.mean(0) + self.first


class Merging(nn.Linear):
    """Doubles its weight in eval mode."""

    def train(self, mode=True):
        if mode != self.training:
            self.weight.data *= 0.5 if mode else 2
        return super().train(mode)


CHANGING = {
    "growing": lambda: layers(Growing()),
    "observers": lambda: layers(
        FakeQuantize(MovingAveragePerChannelMinMaxObserver, qscheme=torch.per_channel_affine, ch_axis=1)
    ),
    "merging, and loaded in eval mode": lambda: layers().append(Merging(4, 4)).eval(),
}


@pytest.mark.filterwarnings("error::UserWarning:treadle")
@pytest.mark.parametrize("kind", CHANGING)
def test_a_module_that_changes_itself_is_resumed_rolled_back_and_restored_exactly(kind, tmp_path):
    def trainer(name):
        back = hooks(on_step_end=lambda run, *unused: (run.step, run.rollbacks) == (4, 0) and run.request_rollback(2))
        return trainer_for(tmp_path / name, CHANGING[kind](), back, checkpoint_every=1)

    trained(trainer("cut"), 3)
    whole = trainer("whole")
    assert_same_bits(trained(trainer("cut"), 6), trained(whole, 6))
    restored = trainer("cut")
    restored.restore()
    assert restored.validate(Loader(INPUTS, 4)) == whole.validate(Loader(INPUTS, 4))


def scored(folder, monitor, *callbacks, validation=True, **options):
    """Train for 8 steps, of which the third has the best validation loss."""
    keep = {"keep_last": 1, "keep_best": 1, "monitor": monitor}
    options = {
        "validation_step": lambda model, x, run: torch.tensor(abs(run.step - 3.0)),
        "validate_every": 1,
        **options,
    }
    trainer = trainer_for(folder, layers(), *callbacks, keep=keep, **options)
    return trainer.fit(Loader(INPUTS, 4), Loader(INPUTS, 8) if validation else None, steps=8)


def best_steps_saved(folder):
    saved = []
    scored(folder, "val/loss", hooks(on_checkpoint_start=lambda run: saved.append(run.step)), validate_first=True)
    return saved


def test_a_validation_that_enters_the_best_is_saved_and_no_other(launch, tmp_path):
    assert launch(best_steps_saved, tmp_path / "run", ranks=2).results() == [[1, 2, 3, 8]] * 2
    assert list_steps(tmp_path / "run") == [3, 8]


@pytest.mark.filterwarnings("error")
def test_a_rollback_reaches_as_far_as_promised_when_every_validation_is_the_best(tmp_path):
    def roll_back_once(run, *unused):
        if (run.step, run.rollbacks) == (9, 0):
            run.request_rollback(run.rollback_reach)

    keep = {"keep_last": 2, "keep_best": 1, "monitor": "val/loss"}
    options = {"keep": keep, "checkpoint_every": 4, "validate_every": 2}
    trainer = trainer_for(tmp_path, layers(), hooks(on_step_end=roll_back_once), **options)
    assert trainer.fit(Loader(INPUTS, 16), [INPUTS], steps=10).rollbacks == 1


def test_a_score_that_a_callback_logs_now_and_then_is_kept_too_and_a_rerun_reports_it(tmp_path):
    for _ in range(2):
        run = scored(tmp_path, "fid", EveryN(2, lambda run, *unused: run.log({"fid": abs(run.step - 4)})))
        assert (list_steps(tmp_path), run.logged["fid"], run.logged["val/loss"]) == ([4, 8], 4, 5)


@pytest.mark.parametrize(
    ("monitor", "validation", "step"),
    [("val_loss", True, 0), ("val/loss", False, 0), ("val/psnr", True, 1), ("fid", True, 8)],
)
def test_a_monitor_that_nothing_logs_is_warned_of_as_soon_as_that_is_known(monitor, validation, step, tmp_path):
    steps = [0]
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning, match=f"by '{monitor}', but nothing"):
        scored(tmp_path, monitor, hooks(on_step_end=lambda run, *unused: steps.append(run.step)), validation=validation)
    assert steps[-1] == step


def test_state_that_cannot_be_stored_is_refused_after_the_first_step(tmp_path):
    notes = {}
    spoil = hooks(on_step_end=lambda *unused: notes.update(handle=object()))
    trainer = trainer_for(tmp_path, layers(), spoil, extra={"notes": notes})
    with pytest.raises((TypeError, ValueError), match=r"Cannot store state\['notes'\]"):
        trained(trainer, 500)
    assert trainer.run.step == 1


def test_state_that_is_made_ready_for_each_checkpoint_is_not_refused(tmp_path):
    notes = {"handle": object()}
    prepare = hooks(on_checkpoint_start=lambda run: notes.update(handle=run.step))
    trained(trainer_for(tmp_path, layers(), prepare, extra={"notes": notes}), 3)
    assert notes == {"handle": 3}


def test_a_checkpointer_with_only_the_first_releases_members_works(tmp_path):
    class Own:
        def __init__(self):
            self._inner = Checkpointer(tmp_path, keep_best=1, monitor="val/loss")

        def __getattr__(self, name):
            if name in ("monitor", "is_among_best", "check"):
                raise AttributeError(name)
            return getattr(self._inner, name)

    assert scored(tmp_path / "unused", "val/loss", checkpointer=Own()).step == 8
    assert list_steps(tmp_path) == [8]
