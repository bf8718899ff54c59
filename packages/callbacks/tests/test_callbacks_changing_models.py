"""Averages of models that change: on `eval()`, in their buffers, and in which of their layers train."""

import copy
import math

import loralib
import pytest
import torch
from callbacks_parts import fit, hooks, network, pairs, regress, same_bits, trainer_for
from torch import nn
from torch.ao.quantization import FakeQuantize, MovingAveragePerChannelMinMaxObserver

from treadle.callbacks import EMA, EveryN, GradClip, NormMonitor, PostHocEMA
from treadle.trainloop import Loader, Trainer


class Replacing(loralib.Linear):
    """Merges by giving its weight other data, and not in place."""

    def train(self, mode=True):
        if mode != self.training:
            self.merged = not mode
            self.weight.data = self.weight + (-1 if mode else 1) * self.scaling * self.lora_B @ self.lora_A
        return nn.Linear.train(self, mode)


def adapted(kind=loralib.Linear, base_trains=False):
    model = network()
    model[0] = kind(3, 5, r=2, lora_alpha=8)
    model[0].weight.requires_grad_(base_trains)
    return model


def quantized():
    model = network()
    model.insert(1, FakeQuantize(MovingAveragePerChannelMinMaxObserver, qscheme=torch.per_channel_affine, ch_axis=1))
    return model


def weight_normed():
    model = network()
    nn.utils.parametrizations.weight_norm(model[0])
    return model


MODELS = {
    "loralib": adapted,
    "loralib with a base that trains": lambda: adapted(base_trains=True),
    "replacing": lambda: adapted(Replacing),
    "observers": quantized,
    "weight norm": weight_normed,
}


@pytest.mark.parametrize("kind", MODELS)
def test_the_average_is_what_is_scored_and_scoring_changes_no_bit(kind):
    def score(model):
        return regress(model, pairs(8)[:]).loss.item()

    sampled = []
    sample = EveryN(1, lambda run, *unused: sampled.append(score(run.model)), weights="ema")
    trainer = trainer_for([EMA(0.8, warmup=0), sample], MODELS[kind](), validate_every=1)
    run = trainer.fit(Loader(pairs(), 4), Loader(pairs(8), 8), steps=6)
    unwatched = fit([EMA(0.8, warmup=0)], 6, MODELS[kind]())
    same_bits([run.full_weights(), run.full_weights("ema")], [unwatched.full_weights(), unwatched.full_weights("ema")])

    averaged = MODELS[kind]()
    averaged.load_state_dict(unwatched.full_weights("ema"))
    expected = pytest.approx(score(averaged.eval()), rel=1e-5)
    assert sampled[-1] == expected != run.logged["val/loss"]
    if kind != "observers":  # Those see the batch with the plain weights first.
        assert run.logged["val_ema/loss"] == expected
        run.model.eval()
        assert trainer.validate(Loader(pairs(8), 8))["val_ema/loss"] == expected


class Cache(nn.Module):
    """A table and a mask that grow at the third step."""

    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.zeros(1))
        self.register_buffer("mask", torch.zeros(1, 1))
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def forward(self, x):
        self.calls += 1
        if self.calls == 3:
            self.table, self.mask = torch.arange(3.0), torch.full((3, 3), -math.inf).triu(1)
        return x


def test_the_average_of_a_resized_buffer_starts_again(tmp_path):
    post_hoc = PostHocEMA(tmp_path, snapshot_every=2)
    run = fit([EMA(0.5), post_hoc], 6, nn.Sequential(network(), Cache()))
    averaged = run.full_weights("ema")
    same_bits([averaged["1.table"], averaged["1.mask"]], [run.model[1].table, run.model[1].mask])
    torch.testing.assert_close(post_hoc.synthesize(0.08)["1.table"], torch.arange(3.0))


