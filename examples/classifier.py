"""Tells drawn squares, discs and crosses apart. Kill it and run it again: it goes on where it was.

python examples/classifier.py [RUN_FOLDER] [STEPS]
torchrun --nproc-per-node 2 examples/classifier.py
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

from treadle.callbacks import EMA, GradClip, Progress, TensorBoard
from treadle.checkpointing import Checkpointer
from treadle.trainloop import Loader, StepResult, Trainer, parameter_groups, schedule


class Shapes:
    """Noisy 16×16 pictures. They draw from the global generator, which `Loader` seeds for each sample."""

    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        y, x = (torch.arange(16.0) - torch.randint(5, 11, (2, 1))).abs()
        y, x = y[:, None], x[None, :]
        far, near = torch.maximum(x, y), torch.minimum(x, y)
        shape = [far <= 4, x**2 + y**2 <= 10, (near < 1) & (far <= 4)][index % 3]
        return shape[None] + 0.3 * torch.randn(1, 16, 16), index % 3


def step(model, batch):
    pictures, labels = batch
    logits = model(pictures)
    return StepResult(
        F.cross_entropy(logits, labels), metrics={"accuracy": (logits.argmax(1) == labels).float().mean()}
    )


def main(folder="runs/classifier", steps=300):
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, stride=2), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 3)),
    )
    optimizer = torch.optim.AdamW(parameter_groups(model, weight_decay=0.01), lr=1e-2)
    trainer = Trainer(
        model,
        optimizer,
        step,
        scheduler=schedule(optimizer, "cosine", warmup=10, steps=int(steps)),
        callbacks=[GradClip(1.0), EMA(decay=0.99), TensorBoard(folder), Progress()],
        checkpointer=Checkpointer(f"{folder}/checkpoints"),
        checkpoint_every=100,
        validate_every=100,
    )
    validation = Loader(Shapes(300), batch_size=100, seed=1)
    run = trainer.fit(Loader(Shapes(3000), batch_size=32, shuffle=True), validation, steps=int(steps))
    accuracy = trainer.validate(validation)["val/accuracy"]
    if run.is_main:
        print(f"accuracy {accuracy:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
