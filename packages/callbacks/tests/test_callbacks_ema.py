import math

import pytest
import torch
from callbacks_parts import fit, follow, hooks, network, pairs, regress, same_bits, trainer_for
from torch import nn

from treadle.callbacks import EMA, GradClip
from treadle.callbacks.averaging import average
from treadle.trainloop import Loader, Run, StepResult

ROWS = torch.randn(40, 6, generator=torch.Generator().manual_seed(0)).cumsum(0)


def average_of(run):
    return run.callbacks["ema"].state_dict()["weights"]


@pytest.mark.parametrize("warmup", [0, 10])
def test_constant_decay_with_and_without_warm_up(device, warmup):
    run, _ = follow([EMA(0.7, warmup=warmup)], ROWS.to(device))
    expected = torch.zeros(6, dtype=torch.float64)
    for count, row in enumerate(ROWS, 1):
        decay = min(0.7, count / (count + warmup))
        expected = decay * expected + (1 - decay) * row
    torch.testing.assert_close(run.full_weights("ema")["weight"], expected.float())


@pytest.mark.parametrize("sigma_rel", [0.05, 0.1, 0.2])
def test_power_decay_has_the_stated_width(sigma_rel):
    # Averaging the weight (t, t²) gives the first two moments of the profile over time.
    time = torch.linspace(0, 1, 400, dtype=torch.float64)
    mean, square = average_of(follow([EMA(sigma_rel=sigma_rel)], torch.stack([time, time**2], 1))[0])["weight"]
    assert (square - mean**2).sqrt().item() == pytest.approx(sigma_rel, 0.01)


def test_small_updates_to_bfloat16_weights_are_not_lost(device):
    run, _ = follow([EMA(0.999, warmup=0)], torch.ones(300, 2, dtype=torch.bfloat16, device=device))
    torch.testing.assert_close(average_of(run)["weight"].cpu(), torch.full((2,), 1 - 0.999**300))
    same_bits(run.full_weights("ema")["weight"], torch.full((2,), 1 - 0.999**300).bfloat16())


def test_half_precision_weights_are_widened_in_pieces_with_the_same_result(monkeypatch):
    def train():
        return average_of(
            fit([EMA()], 3, network().bfloat16(), lambda model, batch: regress(model, [x.bfloat16() for x in batch]))
        )

    whole = train()
    monkeypatch.setattr(average, "_MAX_UPCAST_ELEMENTS", 4)
    same_bits(train(), whole)


@pytest.mark.parametrize("options", [{"decay": 0.9}, {"sigma_rel": 0.1}])
def test_a_resume_brings_back_the_update_count(options):
    _, state = follow([EMA(**options)], ROWS[:7], skip={3})
    resumed, _ = follow([EMA(**options)], ROWS[:12], 7, state)
    assert resumed.callbacks["ema"].updates == 11
    same_bits(average_of(resumed), average_of(follow([EMA(**options)], ROWS[:12], skip={3})[0]))


def test_a_non_finite_gradient_never_reaches_the_average():
    poison = hooks(before_update=lambda run, _: run.step == 2 and run.model[0].bias.grad.fill_(math.nan))
    run = fit([poison, GradClip(1.0), EMA()], 3, precision="bf16")
    same_bits(average_of(run), average_of(fit([GradClip(1.0), EMA()], 2, precision="bf16")))


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.norm, self.frozen = network(), nn.BatchNorm1d(1), nn.Linear(1, 1).requires_grad_(False)
        self.twin = self.body[2]
        self.register_buffer("mask", torch.tensor([0.0, -math.inf]))
        self.register_buffer("seen", torch.zeros(()))
        self.register_buffer("scratch", torch.zeros(1), persistent=False)

    def forward(self, x):
        if self.training:
            self.seen = self.seen + 1  # A new tensor each time.
        return self.frozen(self.norm(self.body(x)))


@pytest.mark.parametrize("average_buffers", [True, False])
def test_buffers_frozen_and_tied_weights(average_buffers):
    model = Mixed()
    optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 0.1)
    with Run(model, optimizer, callbacks=[EMA(0.5, warmup=0, average_buffers=average_buffers)]) as run:
        run.start()
        for _ in range(2):
            result = regress(model, pairs()[:])
            result.loss.backward()
            optimizer.step()
            run.end_step(pairs()[:], result)
    stored, averaged = average_of(run), run.full_weights("ema")
    same_bits(averaged, {**model.state_dict(), **stored})
    assert not stored.keys() & {"frozen.weight", "mask", "scratch", "norm.num_batches_tracked"}
    assert stored["twin.weight"] is stored["body.2.weight"]
    assert averaged["seen"] == (1.25 if average_buffers else 2)
    assert torch.equal(averaged["norm.running_mean"], model.norm.running_mean) != average_buffers


