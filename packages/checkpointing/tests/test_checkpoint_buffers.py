"""Modules that resize, replace or first set their buffers as they run."""

import copy

import pytest
import torch
from checkpoint_support import Box, assert_same
from torch import nn

from treadle.checkpointing import Checkpointer, CheckpointWarning

pytestmark = pytest.mark.filterwarnings("error::treadle.checkpointing.CheckpointWarning")

# For each kind of buffer: what it starts as, and what a batch makes of it.
KINDS = {
    "queue": (lambda: torch.zeros(0, 2), lambda old, x: torch.cat([old, x])),
    "longer": (lambda: torch.zeros(4, 2), lambda old, x: torch.cat([old, x])),
    "in place": (lambda: torch.zeros(0), lambda old, x: old.resize_(len(old) + 1).fill_(x.sum())),
    "from none": (lambda: None, lambda old, x: x if old is None else old + x),
    "to none": (lambda: torch.ones(2), lambda old, x: None),
    "from scalar": (lambda: torch.tensor(0.0), lambda old, x: old + x),
    "from whole": (lambda: torch.tensor(0), lambda old, x: old + x.sum()),
    "to double": (lambda: torch.tensor(0.0), lambda old, x: old + x.double().sum() / 3),
}


class Memory(nn.Module):
    def __init__(self, kind, width=2):
        super().__init__()
        self.weight, self.kind = nn.Parameter(torch.ones(width)), kind
        self.register_buffer("kept", KINDS[kind][0]())

    def forward(self, batch):
        self.kept = KINDS[self.kind][1](self.kept, batch)


def run(model, steps=2):
    for step in range(steps):
        model(torch.full((3, 2), step + 0.37))
    return model


def save(folder, model, **others):
    with Checkpointer(folder) as checkpoints:
        checkpoints.save(1, {"model": model, **others})
    return model


def resume(folder, model, **others):
    Checkpointer(folder).load({"model": model, **others})
    return model


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_resumes_with_its_buffers_as_they_were_again_and_again(tmp_path, kind):
    saved = save(tmp_path, run(resume(tmp_path, nn.Sequential(Memory(kind)))))
    for _ in range(2):
        fresh = nn.Sequential(Memory(kind))
        save(tmp_path, resume(tmp_path, torch.compile(fresh, backend="eager")))
        assert_same(fresh.state_dict(), saved.state_dict())


@pytest.mark.parametrize("kind", KINDS)
def test_going_back_to_an_earlier_step_undoes_the_change(tmp_path, kind):
    model = run(save(tmp_path, resume(tmp_path, Memory(kind))))
    assert_same(resume(tmp_path, model).state_dict(), Memory(kind).state_dict())


@pytest.mark.parametrize("kind", KINDS)
def test_a_failed_load_gives_the_same_buffers_back(tmp_path, kind):
    save(tmp_path, run(resume(tmp_path, Memory(kind))), last=1)
    model = Memory(kind)
    buffer, before = model.kept, copy.deepcopy(model.state_dict())
    with pytest.raises(KeyError):
        resume(tmp_path, model, last=Box(0, refuse=1))
    assert model.kept is buffer
    assert_same(model.state_dict(), before)


@pytest.mark.parametrize("kind", ["queue", "in place", "from none", "from scalar", "from whole"])
def test_a_buffer_that_waited_to_be_filled_needs_no_notes(tmp_path, kind):
    expected = save(tmp_path, run(Memory(kind)).state_dict())
    assert_same(resume(tmp_path, Memory(kind)).state_dict(), expected)


def test_a_resize_that_the_checkpoint_does_not_explain_is_warned_of(tmp_path):
    saved = save(tmp_path, run(Memory("longer")))
    with pytest.warns(CheckpointWarning, match=r"kept from \(4, 2\) to \(10, 2\)"):
        assert_same(resume(tmp_path, Memory("longer")).state_dict(), saved.state_dict())


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (lambda _: nn.BatchNorm1d(2, affine=False), lambda: nn.BatchNorm1d(3, affine=False)),
        (lambda _: nn.BatchNorm1d(2), lambda: nn.BatchNorm1d(2, track_running_stats=False)),
        (lambda _: run(Memory("queue")), lambda: Memory("queue", width=3)),
        (lambda folder: resume(folder, Memory("longer")), lambda: Memory("queue")),
        (lambda folder: resume(folder, Memory("longer")), lambda: Memory("from none")),
        (lambda folder: resume(folder, Memory("from none")), lambda: Memory("longer")),
    ],
)
def test_another_architecture_is_refused(tmp_path, before, after):
    save(tmp_path, before(tmp_path))
    with pytest.raises(RuntimeError, match="in loading state_dict"):
        resume(tmp_path, model := after())
    assert_same(model.state_dict(), after().state_dict())


def test_buffers_that_began_as_one_tensor_or_were_registered_later(tmp_path):
    def make():
        model = nn.Linear(2, 2)
        model.register_buffer("average", model.weight.data)
        model.register_buffer("low", zeros := torch.zeros(2))
        model.register_buffer("high", zeros)
        return model

    saved = resume(tmp_path, make())
    saved.average, saved.high = saved.average / 2, saved.high + 1
    saved.register_buffer("later", torch.ones(3))
    save(tmp_path, saved)
    assert_same(resume(tmp_path, make()).state_dict(), saved.state_dict())


def test_a_module_of_another_dtype_keeps_it(tmp_path):
    save(tmp_path, run(resume(tmp_path, Memory("queue"))))
    kept = resume(tmp_path, Memory("queue").bfloat16()).kept
    assert (kept.dtype, kept.shape) == (torch.bfloat16, (6, 2))


def test_a_module_that_fits_a_buffer_itself_is_left_to(tmp_path):
    save(tmp_path, run(Memory("longer")))
    model = Memory("longer")
    model.register_load_state_dict_pre_hook(lambda _, state, *__: state.update(kept=state["kept"][-4:]))
    assert resume(tmp_path, model).kept.shape == (4, 2)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("watched", [True, False])
def test_quantization_observers_resume(tmp_path, watched):
    from torch.ao import quantization as ao

    def make():
        per_channel = {"observer": ao.MovingAveragePerChannelMinMaxObserver, "qscheme": torch.per_channel_affine}
        return nn.Sequential(ao.PerChannelMinMaxObserver(), ao.HistogramObserver(8), ao.FakeQuantize(**per_channel))

    saved = save(tmp_path, run(resume(tmp_path, make()) if watched else make()), last=1)
    with pytest.raises(KeyError):
        resume(tmp_path, fresh := make(), last=Box(0, refuse=1))
    assert_same(fresh.state_dict(), make().state_dict())
    assert_same(run(resume(tmp_path, fresh)).state_dict(), run(saved).state_dict())
