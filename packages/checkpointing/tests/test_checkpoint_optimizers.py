"""An optimizer's state follows its parameters' names, through other orders and groups that a run adds."""

import copy
import random

import pytest
import torch
from checkpoint_support import Box, assert_same
from torch import nn
from torch.optim import lr_scheduler as schedules

from treadle.checkpointing import Checkpointer, CheckpointWarning, read_checkpoint
from treadle.checkpointing.cli import main

pytestmark = pytest.mark.filterwarnings("error::treadle.checkpointing.CheckpointWarning")
SCALES = {"a": 1, "b": 30, "c": 900}


def heads(order="abc", width=lambda name: 2):
    torch.manual_seed(0)
    layers = {name: nn.Linear(3, width(name)) for name in SCALES}
    return nn.ModuleDict({name: layers[name] for name in order})


def train(state, steps):
    def closure():
        state["optimizer"].zero_grad()
        loss = sum((state["model"][name](torch.ones(3)) - scale).square().sum() for name, scale in SCALES.items())
        loss.backward()
        return loss

    for _ in range(steps):
        state["optimizer"].step(closure)
        if "scheduler" in state:
            state["scheduler"].step(*[1.0] * isinstance(state["scheduler"], schedules.ReduceLROnPlateau))
    return state


def save(folder, state):
    with Checkpointer(folder) as checkpoints:
        checkpoints.save(1, state)
    return state


def resume(folder, state):
    Checkpointer(folder).load(state)
    return state


def assert_go_on_alike(one, other):
    weights = [dict(sorted(train(state, 4)["model"].state_dict().items())) for state in (one, other)]
    assert_same(*weights)


def grouped(*groups, order="abc", kind=torch.optim.AdamW):
    model = heads(order)
    rates = {"a": 0.1, "b": 0.02, "c": 0.003}
    members = [
        {"params": [p for n in group for p in model[n].parameters()], "lr": rates[min(group)]} for group in groups
    ]
    return {"model": model, "optimizer": kind(members)}


@pytest.mark.parametrize("kind", ["AdamW", "Adafactor", "NAdam", "LBFGS"])
def test_layers_in_another_order_resume_exactly(tmp_path, kind):
    def make(order):
        model, options = heads(order, lambda name: 2 + (name == "c")), {"max_iter": 2} if kind == "LBFGS" else {}
        return {"model": model, "optimizer": getattr(torch.optim, kind)(model.parameters(), lr=0.01, **options)}

    assert_go_on_alike(save(tmp_path, train(make("abc"), 3)), resume(tmp_path, make("cba")))


class OwnSchedule(schedules.LRScheduler):
    def __init__(self, optimizer):
        self.floors, self.milestones = [group["lr"] / 2 for group in optimizer.param_groups], [1, 2, 3]
        super().__init__(optimizer)

    def get_lr(self):
        return [floor + base / (1 + self.last_epoch) for floor, base in zip(self.floors, self.base_lrs, strict=True)]


def rates(optimizer):
    return [group["lr"] for group in optimizer.param_groups]


SCHEDULES = [
    lambda o: schedules.LambdaLR(o, [lambda step, rate=rate: (1 - rate) ** step for rate in rates(o)]),
    lambda o: schedules.CyclicLR(o, rates(o), [3 * rate for rate in rates(o)], 3),
    lambda o: schedules.ReduceLROnPlateau(o, patience=1, min_lr=[rate / 50 for rate in rates(o)]),
    lambda o: schedules.SequentialLR(o, [schedules.LinearLR(o), schedules.CosineAnnealingWarmRestarts(o, 9)], [4]),
    OwnSchedule,
]


@pytest.mark.parametrize("seed", range(10))
def test_groups_members_and_entries_in_any_order_resume_exactly(tmp_path, seed):
    draw = random.Random(seed)

    def make():
        groups = [draw.sample(group, len(group)) for group in (["ac", "b"], "abc")[seed // 5]]
        state = grouped(*draw.sample(groups, len(groups)), order=draw.sample("abc", 3))
        state["scheduler"] = SCHEDULES[seed % 5](state["optimizer"])
        return dict(draw.sample(list(state.items()), 3))

    saved = save(tmp_path, train(make(), 3))
    for _ in range(3):
        assert_go_on_alike(resume(tmp_path, saved), fresh := resume(tmp_path, make()))
    assert_go_on_alike(save(tmp_path / "again", fresh), resume(tmp_path / "again", make()))


def test_wrappers_ties_loose_parameters_and_several_optimizers(tmp_path):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    def make(flip):
        model = heads("abc"[::flip])
        model["c"].weight = model["a"].weight
        scale, loose = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2))
        weights, biases = [model["a"].weight, model["b"].weight], [scale, *(model[n].bias for n in "abc"), loose]
        for at, parameter in enumerate(weights + biases):
            parameter.grad = torch.full_like(parameter, at + 1.0)
        if flip == -1:
            model["b"] = checkpoint_wrapper(model["b"])
            model = torch.compile(model, backend="eager")
        optimizers = {"one": torch.optim.Adam(weights[::flip]), "other": torch.optim.Adam(biases[::flip])}
        return {"model": model, "scale": scale, **optimizers}

    saved = make(1)
    for name in ("one", "other"):
        saved[name].step()
    save(tmp_path, saved)
    fresh = resume(tmp_path, make(-1))
    for name, count in (("one", 2), ("other", 5)):
        assert len(fresh[name].state) == count
        for parameter, moments in fresh[name].state.items():
            torch.testing.assert_close(moments["exp_avg"], parameter.grad / 10)


