"""The tuned kernels give what plain torch does."""

import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizer_fixtures import error, noise, tiny

from treadle.videotokenizer.kernels import (
    convolution,
    memory,
    norms,
    plain,
    switch,
    winograd,
    winograd_3d,
    winograd_training,
)
from treadle.videotokenizer.networks.cosmos import layers
from treadle.videotokenizer.networks.wan.blocks import WanResBlock


def derivatives(y, inputs):
    """y, its gradients, and the gradients of others that were taken with a graph."""
    first = torch.autograd.grad(y, inputs, noise("grad", y.shape), retain_graph=True)
    again = torch.autograd.grad((y.square() * y.detach().cos()).sum(), inputs, create_graph=True)
    return y, *first, *again, *torch.autograd.grad(sum(grad.square().sum() for grad in again), inputs)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.integers(1, 2), st.integers(1, 11), st.integers(1, 11), st.integers(1, 11), st.booleans())
def test_winograd_equals_the_plain_convolutions(batch, frames, height, width, has_past):
    x, bias = noise("x", (batch, 4, 2 + frames, height, width)), noise("bias", [4])
    if not has_past:
        x[:, :, :2] = x[:, :, 2:3]
    last = x.movedim(1, 4).contiguous()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(winograd, "BLOCK_ROWS", 10)
        weight = noise("spatial", (4, 4, 3, 3))
        found = winograd.convolve_frames(last.flatten(0, 1), weight, bias).view(last.shape)
        assert error(found.movedim(4, 1), F.conv3d(x, weight[:, :, None], bias, padding=(0, 1, 1))) < 1e-5
        weight, rows = noise("temporal", (4, 4, 3)), last.flatten(2, 3)
        found = winograd.convolve_time(rows[:, 2:], rows[:, :2] if has_past else None, weight, bias)
        assert error(found.movedim(3, 1), F.conv3d(x, weight[..., None, None], bias).flatten(3)) < 1e-5
    assert torch.equal(last, x.movedim(1, 4))


@pytest.mark.parametrize(
    ("frames", "height", "width"), [(1, 1, 1), (2, 4, 4), (3, 3, 6), (4, 9, 2), (5, 5, 8), (6, 2, 7), (11, 4, 1)]
)
def test_winograd_for_training_has_the_plain_values_and_two_derivatives(frames, height, width, monkeypatch):
    monkeypatch.setattr(winograd_training, "MIN_BLOCK", 4)
    shapes = {"x": (2, frames, height, width, 3), "space": (19, 3, 3, 3), "bias": (19,), "time": (10, 19, 3)}
    x, space, bias, time = inputs = [noise(name, shape).requires_grad_() for name, shape in shapes.items()]

    fast = winograd_training.convolve_frames(x.flatten(0, 1), space, bias).view(2, frames, -1, 19)
    fast = winograd_training.convolve_time(fast, time, None).movedim(3, 1)
    reference = F.conv3d(x.movedim(4, 1), space[:, :, None], bias, padding=(0, 1, 1))
    reference = F.conv3d(F.pad(reference, (0, 0, 0, 0, 2, 0), "replicate"), time[..., None, None]).flatten(3)
    for found, expected in zip(derivatives(fast, inputs), derivatives(reference, inputs), strict=True):
        assert error(found, expected) < 1e-4


def test_winograd_gives_the_plain_gradients(monkeypatch):
    model, clip = tiny("tiny-CV4"), noise("clip", (2, 3, 5, 16, 24)).requires_grad_()

    def gradients():
        loss = model(clip).video.square().mean()
        return torch.autograd.grad(loss, [clip, *model.parameters()])

    reference = gradients()
    monkeypatch.setattr(switch, "MIN_CHANNELS", 1)
    monkeypatch.setattr(switch, "MIN_TRAINING_POSITIONS", 1)
    fast = gradients()
    assert 0 < error(fast[0], reference[0]) < 1e-4
    assert error(*(torch.cat([grad.flatten() for grad in grads]) for grads in (fast, reference))) < 1e-4


@pytest.mark.parametrize("training", [False, True])
def test_the_switch_turns_every_tuned_kernel_off(training, monkeypatch):
    torch.manual_seed(0)
    pair, pointwise, x = layers.ConvPair(128, 128), layers.SpatialConv(128, 128, 1), noise("x", (1, 5, 16, 16, 128))
    space, time = pair[0].conv3d, pair[1].conv3d
    expected = F.conv3d(x.movedim(4, 1), space.weight, space.bias, padding=(0, 1, 1))
    expected = pointwise.conv3d(time(F.pad(expected, (0, 0, 0, 0, 2, 0), "replicate"))).movedim(1, 4)
    with torch.set_grad_enabled(training):
        tuned = pointwise(pair(x))
        with mock.patch.object(switch, "enabled", False):
            for module in ("winograd", "winograd_training"):
                monkeypatch.setattr(convolution, module, None)
            reference = pointwise(pair(x))
        assert switch.use_tuned_kernels(x, space.weight)
    assert error(reference, expected) < 1e-5
    assert 0 < error(tuned, reference) < 1e-4


def test_a_wide_layer_works_under_torch_func_and_with_its_backward_pass_inside_autocast():
    layer, x = layers.ConvPair(128, 128), noise("x", (1, 5, 8, 8, 128)).requires_grad_()
    assert switch.use_tuned_kernels(x, layer[0].conv3d.weight)
    loss = layer(x).square().sum()
    with torch.autocast("cpu", torch.bfloat16):
        loss.backward()
    assert error(x.grad, torch.func.grad(lambda x: layer(x).square().sum())(x.detach())) < 1e-4


