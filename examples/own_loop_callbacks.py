"""Callbacks driven by a hand-written loop: clipping, an average of the weights, early stopping and a log.

python examples/own_loop_callbacks.py [RUN_FOLDER]
"""

import sys

import torch
from torch import nn

from treadle.callbacks import EMA, EarlyStopping, GradClip, JSONLines
from treadle.trainloop import Run, StepResult


def noisy_line(count):
    x = torch.randn(count, 8)
    return x, x.sum(1, keepdim=True) + 0.5 * torch.randn(count, 1)


def loss_of(model, batch):
    return (model(batch[0]) - batch[1]).square().mean()


def main(folder="runs/own_loop_callbacks"):
    torch.manual_seed(0)
    model, held_out = nn.Linear(8, 1), noisy_line(2000)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    callbacks = [
        GradClip(1.0),
        EMA(decay=0.99),
        EarlyStopping("val_ema/loss", patience=3, min_delta=1e-3),
        JSONLines(f"{folder}/metrics.jsonl"),
    ]

    with Run(model, optimizer, callbacks=callbacks, steps=5000, can_validate=True) as run:
        run.start()
        while run.step < run.steps and not run.take_requests().stop:
            batch = noisy_line(4)
            run.start_step(batch)
            loss = loss_of(model, batch)
            loss.backward()
            if run.approve_update(loss):
                optimizer.step()
            optimizer.zero_grad()
            run.end_step(batch, StepResult(loss))

            if run.step % 50 == 0:
                scores = {}
                for name, weights in (("val/loss", None), ("val_ema/loss", "ema")):
                    with run.evaluating(weights):
                        scores[name] = loss_of(model, held_out)
                run.end_validation(scores)
        run.finish()

    raw, averaged = run.logged["val/loss"], run.logged["val_ema/loss"]
    print(f"stopped at step {run.step}; held-out loss {raw:.3f}, and {averaged:.3f} with the averaged weights")


if __name__ == "__main__":
    main(*sys.argv[1:])
