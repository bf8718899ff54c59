"""The networks and codecs, beyond their golden outputs."""

import math
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from flowaudio_standins import distance, given, golden, manifest, noise, small_model, weights

from treadle.flowaudio import AudioVAE, CodecConfig, FlowNetwork, Synchformer, Vocoder
from treadle.flowaudio.chunks import in_chunks
from treadle.flowaudio.generation.sampler import Sampler
from treadle.flowaudio.kernels import switch
from treadle.flowaudio.kernels.winograd import WinogradConv
from treadle.flowaudio.networks.flow import PRESETS, fast_velocity
from treadle.flowaudio.networks.vocoder import SnakeActivation, lowpass_filter
from treadle.flowaudio.parts.codecs import MelCodec
from treadle.flowaudio.sound.mel import LogMel

X86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
MODELS = {
    "tiny_v1": FlowNetwork,
    "tiny_vae_16k": AudioVAE,
    "tiny_vocoder_16k": Vocoder,
    "tiny_synchformer": Synchformer,
}


@pytest.mark.parametrize("name", MODELS)
def test_from_state_dict_takes_constants_and_any_dtype_and_uses_no_random_numbers(name):
    constants = {key: torch.zeros(shape) for key, shape in manifest(name)["derived"].items()}
    state, generator = {key: value.bfloat16() for key, value in weights(name).items()}, torch.get_rng_state()
    model = MODELS[name].from_state_dict(state | constants, preset=name)
    assert torch.equal(torch.get_rng_state(), generator)
    assert not model.training
    assert {(value.dtype, value.device.type) for value in model.state_dict().values()} == {(torch.float32, "cpu")}


@pytest.mark.parametrize("name", MODELS)
def test_from_state_dict_names_what_does_not_fit(name):
    state = weights(name)
    key = list(state)[-1]
    with pytest.raises(ValueError, match=rf"missing.*{key}|{key} is missing"):
        MODELS[name].from_state_dict({k: v for k, v in state.items() if k != key}, preset=name)
    with pytest.raises(ValueError, match=r"unknown \(vfeat_extractor\.extra\)"):
        MODELS[name].from_state_dict(state | {"vfeat_extractor.extra": torch.zeros(1)}, preset=name)
    with pytest.raises(ValueError, match=r"wrong shape .*\[1, 1, 3\]"):
        MODELS[name].from_state_dict(state | {key: torch.ones(1, 1, 3)}, preset=name)
    with pytest.raises(ValueError, match=f"no preset 'huge'.*{name}"):
        MODELS[name].from_state_dict(state, preset="huge")


def test_the_vocoder_takes_each_form_of_weight_normalisation():
    state = weights("tiny_vocoder_44k")
    folded = Vocoder.from_state_dict(state, preset="tiny_vocoder_44k").state_dict()
    renamed = {
        key.replace("weight_g", "parametrizations.weight.original0").replace(
            "weight_v", "parametrizations.weight.original1"
        ): value
        for key, value in state.items()
    }
    for form in (renamed, folded):
        torch.testing.assert_close(Vocoder.from_state_dict(form, preset="tiny_vocoder_44k").state_dict(), folded)


def test_the_vae_keeps_its_raw_weights():
    state = weights("tiny_vae_16k")
    torch.testing.assert_close(dict(AudioVAE.from_state_dict(state, preset="tiny_vae_16k").state_dict()), state)


@pytest.mark.parametrize("name", ["tiny_v1", "tiny_v2"])
def test_a_new_network_follows_the_recipe_and_every_parameter_gets_a_gradient(name):
    torch.manual_seed(0)
    network, inputs = FlowNetwork(PRESETS[name]), golden(name)
    zero = {key for key, value in network.named_parameters() if not value.any()}
    assert zero >= {"sync_pos_emb", "empty_clip_feat", "final_layer.conv.weight", "fused_blocks.0.attn.qkv.bias"}
    assert zero >= {key for key, _ in network.named_parameters() if "adaLN" in key}
    assert "fused_blocks.0.linear1.bias" not in zero
    assert network.t_embed.mlp[0].weight.std().item() == pytest.approx(0.02, rel=0.1)
    assert network.clip_cond_proj.weight.std().item() == pytest.approx(network.shape.width**-0.5, rel=0.1)
    conditions = {key: given(inputs, key) for key in ("clip", "sync", "text")}
    exist = torch.tensor([True, False])
    network(given(inputs, "latent"), inputs["t"], **conditions, video_exist=exist, text_exist=exist).sum().backward()
    assert all(parameter.grad is not None for parameter in network.parameters())  # Or DDP would wait for it.


