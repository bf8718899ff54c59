"""`Checkpointer` under a hand-written loop, with no other Treadle package. Kill it, and it ends on the same bits.

python examples/own_loop_checkpoints.py [RUN_FOLDER] [STEPS]
"""

import sys

import torch
from torch import nn

from treadle.checkpointing import Checkpointer


def main(folder="runs/own_loop_checkpoints", steps=500):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(1, 64), nn.Tanh(), nn.Dropout(0.02), nn.Linear(64, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, int(steps))
    # All that a step changes. The batches and the dropout both come from the global generator.
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "random": torch.default_generator}

    with Checkpointer(folder, keep_last=2) as checkpoints:
        done = checkpoints.load(state) or 0
        for step in range(done + 1, int(steps) + 1):
            x = 6 * torch.rand(64, 1) - 3
            optimizer.zero_grad()
            (model(x) - x.sin()).square().mean().backward()
            optimizer.step()
            scheduler.step()
            if step % 50 == 0 or step == int(steps):
                checkpoints.save(step, state)  # It is written while the next steps run.

    x = torch.linspace(-3, 3, 100)[:, None]
    print(f"started after step {done}; squared error {(model.eval()(x) - x.sin()).square().mean().item():.5f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
