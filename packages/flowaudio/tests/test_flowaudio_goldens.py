"""Every network against what MMAudio's own code computes from the same weights."""

import pytest
import torch
from flowaudio_standins import distance, given, golden, manifest, noise, weights

from treadle.flowaudio import AudioVAE, FlowNetwork, Synchformer, Vocoder
from treadle.flowaudio.generation.sampler import Sampler
from treadle.flowaudio.networks.flow import fast_velocity
from treadle.flowaudio.networks.vocoder import lowpass_filter
from treadle.flowaudio.sound.mel import LogMel


def full_size(*names):
    return [pytest.param(name, marks=pytest.mark.parity) for name in names]


@pytest.fixture(autouse=True)
def true_float32():
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.mark.parametrize("name", ["tiny_v1", "tiny_v2", *full_size("small_16k", "small_16k_8s", "small_44k_8s")])
def test_flow_network(name, device):
    expected, preset = golden(name), name.removesuffix("_8s")
    network = FlowNetwork.from_state_dict(weights(preset), preset=preset).to(device)
    latent, t = given(expected, "latent").to(device), expected["t"].to(device)
    conditions = {key: given(expected, key).to(device) for key in ("clip", "sync", "text")}
    negative = noise("negative", conditions["text"].shape).to(device)
    outputs = {
        "velocity": lambda: network(latent, t, **conditions),
        "velocity_empty": lambda: network(latent, t),
        "sample": lambda: Sampler(steps=4).sample(network, latent, **conditions, velocity=fast_velocity(network)),
        "sample_negative": lambda: Sampler(steps=4).sample(network, latent, **conditions, negative=negative),
    }
    errors = {key: distance(compute(), expected[key]) for key, compute in outputs.items() if key in expected}
    assert max(errors.values()) < (1e-3 if name == "tiny_v2" else 1e-4), errors


@pytest.mark.parametrize("name", ["tiny_vae_16k", "tiny_vae_44k", *full_size("vae_16k")])
def test_vae(name, device):
    expected = golden(name)
    vae = AudioVAE.from_state_dict(weights(name), preset=name).to(device)
    mean, logvar = vae.encode(given(expected, "mel").to(device))
    assert distance(mean, expected["mean"]) < 1e-4
    assert distance(logvar, expected["logvar"]) < 1e-4
    assert distance(vae.decode(given(expected, "latent").to(device)), expected["mel"]) < 1e-4


@pytest.mark.parametrize("name", ["tiny_vocoder_16k", "tiny_vocoder_44k", *full_size("vocoder_16k", "vocoder_44k")])
def test_vocoder(name, device):
    expected = golden(name)
    vocoder = Vocoder.from_state_dict(weights(name), preset=name).to(device)
    assert distance(vocoder(given(expected, "mel").to(device)), expected["wave"]) < 1e-4


def test_vocoder_filter():
    assert distance(lowpass_filter(), golden("tiny_vocoder_16k")["filter"]) < 1e-6


@pytest.mark.parametrize("name", ["tiny_synchformer", *full_size("synchformer")])
def test_synchformer(name, device):
    expected = golden(name)
    synchformer = Synchformer.from_state_dict(weights(name), preset=name).to(device)
    assert distance(synchformer(given(expected, "frames").to(device)), expected["features"]) < 1e-4


@pytest.mark.parametrize(("name", "rate"), [("mel_16k", 16_000), ("mel_44k", 44_100)])
def test_mel(name, rate, device):
    expected, mel = golden(name), LogMel(rate).to(device)
    wave = given(expected, "wave").to(device)
    assert distance(mel.filters, expected["filterbank"]) < 1e-4
    assert distance(mel(wave), expected["mel"]) < 1e-4
    assert distance(mel(wave * 1e-5), expected["mel_quiet"]) < 1e-4


@pytest.mark.parametrize("name", full_size("small_44k", "medium_44k", "large_44k", "large_44k_v2", "vae_44k"))
def test_presets_have_the_published_keys_and_shapes(name):
    listed = manifest(name)
    shapes = {key: entry[0] for key, entry in listed["tensors"].items()}
    state = {key: torch.zeros(()).expand(shape) for key, shape in (shapes | listed["derived"]).items()}
    model = (AudioVAE if name.startswith("vae") else FlowNetwork).from_state_dict(state, preset=name)
    assert {key: list(value.shape) for key, value in model.state_dict().items()} == shapes
    published = {**listed["config"], "predicts": "velocity"}
    assert all(published[key] == value for key, value in vars(model.shape).items())
