"""The codec `bands`, and hearing any codec's round trip."""

import json
import math

import pytest
import torch
from flowaudio_standins import noise, small_model, write_mmaudio_files
from flowaudio_train_media import bursts, flowaudio, refusal, tone

from treadle.flowaudio import Audio, CodecConfig, FlowAudio, sample_sounds
from treadle.flowaudio.evaluation.distances import log_spectral_distance
from treadle.flowaudio.evaluation.onsets import find_onsets, onset_envelope
from treadle.flowaudio.parts.codecs import BandCodec, MelCodec
from treadle.flowaudio.sound import bands
from treadle.flowaudio.training import TrainConfig

FOLEY = TrainConfig.from_arguments("foley").model.codec
RATES = [16_000, 44_100]


def codec(rate=16_000, channels=FOLEY.channels, **options):
    return BandCodec(CodecConfig(FOLEY.kind, rate, channels), **options)


def level_change_db(before, after):
    return 10 * math.log10(after.samples.square().sum() / before.samples.square().sum())


def pitch_hz(audio):
    spectrum = torch.fft.rfft(audio.samples * torch.hann_window(len(audio.samples)), 8 * audio.sample_rate)
    return int(spectrum.abs().argmax()) / 8


@pytest.mark.parametrize(("rate", "every"), [(16_000, 3), (44_100, 16)])
def test_the_sample_sounds_keep_their_level_though_they_reach_full_scale(rate, every):
    ours = codec(rate)
    for file in sorted(sample_sounds().glob("*.flac"))[::every]:
        sound = Audio(Audio.load(file, sample_rate=rate).samples[: rate // 2].clamp(-1, 1), rate)
        assert abs(level_change_db(sound, ours.round_trip(sound))) < 1, file.name


@pytest.mark.parametrize("rate", RATES)
def test_a_note_keeps_its_pitch_and_level(rate, device):
    ours = codec(rate, device=device)
    for hertz in (110, 196, 330, 587, 1319):
        note = Audio(sum(tone(0.6, hertz * k, rate, level=0.3 / k**2) for k in (1, 2, 3)), rate)
        result = ours.round_trip(note)
        assert abs(1200 * math.log2(pitch_hz(result) / hertz)) < 50  # Cents: it is the same note.
        assert abs(level_change_db(note, result)) < 0.2


def test_hits_keep_their_times():
    result = codec().round_trip(Audio(bursts([0.2, 0.613, 1.17], 1.5), 16_000))
    assert [each.time_s for each in find_onsets(onset_envelope(*result))] == pytest.approx([0.2, 0.613, 1.17], abs=0.03)


@pytest.mark.parametrize(("rate", "channels"), [(16_000, 2), (16_000, 160), (44_100, 256)])
def test_any_number_of_channels_holds_all_the_power(rate, channels):
    ours = codec(rate, channels)
    wave = noise("hiss", (1, 8 * ours.samples_per_latent), std=0.1)
    latents = ours.encode(wave).mean
    assert (latents ** (2 / ours.exponent)).sum(2).mean() == pytest.approx(wave.square().mean().item(), rel=0.01)
    assert ours.decode(latents).square().mean() == pytest.approx(wave.square().mean().item(), rel=0.05)


def test_silence_is_zero_and_any_latents_decode():
    assert not codec().encode(torch.zeros(1, 1024)).mean.any()
    assert codec().decode(torch.zeros(1, 1, FOLEY.channels)).abs().max() < 1e-7
    assert codec().decode(noise("wild", (1, 5, FOLEY.channels), std=1e6)).isfinite().all()


def test_a_long_sound_in_chunks_is_the_whole_one(monkeypatch):
    for name in ("_PHASE_ITERATIONS", "_TONE_ITERATIONS", "_LEVEL_ITERATIONS"):
        monkeypatch.setattr(bands, name, 2)
    ours, wave = codec(), noise("long", (1, 1200 * 512), std=0.1)
    latents = ours.encode(wave).mean
    chunked = ours.decode(latents)
    monkeypatch.setattr(bands, "in_chunks", lambda function, x, **_: function(x))
    assert latents.allclose(ours.encode(wave).mean, atol=1e-5)
    assert (chunked - ours.decode(latents)).abs().max() < 1e-3


@pytest.mark.parametrize("kind", ["bands", "mel", "vae"])
def test_a_model_s_round_trip_is_mono_at_its_rate_and_as_long(kind, tmp_path):
    if kind == "vae":
        model = FlowAudio.from_pretrained(write_mmaudio_files(tmp_path), device="cpu")
    else:
        model = small_model(codec=CodecConfig(kind))
    for samples in (3, 14_400):
        result = model.reconstruct(Audio(noise("stereo", (2, samples), std=0.1), 48_000))
        assert (result.sample_rate, result.samples.shape) == (16_000, (samples // 3,))
    with pytest.raises(ValueError, match="no samples"):
        model.reconstruct(Audio(torch.zeros(0), 16_000))


def test_channels_that_cancel_get_a_warning():
    with pytest.warns(UserWarning, match="cancel"):
        codec().round_trip(Audio(torch.stack([tone(0.1), -tone(0.1)]), 16_000))


def test_the_command_writes_the_round_trip_and_prints_its_distance(tmp_path, capsys):
    bell, out = sample_sounds() / "elec_bell.flac", tmp_path / "out.flac"
    small_model().save_pretrained(tmp_path / "model")
    flowaudio("reconstruct", bell, "-o", out, "--model", tmp_path / "model", "--device", "cpu", "--json")
    printed, original = json.loads(capsys.readouterr().out), Audio.load(bell)
    expected = MelCodec(CodecConfig()).round_trip(original)
    assert Audio.load(out).samples.allclose(expected.samples, atol=2**-15)
    assert printed == {
        "log_spectral_distance_db": pytest.approx(log_spectral_distance(original.samples, expected.samples, 16_000)),
        "level_change_db": pytest.approx(level_change_db(original, expected), abs=1e-4),
    }
    flowaudio("reconstruct", bell, "-o", tmp_path / "foley.wav", "--config", "foley")
    assert "log-spectral distance" in capsys.readouterr().out
    assert abs(level_change_db(original, Audio.load(tmp_path / "foley.wav"))) < 1 < abs(printed["level_change_db"])
    assert "is the input too" in refusal(capsys, "reconstruct", out, "-o", out, "--config", "foley")
    assert "end its name with" in refusal(capsys, "reconstruct", out, "-o", "x.txt", "--config", "foley")
