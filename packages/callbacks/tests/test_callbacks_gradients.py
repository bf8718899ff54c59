"""GradClip and NormMonitor in one process."""

import math

import pytest
import torch
from callbacks_parts import fit, hooks, network, pairs, regress, same_bits
from torch import nn
from torch.overrides import TorchFunctionMode

from treadle.callbacks import GradClip, NormMonitor
from treadle.trainloop import Loader, Phase, Run, Trainer


def by_hand(clip, steps=3, size=8):
    model, sizes = network(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(steps):
        optimizer.zero_grad()
        regress(model, pairs()[step * size : (step + 1) * size]).loss.backward()
        sizes.append(clip(model.parameters()))
        optimizer.step()
    return dict(model.state_dict()), sizes


def poisoning(steps, value=math.nan):
    def poison(run, optimizer):
        if run.step + 1 in steps:
            run.model[2].weight.grad[0, 0] = value

    return hooks(before_update=poison)


@pytest.mark.parametrize("norm_type", [1, 2, math.inf])
@pytest.mark.parametrize("limit", [0.05, 100])
def test_clips_the_accumulated_gradient_as_torch_does(device, norm_type, limit):
    run = fit([GradClip(limit, norm_type=norm_type)], 3, accumulate=2, device=device)
    expected, sizes = by_hand(lambda parameters: nn.utils.clip_grad_norm_(parameters, limit, norm_type).item())
    torch.testing.assert_close(run.full_weights(), expected)
    assert run.logged["train/grad_norm"] == pytest.approx(sum(sizes) / 3, 1e-5)


def test_clips_by_value(device):
    run = fit([GradClip(max_value=0.05)], 3, accumulate=2, device=device)
    torch.testing.assert_close(run.full_weights(), by_hand(lambda each: nn.utils.clip_grad_value_(each, 0.05))[0])
    assert run.logged["train/grad_max"] > 0.05


def test_clips_after_unscaling(device):
    scaler = torch.GradScaler(device.type, init_scale=256)
    run = fit([GradClip(0.5)], 1, batch_size=8, precision="fp16", scaler=scaler, device=device)
    _, (size,) = by_hand(lambda parameters: nn.utils.clip_grad_norm_(parameters, 0.5).item(), 1)
    assert run.logged["train/grad_norm"] == pytest.approx(size, 5e-3)


def test_an_overflow_that_the_scaler_handles_is_no_error(device):
    scaler = torch.GradScaler(device.type, init_scale=2.0**22)
    run = fit([GradClip(1.0, non_finite="raise")], 12, precision="fp16", scaler=scaler, device=device)
    assert 0 < run.logged["train/skipped"] < 1
    assert math.isfinite(run.logged["train/grad_norm"])


def test_warns_only_when_asked_and_clipping(caplog):
    fit([GradClip(100.0, warn=True), GradClip(0.01)], 1)
    assert not caplog.text
    fit([GradClip(0.01, warn=True)], 1)
    assert "is clipped to 0.01" in caplog.text


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("limit", [{"max_norm": 0.1}, {"max_value": 0.1}])
def test_raising_names_only_the_parameters_at_fault(device, value, limit):
    with pytest.raises(FloatingPointError, match=r"^Step 2: the gradient is not finite in 2\.weight\.$"):
        fit([poisoning({2}, value), GradClip(**limit, non_finite="raise")], 3, device=device)


def test_skips_up_to_a_limit_in_a_row(caplog):
    same_bits(
        fit([poisoning({2, 3}), GradClip(1.0, max_skips=2)], 3).full_weights(), fit([GradClip(1.0)], 1).full_weights()
    )
    assert "Step 3: the gradient is not finite in 2.weight" in caplog.text
    assert fit([poisoning({1, 2, 4, 5}), GradClip(1.0, max_skips=2)], 6).step == 6
    with pytest.raises(FloatingPointError, match=r"Step 4.*2\.weight.*max_skips=2"):
        fit([poisoning({2, 3, 4}), GradClip(1.0, max_skips=2)], 6)


def test_the_skips_so_far_are_state():
    first, second = GradClip(1.0, max_skips=2), GradClip(1.0, max_skips=2)
    fit([poisoning({1, 2}), first], 2)
    second.load_state_dict(first.state_dict())
    with pytest.raises(FloatingPointError):
        fit([poisoning({1}), second], 1)


def test_each_phase_has_its_own_limit():
    model, before = network(), network()
    phases = [
        Phase(name, model[at], torch.optim.SGD(model[at].parameters(), 1), regress) for name, at in (("a", 0), ("b", 2))
    ]
    callbacks = [NormMonitor(1), GradClip(0.01, phase="a"), GradClip(0.03, phase="b")]
    run = Trainer.from_phases(model, phases, callbacks=callbacks, device="cpu").fit(Loader(pairs(), 4), steps=1)
    flat = nn.utils.parameters_to_vector
    moved = [(flat(model[at].parameters()) - flat(before[at].parameters())).norm().item() for at in (0, 2)]
    assert moved == pytest.approx([0.01, 0.03], 1e-4)
    assert run.logged["grad_norm"] == pytest.approx(math.hypot(*(run.logged[f"train/{n}/grad_norm"] for n in "ab")))


def test_sparse_complex_half_and_empty_gradients_in_a_hand_written_loop():
    model = nn.Embedding(4, 1, sparse=True)
    model.turn = nn.Parameter(torch.ones(1, dtype=torch.complex64))
    model.short = nn.Parameter(torch.ones(1, dtype=torch.bfloat16))
    model.empty, model.unused = nn.Parameter(torch.ones(0)), nn.Parameter(torch.ones(1))
    with Run(model, torch.optim.SGD(model.parameters()), callbacks=[GradClip(2.5)]) as run:
        run.start()
        # Row 1 is looked up twice, so the gradients are 2, 2 + 1j and 4, whose norm is 5.
        loss = model(torch.tensor([1, 1])).sum() + 2 * model.turn.real + model.turn.imag + 4 * model.short
        (loss.sum() + model.empty.sum()).backward()
        assert run.approve_update(loss.sum())
    assert model.weight.grad.to_dense().flatten().tolist() == [0, 1, 0, 0]
    assert (model.turn.grad.item(), model.short.grad.item()) == (1 + 0.5j, 2)


def test_mistakes_show_before_the_first_step():
    for options in [{}, {"max_norm": 1, "max_value": 1}, {"max_norm": 0}, {"max_norm": math.nan}]:
        with pytest.raises(ValueError, match="max_norm"):
            GradClip(**options)
    with pytest.raises(ValueError, match="phase is 'critic'"):
        fit([GradClip(1.0, phase="critic")], 1)


@pytest.mark.parametrize(("depth", "layers"), [(None, ["0.0", "0.2", "1"]), (1, ["0", "1"]), (0, [])])
def test_norms_in_total_and_per_layer(device, depth, layers):
    model, expected = nn.Sequential(network(), nn.Linear(1, 1)), {}

    def measure(kind, tensor_of):
        for layer in ["", *layers]:
            flat = torch.cat([tensor_of(each).flatten() for each in model.get_submodule(layer).parameters()])
            expected[f"{kind}/{layer}".rstrip("/")] = flat.norm().item()

    reports = []
    watch = hooks(
        before_update=lambda run, optimizer: measure("grad_norm", lambda each: each.grad),
        on_log=lambda run, scalars: "weight_norm" in scalars and reports.append((run.step, scalars)),
    )
    fit([NormMonitor(2, depth=depth), watch], 4, model, device=device)
    measure("weight_norm", torch.detach)
    assert [step for step, _ in reports] == [2, 4]
    assert reports[-1][1] == pytest.approx(expected, 1e-5)


def test_a_norm_report_reads_from_the_device_once():
    class Reads(TorchFunctionMode):
        count = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.count += function.__name__ in ("item", "tolist", "__bool__", "__float__", "cpu", "numpy")
            return function(*args, **(kwargs or {}))

    def reads(callbacks):
        with Reads() as mode:
            fit(callbacks, 6)
        return mode.count

    assert reads([NormMonitor(3)]) - reads([]) == 2


def test_names_each_weight_that_is_not_finite(caplog):
    fit([hooks(on_step_end=lambda run, *_: run.model[0].bias.data.fill_(math.inf)), NormMonitor(1)], 1)
    assert "After step 1 these weights are not finite: 0.bias." in caplog.text