@torch.no_grad()
def test_masks_empty_single_items_and_leave_the_inputs_alone():
    network, expected = FlowNetwork.from_state_dict(weights("tiny_v1"), preset="tiny_v1"), golden("tiny_v1")
    inputs, exist = (
        {key: given(expected, key) for key in ("latent", "clip", "sync", "text")},
        torch.tensor([True, False]),
    )
    velocity = network(t=expected["t"], **inputs, video_exist=exist, text_exist=exist)
    assert distance(velocity, torch.stack([expected["velocity"][0], expected["velocity_empty"][1]])) < 1e-4
    assert all(torch.equal(value, given(expected, key)) for key, value in inputs.items())


@torch.no_grad()
def test_times_and_positions_stay_exact_in_bfloat16(device):
    network, expected = FlowNetwork.from_state_dict(weights("tiny_v2"), preset="tiny_v2"), golden("tiny_v2")
    network.to(device, torch.bfloat16)
    embedded = network.t_embed(expected["t"].to(device), torch.bfloat16)
    assert distance(embedded[:1].float(), expected["t_embed"]) < 0.02
    inputs = {key: given(expected, key).to(device) for key in ("latent", "clip", "sync", "text")}
    assert distance(network(t=expected["t"].to(device), **inputs).float(), expected["velocity"]) < 0.05


@torch.no_grad()
def test_the_vocoder_in_chunks_equals_the_vocoder_whole():
    name = "tiny_vocoder_16k"  # It upsamples more slowly than the other, so it reaches across more frames.
    vocoder = Vocoder.from_state_dict(weights(name), preset=name)
    margin, size = vocoder.context_frames, 58
    mel = noise("mel", (1, vocoder.shape.mel_bands, size + 2 * margin + 1), mean=-2)
    assert distance(in_chunks(vocoder, mel, size=size, margin=margin, equal=True), vocoder(mel)) < 1e-4


@pytest.mark.skipif(not X86, reason="Winograd's convolutions are used on x86 only")
@pytest.mark.parametrize("kernel", [3, 7])
@pytest.mark.parametrize("bias", [False, True])
@torch.no_grad()
def test_winograd_equals_the_plain_convolution(kernel, bias):
    torch.manual_seed(0)
    conv = torch.nn.Conv1d(20, 12, kernel, padding="same", bias=bias)
    fast = WinogradConv(conv)
    for length in (1, 2, 3, 4, 5, 19, 20, 21, 63):
        x = torch.randn(2, 20, length)
        assert distance(fast(x.mT), conv(x).mT) < 1e-5


@pytest.mark.skipif(not X86, reason="Winograd's convolutions are used on x86 only")
def test_wide_networks_use_winograd_for_inference_and_agree(monkeypatch):
    calls, forward = [], WinogradConv.forward
    monkeypatch.setattr(WinogradConv, "forward", lambda *args: calls.append(1) or forward(*args))
    model = small_model(width=128)
    network, shape = model.network, model.network.shape
    widths = {"clip": shape.clip_dim, "sync": shape.sync_dim, "text": shape.text_dim}
    inputs = {key: noise(key, (1, 16, width)) for key, width in widths.items()} | {"noise": noise("x", (1, 21, 40))}
    plain = Sampler(steps=2).sample(network, **inputs)
    with torch.no_grad():
        fast = Sampler(steps=2).sample(network, **inputs, velocity=fast_velocity(network))
    assert len(calls) == 1 + 2 * 11  # A trial; then, each step, four in each of two blocks and three in the stem.
    assert distance(network.normalize(fast), network.normalize(plain)) < 1e-4
    assert not any(isinstance(layer, WinogradConv) for layer in network.modules())


@torch.no_grad()
def test_with_the_switch_off_plain_torch_generates_the_same_sound(monkeypatch):
    calls, forward = [], WinogradConv.forward
    monkeypatch.setattr(WinogradConv, "forward", lambda *args: calls.append(1) or forward(*args))
    model, latents = small_model(width=128), []
    monkeypatch.setattr(model.parts.codec, "decode", lambda each: latents.append(each) or torch.zeros(1, 9))
    with mock.patch.object(switch, "enabled", False):
        model.generate(prompt="rain", steps=2)
    assert not calls
    model.generate(prompt="rain", steps=2)
    assert bool(calls) == X86
    plain, tuned = map(model.network.normalize, latents)
    assert distance(tuned, plain) < 1e-4


@torch.no_grad()
def test_with_the_switch_off_the_vocoder_s_activation_takes_the_signal_whole_and_agrees(monkeypatch):
    monkeypatch.setattr("treadle.flowaudio.kernels.snake._CACHED_VALUES", 1)
    calls, conv2d = [], torch.nn.functional.conv2d
    monkeypatch.setattr(torch.nn.functional, "conv2d", lambda *args, **kw: calls.append(1) or conv2d(*args, **kw))
    activation, x = SnakeActivation(3), noise("x", (2, 3, 1, 40))
    with mock.patch.object(switch, "enabled", False):
        plain = activation(x, lowpass_filter())
    assert len(calls) == 4
    assert distance(activation(x, lowpass_filter()), plain) < 1e-5
    assert len(calls) == 4 + 3 * 4  # Three chunks of at most 16 samples.


