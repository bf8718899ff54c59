"""Any real state comes back equal, and what cannot be stored is refused."""

import copy
import enum
import math
import random
import re
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
from checkpoint_support import Box, assert_same, names, network, train
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn
from torch.optim import lr_scheduler as schedules

from treadle.checkpointing import Checkpointer, PerRank, read_checkpoint
from treadle.checkpointing.format.tensor_file import DTYPE_NAMES


def save_and_load(folder, saved, fresh):
    with Checkpointer(folder) as checkpoints:
        checkpoints.save(1, saved)
    assert Checkpointer(folder).load(fresh) == 1
    return fresh


def round_trip(folder, state):
    return save_and_load(folder, {"box": Box(state)}, {"box": Box()})["box"].state


def test_values_keep_their_types(tmp_path):
    state = {
        "keys": {1: "a", "1": "b", (1, "x"): None, None: 2.5, 1.5: False},
        "containers": [(1, (2,)), {1, 2}, frozenset("a"), deque([1], 5), Counter({3: 2}), OrderedDict(b=1, a=2)],
        "default": defaultdict(list, a=[1]),
        "floats": [math.inf, -math.inf, math.nan, -0.0, 1e-320, 1 + 2j, 2**200],
        "text": ["", "é\n\ud800", b"\x00\xff", bytearray(b"a"), Path("a/b"), range(1, 9, 2), torch.__version__],
        "torch": [torch.Size([1, 2]), torch.bfloat16, torch.device("cuda", 1)],
        "scalars": [
            np.float32(0.1),
            np.float64(np.nan),
            np.int64(-3),
            np.bool_(True),
            np.str_(""),
            np.datetime64("2020"),
        ],
        "arrays": [np.arange(6).reshape(2, 3).T, np.arange(4)[::-1], np.array(2.5), np.zeros((0, 3)), np.ones(2, "q")],
        "odd arrays": [np.array(["ab", "c"]), np.arange(3, dtype=">i4"), np.array(1j), np.broadcast_to(1.0, (2, 2))],
        "$": {"$": "tensor"},
        "a.b": torch.ones(1),
        "a": {"b": torch.zeros(1)},
        "__metadata__": torch.ones(2),
        "\ud800": torch.ones(3),
    }
    loaded = round_trip(tmp_path, state)
    assert_same(loaded, state)
    assert (loaded["containers"][3].maxlen, loaded["default"].default_factory) == (5, list)
    assert load_file(tmp_path / "step_000000001/box.safetensors")["a.b"] == 1


keys = st.integers() | st.text(max_size=3) | st.sampled_from(["$", "a.b", "a", "b"]) | st.tuples(st.integers())
tensors = st.lists(st.integers(0, 3), max_size=3).map(torch.randn)
trees = st.recursive(
    st.none() | st.booleans() | st.floats() | st.binary(max_size=3) | keys | tensors,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(keys, inner),
    max_leaves=12,
)


@settings(max_examples=40, deadline=None, derandomize=True, database=None, suppress_health_check=["too_slow"])
@given(state=trees)
def test_any_tree_comes_back(tmp_path_factory, state):
    assert_same(round_trip(tmp_path_factory.mktemp("tree"), state), state)


def test_every_dtype_comes_back_and_opens_in_safetensors(tmp_path, device):
    state = {}
    for dtype, name in DTYPE_NAMES.items():
        bits = torch.randint(2 if dtype is torch.bool else 256, (3, 3 * dtype.itemsize), dtype=torch.uint8)
        state[name] = bits.to(device).view(dtype)
    assert_same(round_trip(tmp_path, state), state)
    opened = load_file(tmp_path / "step_000000001/box.safetensors")
    assert_same({name: opened[name] for name in state}, state)


def test_a_reversed_array_of_one_row_comes_back(tmp_path):
    state = {"rows": np.arange(3.0).reshape(1, 3)[::-1]}
    with Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(1, state)
    assert_same(read_checkpoint(tmp_path).state, state)


