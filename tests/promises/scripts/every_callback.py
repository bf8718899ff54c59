"""A program for release 0.1 that trains with every callback that has state, and with every source of chance.

python every_callback.py STRATEGY ACCUMULATE DATA [fp16]
"""

import random
import sys

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

from treadle import callbacks
from treadle.checkpointing import Checkpointer
from treadle.trainloop import Binned, Callback, Loader, Mix, StepResult, Trainer, schedule

strategy, accumulate, kind, *fp16 = sys.argv[1:]


class Noisy:
    def __init__(self, length):
        self.inputs = torch.randn(length, 6, generator=torch.Generator().manual_seed(length))

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        x = self.inputs[index]
        return x + 0.1 * (torch.randn(6) + random.random() + float(np.random.rand())), x[:3].sin()


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(Noisy(37))


class SeenInputs(Callback):
    """A user's own callback with state, which is stored under a name made from the class's."""

    def __init__(self):
        self.sums = []

    def on_step_end(self, run, batch, result):
        self.sums.append(run.ranks.gather(batch[0].sum().item()))

    def state_dict(self):
        return {"sums": self.sums}

    def load_state_dict(self, state):
        self.sums = list(state["sums"])


def step(model, batch, run):
    x, y = batch
    errors = (model(x * (1 + 0.01 * random.random())) - y).square().mean(1)
    loss = errors.mean()
    if model.training:
        loss = loss * (1 + 0.01 * torch.rand((), generator=generator))
    if model.training and run.step == 7 and not run.rollbacks:
        loss = loss + 1e4  # The checkpoints then hold a rollback, and batches that were left out.
    return StepResult(loss, metrics={"worst": errors.max(), "by_x": Binned(errors, x[:, 0].sigmoid(), bins=2)})


def log_output(run, batch, result):
    run.log({"output": run.model(torch.ones(1, 6)).sum()})


torch.manual_seed(0)
# A bias before the norm would get only rounding noise as its gradient, which Adam magnifies to the learning rate.
model = nn.Sequential(nn.Linear(6, 33, bias=False), nn.BatchNorm1d(33), nn.Dropout(0.2), nn.Tanh(), nn.Linear(33, 3))
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
if fp16:
    options = {
        "precision": "fp16",
        "scaler": torch.amp.GradScaler("cpu", init_scale=4, growth_interval=5),
        "scheduler": torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1, threshold=0.9),
    }
else:
    options = {"scheduler": schedule(optimizer, "cosine", warmup=3, steps=24)}
generator = torch.Generator().manual_seed(1)
post_hoc = callbacks.PostHocEMA("run/ema", snapshot_every=4)
trainer = Trainer(
    model,
    optimizer,
    step,
    callbacks=[
        callbacks.GradClip(1.0),
        callbacks.EMA(decay=0.9),
        post_hoc,
        callbacks.EveryN(5, log_output, weights="ema"),
        callbacks.EarlyStopping(patience=50),
        callbacks.SpikeRollback(threshold=1000, patience=1, window=4),
        callbacks.NormMonitor(6),
        callbacks.JSONLines("run/metrics.jsonl"),
        callbacks.TensorBoard("run/tensorboard"),
        SeenInputs(),
    ],
    checkpointer=Checkpointer("run/checkpoints", keep_last=3, keep_best=1, monitor="val/loss"),
    checkpoint_every=4,
    validate_every=4,
    log_every=3,
    accumulate=int(accumulate),
    strategy=strategy,
    shard=nn.Linear if strategy == "fsdp" else None,
    timeout_s=120,
    extra={"generator": generator},
    **options,
)
data = {
    "shuffled": lambda: Loader(Noisy(36), 3, shuffle=True),
    "mixed": lambda: Loader(Mix([Noisy(20), Noisy(7)], [2, 1]), 3, shuffle=True, workers=1, drop_last=True),
    "weighted": lambda: Loader(Noisy(36), 3, weights=range(1, 37)),
    "stream": lambda: Loader(Stream(), 3, drop_last=True),
    "dataloader": lambda: DataLoader(Noisy(36), 3, shuffle=True),
}[kind]()
run = trainer.fit(data, Loader(Noisy(8), 2), steps=24)
assert run.rollbacks == 1
results = {"raw": run.full_weights(), "ema": run.full_weights("ema"), "post_hoc": post_hoc.synthesize(0.08)}
if run.is_main:
    torch.save(results, "results.pt")