@pytest.mark.parametrize("operator", [None, lambda: None, lambda *args: torch.zeros(2, 112, 1, 2)])
@torch.no_grad()
def test_a_torch_with_other_private_operators_gets_the_plain_convolutions(monkeypatch, operator):
    operators = SimpleNamespace(_reorder_convolution_weight=lambda weight, *args: weight)
    if operator:
        operators._convolution_pointwise = operator
    monkeypatch.setattr(torch.ops, "mkldnn", operators)
    network = small_model(width=128).network
    assert fast_velocity(network) == network.velocity


@pytest.mark.parametrize("length", [1, 16, 17, 18, 19, 35])
def test_an_activation_is_the_formula_wherever_its_chunks_end(monkeypatch, length):
    monkeypatch.setattr("treadle.flowaudio.kernels.snake._CACHED_VALUES", 1)
    activation, x, f = SnakeActivation(1), noise("x", (length,)), lowpass_filter()
    activation.load_state_dict({"act.alpha": torch.tensor([0.4]), "act.beta": torch.tensor([-0.3])})
    m, k = torch.arange(2 * length)[:, None], torch.arange(12)
    u = 2 * (f * ((m + 5 - k) % 2 == 0) * x[((m + 5 - k) // 2).clamp(0, length - 1)]).sum(1)
    s = u + (u * math.exp(0.4)).sin() ** 2 / math.exp(-0.3)
    expected = (f * s[(m[::2] + k - 5).clamp(0, 2 * length - 1)]).sum(1)
    for gradients in (False, True):
        with torch.set_grad_enabled(gradients):
            actual = activation(x[None, None, None], f).flatten()
        assert distance(actual, expected) < 1e-5
    actual.sum().backward()
    assert activation.act["beta"].grad.abs() > 0


def test_griffin_lim_in_chunks_equals_griffin_lim_whole():
    front_end = LogMel(16_000)
    mel = front_end(noise("hiss", (1, 256 * 1300), std=0.1))
    assert distance(front_end.invert(mel, iterations=4), front_end._griffin_lim(mel, 4)) < 1e-3


@pytest.mark.parametrize("size", [1, 3, 10])
def test_equal_chunks_have_one_length_and_give_the_whole_result(size):
    def smoothed(chunk):
        lengths.append(len(chunk))
        return torch.nn.functional.pad(chunk, (2, 2)).unfold(0, 5, 1).sum(1).repeat_interleave(2)

    for length in range(1, 60):
        x, lengths = torch.arange(float(length)) ** 2, []
        result = in_chunks(smoothed, x, size=size, margin=2, equal=True)
        assert min(lengths) == max(lengths) <= size + 4
        assert torch.equal(result, smoothed(x))


def test_chunks_that_disagree_are_blended():
    def offset_by_first(chunk):
        return chunk[:1].expand(2 * len(chunk))

    result = in_chunks(offset_by_first, torch.arange(50.0), size=20, margin=8, fade=4)
    assert (result[0], result[-1], len(result)) == (0, 32, 100)
    assert 0 <= result.diff().min() <= result.diff().max() < 20 / 8


@pytest.mark.parametrize("rate", [16_000, 44_100])
def test_the_mel_codec_keeps_pitch_level_and_timing(rate, device):
    codec = MelCodec(CodecConfig(sample_rate=rate, channels=160), device=device)
    time_s = torch.arange(codec.latent_count(1) * codec.samples_per_latent) / rate
    wave = 0.3 * torch.sin(2 * torch.pi * 440 * time_s) * (time_s > 0.5)
    decoded = codec.decode(codec.encode(wave[None]).mean)[0].cpu()
    assert decoded.shape == wave.shape
    assert torch.fft.rfft(decoded).abs().argmax() * rate / len(wave) == pytest.approx(440, abs=15)
    assert decoded.std() / wave.std() == pytest.approx(1, abs=0.2)
    assert (decoded.abs() > 0.1).nonzero()[0].item() / rate == pytest.approx(0.5, abs=0.02)


def test_lengths_are_those_of_the_specification():
    assert [MelCodec(CodecConfig(sample_rate=rate)).latent_count(8) for rate in (16_000, 44_100)] == [250, 345]


def test_a_network_that_predicts_the_data_returns_the_velocity_towards_it():
    as_velocity, as_data = (small_model(predicts=each).network for each in ("velocity", "data"))
    x, t = noise("x", (2, 9, 40)), torch.tensor([0.2, 0.9])
    assert distance(x + (1 - t[:, None, None]) * as_data(x, t), as_velocity(x, t)) < 1e-5
    assert as_data(x, torch.ones(2)).isfinite().all()