def test_views_ties_and_layouts(tmp_path, device):
    base = torch.randn(40, 50, device=device)
    waves = torch.randn(3, dtype=torch.complex64, device=device)
    state = {
        "base": base,
        "tied": base.detach(),
        "views": [base.T, base[::2, 1], base[0, 0], base[:0], base[0, :3].expand(2, 3), waves, waves.conj()],
        "last": torch.randn(2, 3, 4, 5, device=device).contiguous(memory_format=torch.channels_last),
        "rare": [waves.to(torch.complex128), base[:2, :2].relu().to_sparse(), waves.conj().imag],
    }
    loaded = round_trip(tmp_path, state)
    assert_same(loaded, state)
    assert loaded["tied"].data_ptr() == loaded["base"].data_ptr()
    assert loaded["last"].stride() == state["last"].stride()
    assert "tied" not in load_file(tmp_path / "step_000000001/box.safetensors")


def test_generators_tensors_and_plain_entries(tmp_path, device):
    def make(seed):
        return {
            "torch": PerRank(torch.Generator(device).manual_seed(seed)),
            "numpy": np.random.default_rng(seed),
            "legacy": np.random.RandomState(seed),
            "python": random.Random(seed),
            "tensor": nn.Parameter(torch.full((2,), float(seed), device=device)),
            "history": [seed] * seed,
            "count": seed,
            "own": PerRank(seed),
        }

    def next_numbers(state):
        first = torch.rand(1, generator=state["torch"].value, device=device).item()
        return [first, *(state[name].random() for name in ("numpy", "legacy", "python"))]

    saved, fresh = make(1), make(2)
    tensor, history = fresh["tensor"], fresh["history"]
    save_and_load(tmp_path, saved, fresh)
    assert next_numbers(fresh) == next_numbers(saved)
    assert (tensor.tolist(), history, fresh["count"], fresh["own"].value) == ([1, 1], [1], 1, 1)


