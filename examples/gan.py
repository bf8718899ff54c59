"""A GAN that learns to draw points on a circle of radius 2: two phases, each with its own optimizer.

python examples/gan.py [RUN_FOLDER] [STEPS]
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

from treadle.callbacks import EMA, Progress
from treadle.checkpointing import Checkpointer
from treadle.trainloop import Loader, Phase, Trainer


def layers(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs))


class GAN(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator, self.critic = layers(4, 2), layers(2, 1)

    def sample(self, count, device):
        return self.generator(torch.randn(count, 4, device=device))


def critic_step(model, real):
    fake = model.sample(len(real), real.device).detach()
    return F.softplus(-model.critic(real)).mean() + F.softplus(model.critic(fake)).mean()


def generator_step(model, real):
    return F.softplus(-model.critic(model.sample(len(real), real.device))).mean()


def main(folder="runs/gan", steps=2000):
    torch.manual_seed(0)
    model, circle = GAN(), 2 * F.normalize(torch.randn(4096, 2))
    phases = [
        Phase(name, module, torch.optim.Adam(module.parameters(), 2e-3, betas=(0.5, 0.99)), step)
        for name, module, step in [
            ("critic", model.critic, critic_step),
            ("generator", model.generator, generator_step),
        ]
    ]
    trainer = Trainer.from_phases(
        model,
        phases,
        callbacks=[EMA(decay=0.99), Progress()],
        checkpointer=Checkpointer(f"{folder}/checkpoints"),
        checkpoint_every=500,
    )
    run = trainer.fit(Loader(circle, batch_size=64, shuffle=True), steps=int(steps))
    with run.evaluating("ema"):
        distance = (model.sample(1000, run.device).norm(dim=1) - 2).abs().mean()
    if run.is_main:
        print(f"mean distance from the circle {distance:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
