"""Shared by the checkpointing tests."""

import contextlib
import multiprocessing
import os
import resource
import signal
import threading
from collections import deque

import numpy as np
import torch
from torch import nn

from treadle.checkpointing import Checkpointer

TRIALS = int(os.environ.get("TREADLE_TRIALS", "20"))

# Children fork from one warm process, so each costs milliseconds rather than an import of torch.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(
    [
        "pytest",
        "torch._dynamo",
        "torch.distributed.fsdp",
        "torch.distributed.tensor",
        "treadle.checkpointing.checkpointer",
    ]
)


class Box:
    """Holds any state, and can be told to refuse one."""

    def __init__(self, state=None, refuse=None):
        self.state, self.refuse = state, refuse

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state
        if self.refuse is not None and state == self.refuse:
            raise KeyError("refused")


class Events:
    def __init__(self):
        self.seen, self.threads = [], set()

    def __getattr__(self, name):
        if not name.startswith("on_"):
            raise AttributeError(name)

        def record(step, *_):
            self.seen.append((name, step))
            self.threads.add(threading.current_thread())

        return record


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 7), nn.BatchNorm1d(7), nn.Linear(7, 1))


def train(model, optimizer, steps=1):
    device = next(model.parameters()).device
    batch = torch.linspace(-1, 1, 24, dtype=next(model.parameters()).dtype, device=device).reshape(6, 4)

    def closure():
        optimizer.zero_grad()
        loss = (model(batch) - batch[:, :1].sin()).square().mean()
        loss.backward()
        return loss

    for _ in range(steps):
        optimizer.step(closure)


def stamped(stamp, size=64):
    """A state in which every value depends on `stamp`, so that a mixture of two checkpoints shows."""
    values = torch.arange(size, dtype=torch.float32)
    return {
        "model": {"a": values + stamp, "b": (values * stamp).long()},
        "optimizer": {"moment": values - stamp, "rate": stamp / 7},
        "stamp": stamp,
    }


def load_stamp(folder, size=64, step=None, **options):
    """Load a `stamped` state, check it, and return its step and stamp."""
    state = stamped(-1, size)
    step = Checkpointer(folder, **options).load(state, step=step)
    assert_same(state, stamped(state["stamp"], size))
    return step, state["stamp"]


def save_steps(folder, steps, **options):
    with Checkpointer(folder, **options) as checkpoints:
        for step in steps:
            checkpoints.save(step, stamped(step))
    return checkpoints


def flip(path, at=-1, mask=1):
    data = bytearray(path.read_bytes())
    data[at] ^= mask
    path.write_bytes(data)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@contextlib.contextmanager
def full_disk(limit=20_000):
    """The kernel refuses to grow any file of this process past `limit` bytes."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        signal.signal(signal.SIGXFSZ, handler)


@contextlib.contextmanager
def umask(mask):
    before = os.umask(mask)
    try:
        yield
    finally:
        os.umask(before)


@contextlib.contextmanager
def slow_disk():
    """Hold each background write at its first fsync until the block ends."""
    go, original = threading.Event(), os.fsync

    def fsync(descriptor):
        if threading.current_thread() is not threading.main_thread():
            assert go.wait(120)
        original(descriptor)

    os.fsync = fsync
    try:
        yield
    finally:
        os.fsync = original
        go.set()


def assert_same(got, want):
    """Equal bit for bit, with the same types all the way down."""
    assert type(got) is type(want), (got, want)
    if isinstance(want, torch.Tensor):
        assert (got.dtype, got.shape, got.layout) == (want.dtype, want.shape, want.layout)
        assert _bits(got) == _bits(want)
    elif isinstance(want, np.ndarray | np.generic):
        assert (got.dtype, got.shape, got.tobytes()) == (want.dtype, want.shape, want.tobytes())
    elif isinstance(want, dict):
        assert_same(list(got.items()), list(want.items()))
    elif isinstance(want, list | tuple | deque):
        for one, other in zip(got, want, strict=True):
            assert_same(one, other)
    elif isinstance(want, float | complex):
        assert repr(got) == repr(want)
    else:
        assert got == want


def gathered(tensor):
    """A sharded tensor, whole. Its own `full_tensor()` now and then crashes gloo."""
    from torch.distributed.tensor import distribute_tensor

    whole = torch.empty(tensor.shape, dtype=tensor.dtype)
    places = torch.arange(whole.numel()).view(whole.shape)
    own = distribute_tensor(places, tensor.device_mesh, tensor.placements, src_data_rank=None).to_local()
    shards = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(shards, (own.cpu(), tensor.to_local().detach().cpu()))
    for where, values in shards:
        whole.view(-1)[where.flatten()] = values.flatten()
    return whole


def _bits(tensor):
    tensor = (gathered(tensor) if hasattr(tensor, "full_tensor") else tensor).detach().to_dense().cpu()
    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor).reshape(-1).view(torch.uint8).numpy().tobytes()