def causal_conv3d(x, weight, bias):
    return F.conv3d(F.pad(x.movedim(4, 1), (1, 1, 1, 1, 2, 0)), weight, bias).movedim(1, 4)


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.integers(1, 2), st.integers(1, 5), st.integers(1, 14), st.integers(1, 9))
def test_a_3d_layer_has_the_values_and_gradients_of_conv3d(batch, frames, height, width):
    shapes = {"x": (batch, frames, height, width, 3), "weight": (5, 3, 3, 3, 3), "bias": (5,)}
    x, weight, bias = inputs = [noise(name, shape).requires_grad_() for name, shape in shapes.items()]

    expected = derivatives(causal_conv3d(*inputs), inputs)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(winograd, "BLOCK_ROWS", 6)
        for y in (winograd_3d.convolve(*inputs), plain.over_both(x, None, weight, bias)):
            assert max(map(error, derivatives(y, inputs), expected)) < 1e-4


def test_a_3d_layer_goes_on_from_its_past_on_any_device(device):
    x, weight, bias = noise("x", (2, 5, 6, 7, 3)), noise("weight", (5, 3, 3, 3, 3)), noise("bias", [5])
    found = convolution.convolve_3d(*(each.to(device) for each in (x[:, 2:], weight, bias, x[:, :2])))
    assert error(found, causal_conv3d(x, weight, bias)[:, 2:]) < 1e-5


def test_upsampling_folds_into_its_convolution():
    x, weight, bias = noise("x", (2, 3, 5, 4, 6)), noise("weight", (7, 6, 3, 3)), noise("bias", [7])
    expected = F.conv2d(F.interpolate(x.flatten(0, 1).movedim(3, 1), scale_factor=2.0), weight, bias, padding=1)
    assert error(plain.over_doubled(x, weight, bias).flatten(0, 1).movedim(3, 1), expected) < 1e-6


@pytest.mark.parametrize("groups", [1, 4])
def test_the_gpus_group_norm_is_torchs_and_stays_channels_last(groups, device):
    x, weight, bias = noise("x", (2, 3, 5, 6, 8), mean=30), noise("weight", [8]), noise("bias", [8])
    expected = F.group_norm(x.double().flatten(0, 1).movedim(3, 1), groups, weight.double(), bias.double(), 1e-6)
    found = norms.group_norm_by_moments(x.to(device), groups, weight.to(device), bias.to(device), 1e-6)
    assert found.is_contiguous()
    assert error(found.flatten(0, 1).movedim(3, 1), expected) < 1e-4


@torch.no_grad()
def test_the_norms_of_large_frames_keep_their_precision():
    x, weight, bias = noise("x", (1, 2, 128, 128, 64), mean=3), noise("weight", [64]), noise("bias", [64])
    assert switch.reuses_memory(x)
    expected = norms.group_norm(x.double(), 1, weight.double(), bias.double(), 1e-6)
    assert error(norms.group_norm(x, 1, weight, bias, 1e-6), expected) < 1e-5
    assert error(norms.activated_rms_norm(x, weight), F.silu(F.normalize(x.double(), dim=4) * 8 * weight)) < 1e-5


def test_the_tuned_norm_has_the_plain_gradients(monkeypatch):
    x, gain = inputs = noise("x", (2, 3, 4, 5, 6)).requires_grad_(), noise("gain", [6], mean=1).requires_grad_()
    expected = derivatives(F.silu(F.normalize(x, dim=4) * 6**0.5 * gain), inputs)
    monkeypatch.setattr(switch, "MIN_REUSED_VALUES", 1)
    assert 0 < max(map(error, derivatives(norms.activated_rms_norm(x, gain), inputs), expected)) < 1e-4


def test_memory_is_reused_only_once_no_view_needs_it_and_is_not_kept():
    other, first = memory.empty(3), memory.empty(4, 25)
    address, view = first.data_ptr(), first[1:].T
    del first
    second = memory.empty(100)
    assert second.data_ptr() != address
    del view
    assert memory.empty(95).data_ptr() == address
    pool = weakref.ref(memory._THREAD.pool())
    del other, second
    assert pool() is None


@pytest.mark.parametrize("lasting", [False, True])
def test_spare_memory_does_not_add_up_over_clips_of_many_sizes(lasting):
    with memory.keeping_spares() as pool:
        for size in [*range(1000, 900, -1), *range(900, 1000)]:
            in_use = [memory.empty(size, lasting=lasting) for _ in range(3)]
            del in_use
            assert 3 * size <= sum(map(len, pool._spare[lasting])) <= 4 * 1000


def test_a_compiled_graph_keeps_the_tuned_kernels(monkeypatch):
    monkeypatch.setattr(switch, "MIN_REUSED_VALUES", 1)
    torch.manual_seed(0)
    stages = torch.nn.Sequential(layers.ConvPair(128, 128), layers.SpatialConv(128, 48, 1), WanResBlock(48, 48))
    x, graphs = noise("x", (1, 5, 15, 18, 128)), []
    compiled = torch.compile(stages, backend=lambda graph, _: graphs.append(graph.code) or graph, fullgraph=True)
    with mock.patch.object(switch, "enabled", False):
        expected = stages(x)
    # The transforms are traced, but built with no C++ compiler, which would take a minute.
    with torch.no_grad(), mock.patch("torch._TorchCompileInductorWrapper.__call__", lambda _, graph, *a, **k: graph):
        assert 0 < error(compiled(x), expected) < 1e-4
    assert graphs[0].count("treadle.convolve") == 4
    assert graphs[0].count("treadle.activated_norm") == 2
