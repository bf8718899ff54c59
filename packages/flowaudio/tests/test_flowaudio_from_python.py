"""What a notebook gives `generate`, and what it gets back."""

import base64
import re

import numpy as np
import pytest
import torch
from flowaudio_standins import noise, small_model

from treadle.flowaudio import Audio, draw_spectrogram
from treadle.flowaudio.generation.sampler import Sampler
from treadle.flowaudio.parts.frames import Frames
from treadle.flowaudio.parts.mmaudio_encoders import SynchformerEncoder
from treadle.flowaudio.parts.video_features import span_frames
from treadle.videotokenizer.video import Video, VideoWriter, probe, to_tensor

PIXELS = np.random.default_rng(0).integers(0, 256, (60, 36, 52, 3), dtype=np.uint8)


@pytest.fixture(scope="module")
def model():
    return small_model()


def lossless(path, pixels, rate):
    with VideoWriter(path, rate=rate, lossless=True) as writer:
        writer.write(pixels)
    return path


@pytest.mark.parametrize("rate", [7, 24, 29.97])
def test_encoders_get_the_same_pictures_from_frames_as_from_their_file(model, tmp_path, rate):
    encoders, spans = (model.parts.sync, SynchformerEncoder(model.config.sync)), [(0, 0.7), (0.5, 0.7), (1.9, 0.7)]
    from_file = span_frames(probe(lossless(tmp_path / "v.mkv", PIXELS, rate)), encoders, spans)
    for ours, theirs in zip(span_frames(Frames(PIXELS, rate), encoders, spans), from_file, strict=True):
        assert all(a.equal(b) for a, b in zip(ours, theirs, strict=True))


def test_every_form_of_a_video_gives_the_same_sound(model, tmp_path, device):
    file = lossless(tmp_path / "v.mkv", PIXELS, 25)
    expected, floats = model.generate(file, steps=1).samples, to_tensor(PIXELS).to(device)
    assert model.generate(probe(file), steps=1).samples.equal(expected)
    for frames in (PIXELS, torch.from_numpy(PIXELS).to(device), floats, floats[None].requires_grad_()):
        assert model.generate(frames, frame_rate=25, steps=1).samples.equal(expected)
    assert model.generate(PIXELS[::-1], frame_rate=50, steps=1).duration_s == 1.2
    assert model.generate(PIXELS[:1], frame_rate=25, steps=1).duration_s == 2  # A still.


@pytest.mark.parametrize(
    ("video", "frame_rate", "message"),
    [
        (PIXELS, None, "need a frame_rate"),
        (PIXELS, float("nan"), "need a frame_rate"),
        ("clip.mp4", 25, "only for frames"),
        (PIXELS[:0], 25, "must be uint8"),
        (PIXELS / 255, 25, "must be uint8"),
        (PIXELS[:3] / 255, 25, "must be uint8"),
        (torch.zeros(2, 3, 5, 8, 8), 25, "of one video"),
        (to_tensor(PIXELS) * 127 + 128, 25, r"lie in \[-1, 1\]"),
        (torch.full((3, 5, 8, 8), torch.nan), 25, r"lie in \[-1, 1\]"),
    ],
    ids=range(9),
)
def test_frames_that_could_be_misread_are_refused(model, video, frame_rate, message):
    with pytest.raises(ValueError, match=message):
        model.generate(video, frame_rate=frame_rate)


def test_a_list_of_prompts_gives_each_one_s_sound_from_one_pass_over_the_video(model, tmp_path, monkeypatch):
    file, prompts = lossless(tmp_path / "v.mkv", PIXELS, 20), ["rain", "", "a bell"]
    alone = [model.generate(file, prompt, seed=3, steps=1) for prompt in prompts]
    passes, sample_at = [], Video.sample_at
    monkeypatch.setattr(Video, "sample_at", lambda *arguments: passes.append(1) or sample_at(*arguments))
    together = model.generate(file, prompts, seed=3, steps=1)
    assert all(a.samples.equal(b.samples) for a, b in zip(alone, together, strict=True))
    assert len(passes) == 1 and not alone[0].samples.equal(alone[2].samples)
    for wrong in ([], ["rain", 3]):
        with pytest.raises(TypeError, match="a list of one or more"):
            model.generate(prompt=wrong)
    with pytest.raises(TypeError, match="Only generate takes a list"):
        model.variations([0, 1], prompt=prompts)


def test_fast_takes_22_passes_and_loses_nothing_of_a_guidance_that_fades_as_it_assumes(model):
    passes, features = (
        [],
        {role: torch.zeros(1, 16, getattr(model.parts, role).dim) for role in ("clip", "sync", "text")},
    )

    def velocity(x, t, conditions):
        passes.append(len(t))
        return torch.cat([x.sin(), x.sin() + 1 - t[0]])[: len(t)]

    def sample(sampler):
        return sampler.sample(model.network, noise("x", (1, 8, 40)), **features, velocity=velocity)

    fast = sample(Sampler.chosen(4.5, 25, "euler", 0.0, fast=True))
    assert sum(passes) == 22
    assert fast.allclose(sample(Sampler(4.5, 14, "corrector")), atol=1e-5)
    with pytest.raises(ValueError, match="Fast sampling chooses"):
        model.generate(fast=True, steps=4)


def test_guidance_of_a_network_that_predicts_the_data_ends_early():
    model, batches = small_model(predicts="data"), []
    model.network.final_layer.register_forward_hook(lambda layer, inputs, output: batches.append(len(output)))
    guided = model.generate(prompt="rain", steps=4, guidance=3)
    assert batches == [2, 2, 2, 1]
    assert not guided.samples.equal(model.generate(prompt="rain", steps=4, guidance=1).samples)


def test_a_function_is_told_of_progress(model, capsys):
    shares = []
    model.variations([0, 1], prompt="rain", steps=2, progress=shares.append)
    assert shares == [0, 0.25, 0.5, 0.75, 1] and not capsys.readouterr().err


def test_a_notebook_shows_a_player_of_the_sound(tmp_path):
    from IPython.core.formatters import DisplayFormatter

    sound = Audio(noise("stereo", (2, 800), std=0.1), 16_000)
    shown, _ = DisplayFormatter().format(sound)
    [data] = re.findall(r'<audio controls src="data:audio/wav;base64,(.*?)">', shown["text/html"])
    (tmp_path / "played.wav").write_bytes(base64.b64decode(data))
    assert Audio.load(tmp_path / "played.wav", mono=False).samples.allclose(sound.samples, atol=2**-15)
    assert DisplayFormatter().format(Audio(torch.zeros(0), 16_000))[0].keys() == {"text/plain"}


@pytest.mark.parametrize("rate", [16_000, 44_100])
def test_a_spectrogram_s_axes_say_where_a_beep_is(rate):
    t = torch.arange(2 * rate) / rate
    beep = torch.sin(2 * torch.pi * 2000 * t) * torch.exp(-(((t - 1.5) / 0.03) ** 2))
    picture = np.array(draw_spectrogram(Audio(beep, rate), "a beep")).astype(int).sum(2)
    plot = picture[28:228, 60:540]
    row, column = np.argwhere(plot > 0.9 * plot.max()).mean(0) + np.array([28, 60])
    pitch_marks, time_marks = np.flatnonzero(picture[:228, 58] == 0)[::-1], np.flatnonzero(picture[230] == 0)
    assert abs(row - pitch_marks[3]) <= 3  # 250, 500, 1000, 2000 Hz.
    assert abs(column - time_marks[3]) <= 6  # 0, 0.5, 1, 1.5 s.
