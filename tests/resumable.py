"""A run that uses every source of state and chance, for the tests of resume, kills and preemption."""

import itertools
import random

import numpy as np
import torch
from torch import nn

from treadle.callbacks import EMA, GradClip
from treadle.checkpointing import Checkpointer
from treadle.trainloop import Binned, Callback, Loader, StepResult, Trainer, schedule


class Noisy:
    """Samples of (index, input, target), augmented from all three global generators unless `clean`."""

    def __init__(self, length=37, clean=False):
        self.inputs, self.clean = torch.randn(length, 6, generator=torch.Generator().manual_seed(1)), clean

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        x = self.inputs[index]
        noise = 0 if self.clean else 0.1 * (torch.randn(6) + random.random() + float(np.random.rand()))
        return index, x + noise, x[:3].sin()


class History(Callback):
    """Everything logged, and the samples of each step. It is checkpointed, so a resumed run's is complete."""

    def __init__(self):
        self.logs, self.seen = {}, []

    def on_log(self, run, scalars):
        self.logs.update({(run.step, name): value for name, value in scalars.items()})

    def on_step_end(self, run, batch, result):
        self.seen.append(sorted(itertools.chain(*run.ranks.gather(batch[0].tolist() if result.weight != 0 else []))))

    def state_dict(self):
        return {"logs": list(self.logs.items()), "seen": self.seen}

    def load_state_dict(self, state):
        self.logs, self.seen = dict(state["logs"]), list(state["seen"])


def hooks(**functions):
    """A callback made of plain functions."""
    return type("Hooks", (Callback,), {name: staticmethod(function) for name, function in functions.items()})()


def step(model, batch):
    _, x, y = batch
    if model.chancy:
        x = x * (1 + 0.01 * (random.random() + float(np.random.rand())))
    errors = (model(x) - y).square().mean(1)
    return StepResult(errors.mean(), metrics={"worst": errors.max(), "by_x": Binned(errors, x[:, 0].sigmoid(), bins=2)})


def build(folder, *, chancy=True, callbacks=(), keep_last=2, **options):
    torch.manual_seed(0)
    between = [nn.LayerNorm(33), nn.Dropout(0.2)] if chancy else []
    model = nn.Sequential(nn.Linear(6, 33), *between, nn.Tanh(), nn.Linear(33, 17), nn.Tanh(), nn.Linear(17, 3))
    if chancy:
        model.register_buffer("drift", torch.zeros(()))
        model.register_forward_hook(_drift)
    model.chancy = chancy
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    defaults = {"accumulate": 2, "checkpoint_every": 3, "validate_every": 4, "log_every": 5, "device": "cpu"}
    return Trainer(
        model,
        optimizer,
        step,
        scheduler=schedule(optimizer, "cosine", warmup=3, steps=500),
        callbacks=[GradClip(1.0), EMA(decay=0.9), History(), *callbacks],
        checkpointer=Checkpointer(folder, keep_last=keep_last),
        **{**defaults, "timeout_s": 120, **options},
    )


def _drift(model, inputs, output):
    """A buffer that differs between ranks and affects the loss, as a quantizer's codebook does."""
    if model.training:
        model.drift.lerp_(output.detach().mean().float(), 0.1)
    return output - model.drift


def fit(trainer, steps, *, data=None, size=3, workers=0):
    """Train, and return all that must be the same as in an unbroken run."""
    data = Loader(Noisy(), size, shuffle=True, workers=workers) if data is None else data
    run = trainer.fit(data, Loader(Noisy(5), 2), steps=steps)
    history = run.callbacks["history"]
    outcome = {"weights": run.full_weights(), "ema": run.full_weights("ema"), "logs": history.logs}
    counters = {name: getattr(run, name) for name in ("step", "epoch", "samples", "rollbacks")}
    return {**outcome, "seen": history.seen, "counters": counters, "logged": run.logged}


def assert_same_bits(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)