def thawed(folder, late, batch_size=8, **options):
    """Train with a first layer that is unfrozen after two steps. If `late`, it joins the optimizer only then."""

    def thaw(run):
        if run.step == 2:
            run.model[0].requires_grad_(True)
            if late:
                optimizer.add_param_group({"params": list(run.model[0].parameters())})

    model = network()
    model[0].requires_grad_(False)
    optimizer = torch.optim.SGD((model[2] if late else model).parameters(), 0.5)
    post_hoc = PostHocEMA(folder / str(late), snapshot_every=2)
    callbacks = [hooks(on_step_start=thaw), GradClip(0.05), EMA(0.8), post_hoc]
    trainer = Trainer(model, optimizer, regress, callbacks=callbacks, device="cpu", validate_every=1, **options)
    run = trainer.fit(Loader(pairs(), batch_size), Loader(pairs(8), 4), steps=8)
    return run.full_weights(), run.full_weights("ema"), post_hoc.synthesize(0.1)


def test_a_layer_that_joins_the_optimizer_later_is_averaged_from_the_start(tmp_path):
    late, early = thawed(tmp_path, True), thawed(tmp_path, False)
    torch.testing.assert_close(late, early)
    assert not torch.equal(late[0]["0.weight"], late[1]["0.weight"])


def with_a_new_head(options):
    def add_head(run):
        if run.step == 1:
            run.model.append(nn.Linear(1, 1))
            run.optimizers["main"].add_param_group({"params": list(run.model[3].parameters())})

    return fit([hooks(on_step_start=add_head), EMA(), NormMonitor(3)], 3, **options)


def on_each_rank(folder, options):
    found = [thawed(folder, late, 4, **options) for late in (False, True)]
    outside = hooks(
        on_fit_start=lambda run: run.optimizers["main"].add_param_group({"params": nn.Parameter(torch.ones(1))})
    )
    with pytest.raises(ValueError, match="parameters outside the module"):
        fit([outside], 1, **options)
    if options:
        with pytest.raises(ValueError, match=r"3\.weight was added to the model after FSDP"):
            with_a_new_head(options)
    else:
        run = with_a_new_head(options)
        same_bits(*run.ranks.gather([run.full_weights(), run.full_weights("ema")]))
    return found


@pytest.mark.parametrize("options", [{}, {"strategy": "fsdp"}, {"strategy": "fsdp", "shard": nn.Linear}])
def test_a_layer_unfrozen_later_is_synced_clipped_and_averaged_on_two_ranks(options, launch, tmp_path):
    job = launch(on_each_rank, tmp_path, options, ranks=2)
    expected = [thawed(tmp_path / "alone", late) for late in (False, True)]
    for found in job.results():
        torch.testing.assert_close(found, expected)


def test_a_layer_added_during_the_run_has_its_gradients_cleared_and_is_measured():
    run = with_a_new_head({})
    assert run.model[3].weight.grad is None
    assert {"weight_norm/3", "grad_norm/3"} <= run.logged.keys()
    assert "3.weight" in run.callbacks["ema"].state_dict()["weights"]


def test_a_step_may_use_the_average_as_a_teacher():
    def step(model, batch, run):
        result = regress(model, batch)
        with run.evaluating("ema"):  # Before the backward pass, which needs the batch norm's buffers unchanged.
            model(batch[0])
        return result

    model = nn.Sequential(network(), nn.BatchNorm1d(1))
    expected = fit([], 3, copy.deepcopy(model)).full_weights()
    same_bits(fit([EMA()], 3, model, step).full_weights(), expected)


def test_no_average_is_made_up_for_a_step_before_a_layer_joined(tmp_path):
    thawed(tmp_path, True)
    with pytest.raises(ValueError, match="other weights than the snapshots of step 2"):
        PostHocEMA(tmp_path / "True").synthesize(0.08, step=2)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("wrap", [torch.jit.script, lambda model: torch.compile(model, backend="eager")])
def test_a_scripted_or_compiled_model_skips_and_validates_as_a_plain_one(wrap):
    def trained(wrap):
        def step(model, batch, run):
            return regress(model, (batch[0] * (math.nan if run.step == 2 else 1), batch[1]))

        model = wrap(nn.Sequential(network(), nn.BatchNorm1d(1)))
        return list(fit([EMA()], 4, model, step, validate_every=3).full_weights("ema").values())

    torch.testing.assert_close(trained(wrap), trained(lambda model: model))
