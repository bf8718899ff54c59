import copy

import pytest
import torch
from callbacks_parts import fit, hooks, network, pairs, regress, same_bits
from torch import nn
from torch.utils.checkpoint import checkpoint

from treadle.callbacks import EMA, Compile
from treadle.trainloop import Run


class Backend:
    """Runs graphs as they are, and notes each compilation and each call."""

    def __init__(self):
        self.inputs, self.calls = [], 0

    def __call__(self, graph, inputs):
        self.inputs.append(inputs)

        def run(*arguments):
            self.calls += 1
            return graph(*arguments)

        return run


@pytest.fixture
def backend():
    torch.compiler.reset()
    return Backend()


@pytest.mark.parametrize(("modules", "calls_a_step"), [("", 1), ("0", 1), (["0", "2", "0"], 2), ("*", 3)])
def test_compiles_the_named_modules_from_its_step(backend, modules, calls_a_step):
    calls = []
    fit([Compile(modules, start=2, backend=backend), hooks(on_step_end=lambda *_: calls.append(backend.calls))], 4)
    assert calls == [0, 0, calls_a_step, 2 * calls_a_step]


def test_a_loss_module_outside_the_model(backend):
    loss = nn.MSELoss()
    fit([Compile(loss, backend=backend)], 2, step=lambda model, batch: loss(model(batch[0]), batch[1]))
    assert backend.calls == 2


def test_the_step_decides_after_a_resume_and_after_a_rollback(backend):
    with Run(network(), callbacks=[Compile(start=5, backend=backend)]) as run:
        run.step = 9
        run.start()
        run.model(torch.ones(3))
        assert backend.calls == 1
        run.step = 4
        run.fire("on_restore")
        run.model(torch.ones(3))
        assert backend.calls == 1


def test_keys_and_results_are_those_of_a_plain_run(device, backend):
    def train(*callbacks):
        states = []
        watch = hooks(on_fit_end=lambda run: states.extend([run.full_weights(), run.callbacks["ema"].state_dict()]))
        run = fit([*callbacks, EMA(), watch], 4, validate_every=2, device=device)
        return states, run.logged["val/loss"], run.logged["val_ema/loss"]

    same_bits(train(Compile(start=1, backend=backend)), train())
    assert len(backend.inputs) == 2  # One graph to train, and one to validate with either set of weights.


@pytest.mark.parametrize("limit", [2, 10])
def test_shapes_are_static_up_to_the_cache_limit(backend, limit):
    before = torch._dynamo.config.recompile_limit
    with Run(network(), callbacks=[Compile("0", cache_limit=limit, backend=backend)]) as run:
        run.start()
        for size in range(2, 14):
            run.model(torch.ones(size, 3))
    assert len(backend.inputs) == limit
    assert torch._dynamo.config.recompile_limit == before


def test_a_copy_uses_its_own_weights_and_the_model_is_plain_afterwards(backend):
    copies = []
    run = fit([Compile(backend=backend), hooks(on_fit_start=lambda run: copies.append(copy.deepcopy(run.model)))], 2)
    inputs, calls = pairs()[:4][0], backend.calls
    run.model(inputs)
    assert backend.calls == calls
    same_bits(copies[0](inputs), network()(inputs))


@pytest.mark.parametrize("compiled", ["", "block"])
def test_activation_checkpointing_inside_or_around_the_compiled_module(compiled):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.block = network()

        def forward(self, x):
            return checkpoint(self.block, x, use_reentrant=False)

    torch.compiler.reset()
    run = fit([Compile(compiled, start=1, backend="aot_eager", fullgraph=True)], 3, Model(), regress)
    torch.testing.assert_close(run.full_weights(), fit([], 3, Model()).full_weights())


def test_mistakes_show_before_the_first_step():
    model = nn.Sequential(network(), nn.ModuleList([nn.Linear(1, 1)]))
    for callback, message in [
        (Compile("0.7", start=100), "no submodule '0.7'"),
        (Compile("1", start=100), "'1' has no forward"),
        (Compile(start=100, backend="inducter"), "inducter"),
        (Compile(start=100, backend="eager", full_graph=True), "full_graph"),
    ]:
        with pytest.raises(ValueError, match=message):
            Run(model, callbacks=[callback]).__enter__()


def test_a_broken_toolchain_shows_before_the_first_step(monkeypatch):
    def no_compiler(*arguments, **options):
        raise OSError("no C++ compiler")

    torch.compiler.reset()
    monkeypatch.setattr(torch._TorchCompileInductorWrapper, "__call__", no_compiler)
    with pytest.raises(RuntimeError, match=r"no C\+\+ compiler"):
        fit([Compile(start=100)], 1)