def test_a_chosen_submodule_keeps_the_whole_models_keys():
    run = fit([EMA(modules="2")], 3)
    assert list(average_of(run)) == ["2.weight", "2.bias"]
    same_bits(run.full_weights("ema")["0.weight"], run.full_weights()["0.weight"])


def test_validation_reports_each_and_a_hook_sees_their_outputs(device):
    seen = []
    watch = hooks(on_validation_step_end=lambda run, batch, result: seen.append(result))
    run = fit([EMA(0.5), EMA(0.9, warmup=0), watch], 5, validate_every=5, device=device)
    assert len({run.logged[f"{prefix}/loss"] for prefix in ("val", "val_ema", "val_ema_2")}) == 3
    for variant in (None, "ema", "ema_2"):
        model = network()
        model.load_state_dict(run.full_weights(variant))
        expected = regress(model, pairs(8)[:])
        outputs = torch.cat([(each.variants[variant] if variant else each).outputs for each in seen])
        torch.testing.assert_close(outputs.cpu(), expected.outputs)
        assert run.logged[f"val_{variant}/loss" if variant else "val/loss"] == pytest.approx(expected.loss.item(), 1e-5)


def test_the_swap_is_undone_when_validation_raises(device):
    calls = []

    def fails_with_the_average(model, batch):
        calls.append(model[0].weight.clone())
        return StepResult(torch.tensor(1 / (2 - len(calls))))

    trainer = trainer_for([EMA()], validation_step=fails_with_the_average, device=device)
    with pytest.raises(ZeroDivisionError):
        trainer.fit(Loader(pairs(), 4), Loader(pairs(), 4), steps=3)
    unbroken = fit([EMA()], 3, device=device)
    same_bits(calls[1], average_of(unbroken)["0.weight"])
    same_bits(trainer.run.full_weights(), unbroken.full_weights())
    same_bits(average_of(trainer.run), average_of(unbroken))


def test_a_swap_inside_autocast_is_seen():
    run, inputs = fit([EMA(0.9, warmup=0)], 5), pairs()[:][0]
    with run.evaluating("ema"), torch.autocast("cpu"):
        expected = run.model(inputs)
    with torch.autocast("cpu"):
        plain = run.model(inputs)
        with run.evaluating("ema"):
            same_bits(run.model(inputs), expected)
        same_bits(run.model(inputs), plain)


def test_starts_from_weights_loaded_after_setup():
    run, _ = follow([EMA(0.5, warmup=0)], ROWS[:8], start=7)
    torch.testing.assert_close(average_of(run)["weight"], ROWS[6:8].mean(0))


def test_a_second_fit_goes_on_with_the_average():
    trainer = trainer_for([EMA()])
    for steps in (3, 6):
        trainer.fit(Loader(pairs(), 4), steps=steps)
    same_bits(average_of(trainer.run), average_of(fit([EMA()], 6)))


def test_stored_states_that_do_not_fit():
    ema = fit([EMA()], 2).callbacks["ema"]
    state = ema.state_dict()
    with pytest.raises(ValueError, match="version 2"):
        ema.load_state_dict({**state, "version": 2})
    with pytest.raises(ValueError, match=r"0\.bias has shape \(1,\)"):
        ema.load_state_dict({**state, "weights": {**state["weights"], "0.bias": torch.zeros(1)}})
    run = fit([EMA()], 2)
    with pytest.warns(UserWarning, match=r"0\.bias"):
        run.callbacks["ema"].load_state_dict(fit([EMA(modules="2")], 1).callbacks["ema"].state_dict())
    same_bits(average_of(run)["0.bias"], run.model[0].bias.data)


def test_mistakes_show_before_the_first_step():
    for options in [{"decay": 1.0}, {"decay": 0.9, "sigma_rel": 0.1}, {"sigma_rel": 0.3}, {"warmup": -1}]:
        with pytest.raises(ValueError, match=next(iter(options))):
            EMA(**options)
    with pytest.raises(ValueError, match=r"no submodule 'bodi'.*body"):
        fit([EMA(modules="bodi")], 1, Mixed())
    with pytest.raises(ValueError, match="nothing to average"):
        fit([EMA(modules="1")], 1)
