"""Our VAE and vocoder against diffusers' own, at full size on the same stand-in weights."""

import pytest
import torch
from flowaudio_standins import distance, noise, weights

from treadle.flowaudio import AudioVAE, Vocoder
from treadle.flowaudio.sound.mel import LogMel

pytestmark = pytest.mark.parity


@torch.no_grad()
def test_the_vae_encodes_and_decodes_as_diffusers_does():
    from diffusers import MMAudioVAE

    state = weights("vae_44k")
    ours = AudioVAE.from_state_dict(state, preset="vae_44k")
    theirs = MMAudioVAE(hidden_channels=ours.shape.width).eval()
    for key, weight in state.items():
        if key.endswith("weight"):  # diffusers stores each filter at unit length.
            length = weight.norm(dim=(1, 2), keepdim=True)
            state[key] = weight / (length + 1e-4 * weight[0].numel() ** 0.5)
    theirs.vae.load_state_dict(state)

    wave = noise("wave", (1, 24 * 1024), std=0.2)
    posterior, (mean, logvar) = theirs.encode(wave).latent_dist, ours.encode(LogMel(44_100)(wave))
    assert distance(mean, posterior.mean) < 1e-4 and distance(logvar, posterior.logvar) < 1e-4
    assert distance(ours.decode(mean), theirs.decode(mean).sample) < 1e-4


@torch.no_grad()
def test_the_vocoder_gives_diffusers_samples():
    from diffusers import MMAudioVocoder

    ours = Vocoder.from_state_dict(weights("vocoder_44k"), preset="vocoder_44k")
    theirs = MMAudioVocoder(upsample_initial_channel=ours.shape.width).eval()
    report = theirs.load_state_dict(ours.state_dict(), strict=False)
    assert not report.unexpected_keys and all(key.endswith(".filter") for key in report.missing_keys)
    mel = noise("mel", (1, 128, 24), mean=-2)
    assert distance(ours(mel), theirs(mel).sample) < 1e-4