def without_notes(state):
    """The state as the first release stored it."""
    return {name: each.state_dict() for name, each in state.items()}


def test_an_optimizers_own_names_serve_where_the_checkpoint_has_no_others(tmp_path):
    def make(order):
        model = heads(order)
        return {"model": model, "optimizer": torch.optim.AdamW(model.named_parameters())}

    saved = train(make("abc"), 3)
    save(tmp_path, without_notes(saved))
    fresh = resume(tmp_path, make("cab"))
    assert fresh["optimizer"].param_groups[0]["param_names"] == list(fresh["model"].state_dict())
    assert_go_on_alike(saved, fresh)


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adafactor, type("Own", (torch.optim.Adam,), {})])
def test_without_names_the_order_counts_and_moments_must_fit(tmp_path, kind):
    def make(order):
        model = heads(order, lambda name: 2 + (name == "c"))
        return {"model": model, "optimizer": kind(model.parameters())}

    saved = train(make("abc"), 3)
    save(tmp_path, without_notes(saved))
    assert_go_on_alike(saved, resume(tmp_path, make("abc")))
    misfit = r"of shape \(2, .\) for model\.c\.weight, of shape \(3, 3\)"
    with pytest.warns(CheckpointWarning, match="in another order"), pytest.raises(ValueError, match=misfit):
        resume(tmp_path, other := make("cba"))
    assert not other["optimizer"].state


@pytest.mark.parametrize(
    ("before", "after", "words"),
    [
        (["ab"], ["ac"], "lacks model.b.weight, model.b.bias; it also holds model.c.weight"),
        (["a"], ["a", "b"], "also holds model.b.weight"),
        (["a", "b"], ["a"], "lacks model.b.weight"),
        (["ab", "c"], ["ac", "b"], "model.c.weight, .* in another group"),
        (["a", "b"], ["ab"], r"groups have \[4\] parameters, not \[2, 2\]"),
    ],
)
def test_other_members_or_groups_are_named(tmp_path, before, after, words):
    save(tmp_path, train(resume(tmp_path, grouped(*before)), 1))
    with pytest.raises(ValueError, match=f"'optimizer' is not the optimizer that was saved: .*{words}"):
        resume(tmp_path, grouped(*after))


def test_other_members_only_warn_where_there_are_no_moments(tmp_path):
    save(tmp_path, train(grouped("ab", kind=torch.optim.SGD), 1))
    with pytest.warns(CheckpointWarning, match=r"lacks model\.b\.weight"):
        resume(tmp_path, grouped("ac", kind=torch.optim.SGD))


def test_layers_that_a_listener_renames_go_by_their_order(tmp_path):
    class Shift:
        def adapt_load(self, step, states):
            states["model"] = {f"{int(key[0]) + 1}{key[1:]}": value for key, value in states["model"].items()}

    def make(*first):
        model = nn.Sequential(*first, *heads().values())
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    saved, fresh, checkpoints = make(), make(nn.Dropout()), Checkpointer(tmp_path)
    sum(layer(torch.ones(3)).sum() * at for at, layer in enumerate(saved["model"])).backward()
    saved["optimizer"].step()
    save(tmp_path, saved)
    checkpoints.add_listener(Shift())
    with pytest.warns(CheckpointWarning, match=r"by the order .* no model\.0\.weight"):
        checkpoints.load(fresh)
    assert_same(fresh["optimizer"].state_dict(), saved["optimizer"].state_dict())


def gradual():
    state = grouped("a")
    state["model"]["b"].requires_grad_(False)
    return state | {"scheduler": schedules.LambdaLR(state["optimizer"], lambda step: 0.9**step)}


def unfreeze(state, function=None):
    layer, scheduler = state["model"]["b"], state["scheduler"]
    layer.weight.requires_grad_(True)
    state["optimizer"].add_param_group({"params": layer.parameters(), "lr": 0.5, "initial_lr": 0.5})
    scheduler.base_lrs.append(0.5)
    scheduler.lr_lambdas.append(function or scheduler.lr_lambdas[0])
    return state


def test_a_group_that_the_run_added_comes_back_also_after_converting(tmp_path):
    saved = save(tmp_path / "run", train(unfreeze(train(resume(tmp_path / "run", gradual()), 2)), 2))
    assert main(["convert", str(tmp_path / "run"), "-o", str(tmp_path / "copy")]) == 0
    assert_go_on_alike(saved, resume(tmp_path / "copy", gradual()))
    assert_go_on_alike(resume(tmp_path / "run", saved), resume(tmp_path / "run", unfreeze(gradual())))
    assert list(read_checkpoint(tmp_path / "run").state["optimizer"]) == ["state", "param_groups"]


def test_going_back_drops_a_group_that_was_added_since(tmp_path):
    state = resume(tmp_path, train(unfreeze(save(tmp_path, train(gradual(), 2))), 2))
    assert_go_on_alike(unfreeze(state), unfreeze(train(gradual(), 2)))


def test_a_function_of_an_added_group_is_not_guessed(tmp_path):
    save(tmp_path, unfreeze(gradual(), lambda step: 1.0))
    with pytest.raises(ValueError, match="Add both before loading"):
        resume(tmp_path, gradual())


def test_a_failed_load_takes_the_added_group_away_again(tmp_path):
    save(tmp_path, train(unfreeze(gradual()), 2) | {"last": 1})
    state = train(gradual(), 1)
    before = copy.deepcopy(without_notes(state))
    with pytest.raises(KeyError):
        resume(tmp_path, state | {"last": Box(0, refuse=1)})
    assert_same(without_notes(state), before)
    assert not state["model"]["b"].weight.requires_grad
