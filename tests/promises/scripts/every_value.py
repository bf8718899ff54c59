"""A program for release 0.1 that stores many types of value. If they are stored already, it checks them."""

import collections
import random
from pathlib import Path

import numpy as np
import torch

from treadle import checkpointing


class Holder:
    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def network(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 3))
    model[2].weight = model[0].weight
    return model


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


PLAIN = {
    "scalars": [None, True, 2**70, -0.0, float("inf"), 1 + 2j, "é", b"\xff", bytearray(b"a"), np.float32(0.1)],
    "containers": [(1, 2), {3}, frozenset([4]), range(1, 9, 2), collections.deque([5], 3), {(1, 2): 3, "$": 4}],
    "dicts": [collections.Counter("aab"), collections.OrderedDict(a=1), collections.defaultdict(list, a=[1])],
    "others": [Path("a/b"), torch.bfloat16, torch.device("cpu"), torch.Size([2, 3]), random.Random(0).getstate()],
}
grid = torch.arange(6.0).view(2, 3)
ARRAYS = [grid.T, grid.bfloat16(), grid.bool(), grid.to(torch.complex128), grid.to_sparse(), grid[:0], grid.numpy()]
model = network(0)

if not Path("checkpoints").exists():
    with checkpointing.Checkpointer("checkpoints", snapshot_every=7) as checkpoints:
        state = {"model": model, "plain": Holder(PLAIN), "arrays": checkpointing.PerRank(Holder({"all": ARRAYS}))}
        checkpoints.save(7, state, metrics={"loss": 0.25})
        checkpoints.snapshot(7, {"model": model})
    checkpointing.save_model_folder("model", kind="example", config={"width": 3}, weights=model.state_dict())
    print("stored")
else:
    loaded, plain, arrays = network(1), Holder(), Holder()
    with checkpointing.Checkpointer("checkpoints") as checkpoints:
        assert checkpoints.load({"model": loaded, "plain": plain, "arrays": checkpointing.PerRank(arrays)}) == 7
    assert repr(plain.state) == repr(PLAIN)
    assert_same(arrays.state["all"], ARRAYS)
    assert_same(loaded.state_dict(), model.state_dict())
    assert checkpointing.read_checkpoint("checkpoints", entries=["model"]).metrics == {"loss": 0.25}
    checkpointing.load_weights(loaded := network(2), "checkpoints/snapshot_000000007", strict=True)
    assert_same(loaded.state_dict(), model.state_dict())
    assert checkpointing.read_model_config("model", kind="example") == {"width": 3}
    assert_same(checkpointing.read_model_weights("model", kind="example"), model.state_dict())
    print("checked")
