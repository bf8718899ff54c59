"""Small real models and data for the tests of the loop."""

import random

import numpy as np
import torch
from torch import nn
from torch.utils.data import IterableDataset, TensorDataset

from treadle.trainloop import Callback


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))


def pairs(count):
    generator = torch.Generator().manual_seed(count)
    return TensorDataset(torch.randn(count, 4, generator=generator), torch.randn(count, 2, generator=generator))


def regress(model, batch):
    return nn.functional.mse_loss(model(batch[0]), batch[1])


def sgd(module, rate=0.1):
    return torch.optim.SGD(module.parameters(), rate, momentum=0.9)


def weights(model):
    return {key: value.detach().cpu().clone() for key, value in model.state_dict().items()}


def assert_same_bits(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def by_hand(batches, model=None):
    """The weights after one plain update per batch."""
    model = model or network()
    optimizer = sgd(model)
    for batch in batches:
        regress(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    return weights(model)


def hooks(**functions):
    """A callback made of plain functions."""
    return type("Hooks", (Callback,), {name: staticmethod(function) for name, function in functions.items()})()


class Augmented:
    """Each sample is its index, and a draw from each global generator."""

    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return index, random.random(), np.random.rand(), torch.rand(()).item()


class Counting(IterableDataset):
    """Counts to `length`, adding 100 in each epoch. `rewinds` picks between the two usual ways to keep a state."""

    def __init__(self, length, rewinds):
        self.length, self.rewinds = length, rewinds
        self.next = self.start = self.epoch = 0

    def __iter__(self):
        if not self.rewinds:
            self.next, self.start = self.start, 0
        while self.next < self.length:
            self.next += 1
            yield self.next - 1 + 100 * self.epoch
        if self.rewinds:
            self.next, self.epoch = 0, self.epoch + 1

    def state_dict(self):
        return {"next": self.next, "epoch": self.epoch}

    def load_state_dict(self, state):
        self.next = self.start = state["next"]
        self.epoch = state["epoch"]