def stock(module, base):
    return sorted(
        name for name in module.__all__ if isinstance(kind := getattr(module, name), type) and base in kind.__mro__[1:]
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", stock(torch.optim, torch.optim.Optimizer))
def test_every_stock_optimizer_resumes_exactly(tmp_path, name, dtype, device):
    class Lookup(nn.Embedding):
        def forward(self, batch):
            return super().forward(torch.arange(len(batch), device=batch.device))

    def make(seed):
        torch.manual_seed(seed)
        model = (Lookup(8, 1, sparse=True) if name == "SparseAdam" else nn.Linear(4, 3, bias=False)).to(device, dtype)
        options = {"SGD": {"momentum": 0.9}, "LBFGS": {"max_iter": 2, "lr": 0.1}}.get(name, {})
        return {"model": model, "optimizer": getattr(torch.optim, name)(model.parameters(), **options)}

    saved = make(0)
    train(*saved.values(), 2)
    fresh = save_and_load(tmp_path, saved, make(1))
    assert_same(fresh["optimizer"].state_dict()["state"], saved["optimizer"].state_dict()["state"])
    for state in (saved, fresh):
        train(*state.values(), 2)
    assert_same(fresh["model"].state_dict(), saved["model"].state_dict())


SCHEDULES = {
    "LambdaLR": lambda o: [lambda step: 0.9**step],
    "MultiplicativeLR": lambda o: [lambda step: 0.9],
    "StepLR": lambda o: [2],
    "MultiStepLR": lambda o: [[2, 5, 5]],
    "ExponentialLR": lambda o: [0.9],
    "CosineAnnealingLR": lambda o: [10],
    "CosineAnnealingWarmRestarts": lambda o: [2, 2],
    "CyclicLR": lambda o: [0.01, 0.1, 3],
    "OneCycleLR": lambda o: [0.1, 20],
    "ReduceLROnPlateau": lambda o: ["min", 0.5, 3],
    "SequentialLR": lambda o: [[schedules.LinearLR(o), schedules.MultiStepLR(o, [1])], [4]],
    "ChainedScheduler": lambda o: [[schedules.LinearLR(o), schedules.ExponentialLR(o, 0.9)]],
    "SWALR": lambda o: [0.01],
}


@pytest.mark.parametrize("name", [*stock(schedules, schedules.LRScheduler), "SWALR"])
def test_every_stock_scheduler_resumes_exactly(tmp_path, name):
    def make():
        optimizer = torch.optim.SGD(network().parameters(), lr=0.1, momentum=0.9)
        kind = getattr(torch.optim.swa_utils if name == "SWALR" else schedules, name)
        arguments = SCHEDULES.get(name, lambda o: [])(optimizer)
        scheduler = kind(*arguments) if name == "ChainedScheduler" else kind(optimizer, *arguments)
        return {"optimizer": optimizer, "scheduler": scheduler}

    def rates(state, steps):
        for _ in range(steps):
            state["optimizer"].step()
            state["scheduler"].step(*[1.0] * (name == "ReduceLROnPlateau"))
            yield state["optimizer"].param_groups[0]["lr"]

    saved = make()
    list(rates(saved, 3))
    fresh = save_and_load(tmp_path, saved, make())
    assert_same(fresh["scheduler"].state_dict(), saved["scheduler"].state_dict())
    assert list(rates(fresh, 5)) == list(rates(saved, 5))


loop = {}
loop["self"] = loop


@pytest.mark.parametrize(
    "value",
    [
        object(),
        len,
        namedtuple("Pair", "a")(1),
        enum.IntEnum("Level", "LOW").LOW,
        np.array([None]),
        torch.empty(1, device="meta"),
        nn.parameter.UninitializedParameter(),
        defaultdict(lambda: 1),
        {torch.ones(1): 1},
        nn.ReLU(),
        loop,
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_cannot_be_stored_is_refused_by_its_path(tmp_path, value):
    with Checkpointer(tmp_path) as checkpoints, pytest.raises(ValueError, match=re.escape("state['box']['a'][1]")):
        checkpoints.save(1, {"box": Box({"a": [0, value]})})
    assert names(tmp_path) == []


def test_any_entry_name_stays_inside_the_checkpoint(tmp_path):
    entries = ["../up", "manifest", "Model", "model", "model.v2", "a/b", "é" * 300, ".lock", "optimizer.generator"]
    state = {name: torch.tensor(index) for index, name in enumerate(entries)}
    with Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(1, state)
        checkpoints.save(1, state)
    assert_same(read_checkpoint(tmp_path).state, state)
    assert len({name.lower() for name in names(tmp_path / "step_000000001")}) == 2 * len(entries) + 1


def wrapped_in_part(model):
    model["module"][0] = torch.compile(model["module"][0], backend="eager")
    return model


WRAPPERS = [lambda m: m, lambda m: torch.compile(m, backend="eager"), wrapped_in_part]


@pytest.mark.parametrize("loader", range(3))
@pytest.mark.parametrize("saver", range(3))
def test_compiled_and_plain_models_share_checkpoints(tmp_path, saver, loader):
    source, target = (nn.ModuleDict({"module": network(seed)}) for seed in (0, 1))
    expected = copy.deepcopy(source.state_dict())
    source, target = WRAPPERS[saver](source), WRAPPERS[loader](target)
    states = [{"model": m, "ema": Box({"shadow": dict(m.state_dict())})} for m in (source, target)]
    save_and_load(tmp_path, *states)
    assert_same(list(target.state_dict().values()), list(expected.values()))
    assert_same(states[1]["ema"].state["shadow"], dict(target.state_dict()))
    assert set(load_file(tmp_path / "step_000000001/model.safetensors")) == set(expected)
    assert not any(b"_orig_mod" in path.read_bytes() for path in tmp_path.glob("*/*"))


@pytest.mark.parametrize("custom", ["pre hook", "post hook", "method", "extra state"])
def test_a_module_that_customises_loading_is_heard(tmp_path, custom):
    heard = []

    class Extra(nn.Linear):
        def get_extra_state(self):
            return torch.ones(1)

        def set_extra_state(self, state):
            heard.append(1)

    model = nn.Sequential((Extra if custom == "extra state" else nn.Linear)(1, 1))
    if custom == "pre hook":
        model[0].register_load_state_dict_pre_hook(lambda *_: heard.append(1))
    elif custom == "post hook":
        model[0].register_load_state_dict_post_hook(lambda *_: heard.append(1))
    elif custom == "method":
        model.load_state_dict = lambda _: heard.append(1)
    save_and_load(tmp_path, {"model": model}, {"model": model})
    assert heard == [1]


def test_layers_see_the_version_that_saved_them(tmp_path):
    class Versioned(nn.Linear):
        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            self.seen = metadata["version"]

    old, new = Versioned(1, 1), Versioned(1, 1)
    old._version, new._version = 7, 8
    save_and_load(tmp_path, {"model": torch.compile(old, backend="eager")}, {"model": new})
    assert new.seen == 7
