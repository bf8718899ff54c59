"""A small model, its data, and a hand-written loop."""

import copy

import torch
from torch import nn
from torch.utils.data import TensorDataset

from treadle.trainloop import Callback, Loader, Run, StepResult, Trainer


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1))


def pairs(count=32):
    generator = torch.Generator().manual_seed(1)
    inputs = torch.randn(count, 3, generator=generator)
    return TensorDataset(inputs, inputs.sum(1, keepdim=True).sin())


def regress(model, batch):
    output = model(batch[0])
    return StepResult((output - batch[1]).square().mean(), outputs=output)


def trainer_for(callbacks, model=None, step=regress, device="cpu", **options):
    model = network() if model is None else model
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return Trainer(model, optimizer, step, callbacks=callbacks, device=device, **options)


def fit(callbacks, steps, model=None, step=regress, batch_size=4, **options):
    validation = Loader(pairs(8), 4) if "validate_every" in options else None
    return trainer_for(callbacks, model, step, **options).fit(Loader(pairs(), batch_size), validation, steps=steps)


def hooks(**functions):
    """A callback whose hooks are these functions."""
    return type("Hooks", (Callback,), {name: staticmethod(function) for name, function in functions.items()})()


def same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def follow(callbacks, rows, start=0, state=None, skip=(), **attributes):
    """A hand-written loop in which the one weight, after step n, is `rows[n - 1]`. Returns the run and its state."""
    model = nn.ParameterDict({"weight": nn.Parameter(torch.zeros_like(rows[0]))})
    with Run(model, torch.optim.SGD(model.parameters()), callbacks=callbacks, steps=len(rows)) as run:
        vars(run).update(attributes)
        if start:
            model.weight.data.copy_(rows[start - 1])
            run.step = start
        for name, stored in (state or {}).items():
            run.entries()[name].load_state_dict(stored)
        run.start()
        for step in range(start + 1, len(rows) + 1):
            batch, loss = torch.zeros(1), torch.tensor(torch.nan if step in skip else 1.0)
            run.start_step(batch)
            if run.approve_update(loss):
                model.weight.data.copy_(rows[step - 1])
            run.end_step(batch, StepResult(loss))
        state = copy.deepcopy({name: entry.state_dict() for name, entry in run.entries().items()})
        run.finish()
    return run, state


class Clock:
    """Stands in for the `time` module of one callback."""

    def __init__(self):
        self.now = 0.0

    def monotonic(self):
        return self.now

    perf_counter = monotonic

    def ticking(self, seconds):
        """A callback that makes each step last `seconds(step)`."""
        return hooks(on_step_start=lambda run: setattr(self, "now", self.now + seconds(run.step + 1)))
