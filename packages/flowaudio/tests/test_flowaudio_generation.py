"""What `FlowAudio.generate`, `variations` and `regenerate` promise."""

import copy
from itertools import count

import numpy as np
import pytest
import torch
from flowaudio_standins import distance, noise, small_model, write_steady_video
from hypothesis import given, settings
from hypothesis import strategies as st

from treadle.flowaudio import Audio, CodecConfig, EncoderConfig, FlowAudio, ModelConfig
from treadle.flowaudio.generation.sampler import Sampler
from treadle.flowaudio.generation.windows import plan_windows
from treadle.flowaudio.parts.frozen_parts import FrozenParts
from treadle.flowaudio.parts.video_features import span_frames
from treadle.videotokenizer.video import Video, VideoWriter, probe


@pytest.fixture(scope="module")
def model():
    return small_model()


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return write_steady_video(tmp_path_factory.mktemp("video") / "flash.mp4", 3, lit={30, 31, 32, 33})


@pytest.fixture
def solves(monkeypatch):
    """The arguments and the result of each call of the real sampler."""
    calls, sample = [], Sampler.sample

    def recording(self, network, noise, **options):
        call = {**options, "known": tuple(tensor.clone() for tensor in options["known"])}
        calls.append(call | {"result": sample(self, network, noise, **options)})
        return calls[-1]["result"]

    monkeypatch.setattr(Sampler, "sample", recording)
    return calls


@pytest.mark.parametrize("rate", [12, 16, 30, 60])
def test_frames_are_picked_by_time_and_the_sound_is_as_long_as_the_video(model, tmp_path, rate):
    path = write_steady_video(tmp_path / "v.mp4", 5, rate, lit=range(3 * rate, 5 * rate))
    [views] = span_frames(probe(path), (model.parts.clip, model.parts.sync), [(0, 5)])
    for frames, per_s in zip(views, (8, 25), strict=True):
        first_at_or_after = np.ceil(np.arange(5 * per_s) / per_s * rate - 1e-9)
        assert (frames.flatten(1).amax(1) > 128).tolist() == (first_at_or_after >= 3 * rate).tolist()
    assert model.generate(path, steps=1).samples.shape == (5 * 16_000,)


@pytest.mark.parametrize("span", [(0, 10), (2.016, 8)])
def test_a_flash_in_the_last_second_reaches_both_encoders_at_the_same_time(tmp_path, span):
    path = write_steady_video(tmp_path / "v.mp4", 10, 30, lit=range(279, 285))  # From 9.3 s.
    encoders = (small_model().parts.clip, FrozenParts.from_config(ModelConfig(sync=EncoderConfig("synchformer"))).sync)
    [views] = span_frames(probe(path), encoders, [span])
    for frames, per_s in zip(views, (8, 25), strict=True):
        first_lit = (frames.flatten(1).amax(1) > 128).nonzero()[0].item()
        assert abs(span[0] + first_lit / per_s - 9.3) <= 1 / per_s


def test_overlapping_spans_get_the_frames_that_each_gets_alone(model, video):
    encoders, spans = (model.parts.clip, model.parts.sync), [(0, 2), (0.1, 0.5), (0.1, 2), (1.21, 2)]
    for span, together in zip(spans, span_frames(probe(video), encoders, spans), strict=True):
        [alone] = span_frames(probe(video), encoders, [span])
        assert all(map(torch.equal, together, alone))


@pytest.mark.parametrize("rate", [16_000, 44_100])
@pytest.mark.parametrize("duration_s", [0.001, 0.3, 2.01, 2.21])
def test_any_duration(rate, duration_s, device):
    model = small_model(codec=CodecConfig(sample_rate=rate))
    audio = FlowAudio(model.config, network=model.network.to(device)).generate(
        prompt="rain", duration_s=duration_s, steps=1
    )
    assert (audio.samples.shape, audio.sample_rate) == ((round(duration_s * rate),), rate)
    assert audio.samples.device.type == "cpu"
    assert 0 < audio.samples.abs().max() <= 1


def test_an_untrained_model_knows_its_empty_text():
    model = FlowAudio(ModelConfig(width=8, heads=1))
    assert torch.equal(model.network.empty_string_feat, model.parts.text.encode([""])[0])
    assert model.generate(duration_s=0.1, steps=1).duration_s == 0.1


def test_a_video_shortens_the_duration(model, video, caplog):
    assert model.generate(video, duration_s=9, steps=1).duration_s == 3
    assert "lasts 3.00 s" in caplog.text
    assert model.generate(video, duration_s=1, steps=1).duration_s == 1


def test_every_input_matters_and_no_call_leaves_state(model, video):
    base = {"video": video, "prompt": "a drum", "duration_s": 1.6, "steps": 2}
    weights, generator = copy.deepcopy(model.network.state_dict()), torch.get_rng_state()
    first = model.generate(**base).samples
    changes = {"video": None, "prompt": "a bell", "negative_prompt": "hiss", "seed": 1, "guidance": 0.5, "steps": 3}
    for key, value in (changes | {"solver": "midpoint", "window_s": 1.0}).items():
        assert not torch.equal(model.generate(**base | {key: value}).samples, first), key
    assert torch.equal(model.generate(**base).samples, first)
    assert torch.equal(torch.get_rng_state(), generator)
    assert all(torch.equal(value, weights[key]) for key, value in model.network.state_dict().items())


@pytest.mark.parametrize("solver", ["euler", "adaptive"])
def test_variations_are_the_sounds_of_their_seeds_from_one_pass(model, video, monkeypatch, solver):
    passes, sample_at = [], Video.sample_at
    monkeypatch.setattr(Video, "sample_at", lambda *args: passes.append(1) or sample_at(*args))
    options = {"video": video, "prompt": "a drum", "steps": 2, "solver": solver}
    _, second = model.variations([7, 8], **options)
    assert len(passes) == 1
    assert torch.equal(second.samples, model.generate(seed=8, **options).samples)


def test_an_item_of_a_batch_is_sampled_as_it_is_alone(device):
    network = small_model().network.to(device)
    shapes = {"clip": (1, 16, network.shape.clip_dim), "sync": (1, 50, network.shape.sync_dim)}
    conditions = {key: noise(key, shape).to(device) for key, shape in shapes.items()}
    start, text = noise("start", (3, 63, 40)).to(device), noise("text", (3, *network.empty_string_feat.shape))
    together = Sampler(steps=3).sample(network, start, text=text.to(device), **conditions)
    alone = Sampler(steps=3).sample(network, start[1:2], text=text[1:2].to(device), **conditions)
    assert distance(together[1:2], alone) < 1e-4


def test_a_still_is_one_clip_token_repeated_and_no_sync(model, tmp_path, solves):
    with VideoWriter(tmp_path / "still.png") as writer:
        writer.write(np.full((1, 9, 7, 3), 200, np.uint8))
    assert model.generate(tmp_path / "still.png", duration_s=1.5, steps=1).duration_s == 1.5
    [call] = solves
    token = model.parts.clip.encode(torch.full((1, 3, 32, 32), 200, dtype=torch.uint8))
    torch.testing.assert_close(call["clip"][0], token.expand(12, -1))
    assert torch.equal(call["sync"][0], model.network.empty_sync_feat.expand(37, -1))


def test_a_long_video_has_even_sound_to_its_end_from_windows_of_one_size(model, tmp_path, solves):
    audio = model.generate(write_steady_video(tmp_path / "v.mp4", 9, 5), steps=2)
    assert audio.duration_s == 9
    assert len(solves) == 6
    assert {call["result"].shape for call in solves} == {(1, 63, 40)}
    # This model makes a steady hiss, in which a gap, a jump in level or a click would stand out.
    levels = audio.samples.reshape(-1, 800).square().mean(1).sqrt()
    assert levels.max() / levels.min() < 1.5
    steps = audio.samples.diff().abs()
    near_a_join = torch.zeros(len(steps), dtype=torch.bool)
    for latent in range(63, 282, 47):
        near_a_join[512 * (latent - 1) : 512 * (latent + 1)] = True
    assert steps[near_a_join].max() < 1.2 * steps[~near_a_join].max()


def test_each_window_continues_the_latents_of_the_last(model, solves):
    model.generate(duration_s=3.5, overlap_s=0.5, steps=2)
    first, second = solves[:2]
    known, hold = second["known"]
    assert hold.tolist() == pytest.approx([1] * 8 + [share / 9 for share in range(8, 0, -1)] + [0] * 47)
    assert torch.equal(known[:, :16], first["result"][:, -16:])
    assert torch.equal(second["result"][:, :8], known[:, :8])


def test_windows_that_disagree_on_the_level_meet_without_a_jump(monkeypatch):
    model, decoded, evaluations = small_model(), [], count()

    def velocity(x, t, conditions):  # Straight to 0 in the first window and to 1 in the second, whatever is held.
        return (next(evaluations) // 4 - x) / (1 - t[:, None, None])

    monkeypatch.setattr(model.network, "velocity", velocity)
    monkeypatch.setattr(model.parts.codec, "decode", lambda latents: decoded.append(latents) or torch.zeros(1, 9))
    model.generate(duration_s=3.52, steps=4)
    level = model.network.normalize(decoded[0])[0].mean(1)
    assert level[[0, 54, 63, -1]].tolist() == pytest.approx([0, 0, 1, 1], abs=1e-4)
    assert level.diff().abs().max() < 0.3


def test_new_latents_depend_on_the_known_ones(model):
    shape, start, mask = model.network.shape, noise("start", (1, 20, 40)), torch.arange(20) < 10
    widths = {"clip": shape.clip_dim, "sync": shape.sync_dim, "text": shape.text_dim}
    conditions = {key: noise(key, (1, 16, width)) for key, width in widths.items()}
    seen = []

    def velocity(x, t, prepared):
        seen.append(x[:1, :10])
        return model.network.velocity(x, t, prepared)

    known = [model.network.denormalize(noise(name, (1, 20, 40))) for name in "ab"]
    a, b = (
        Sampler(steps=2).sample(model.network, start, known=(k, mask), velocity=velocity, **conditions) for k in known
    )
    assert not torch.allclose(a[:, 10:], b[:, 10:], atol=1e-3)
    torch.testing.assert_close(seen[1], (start + noise("a", (1, 20, 40)))[:, :10] / 2)


def test_a_prompt_takes_over_at_its_time(model, solves):
    model.generate(prompt={0.32: "rain", 1.6: "thunder"}, duration_s=3, steps=1)
    texts = [model.network.empty_string_feat[None], *model.parts.text.encode(["rain", "thunder"]).split(1)]
    assert all(torch.equal(call["text"], text) for call, text in zip(solves, texts, strict=True))
    # 0.32 s is latent 10. The last window ends with the sound, so it starts at latent 31, and 1.6 s is its 19th.
    assert [call["known"][1].sum().item() for call in solves] == [0, 10, 19]


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.data())
def test_windows_cover_what_is_new_once_and_see_what_is_around_it(data):
    def number(low, high):
        return data.draw(st.integers(low, high))

    length = number(1, 20)
    total, overlap = number(length, 80), number(0, length - 1)
    first = number(0, total - 1)
    new, cuts = range(first, number(first + 1, total)), data.draw(st.sets(st.integers(0, 80), max_size=3))
    windows = plan_windows(total, new, length=length, overlap=overlap, cuts=cuts)
    assert [i for window in windows for i in range(window.new_start, window.new_stop)] == list(new)
    assert [window.start for window in windows] == sorted(window.start for window in windows)
    context = min(overlap, (length - 1) // 2)
    for start, new_start, new_stop in windows:
        assert 0 <= start <= new_start < new_stop <= start + length <= total
        assert new_start - start >= min(new_start, overlap if new.stop == total else context)
        assert not any(new_start < cut < new_stop for cut in cuts)
    assert windows[-1].start + length >= min(total, new.stop + context)


@pytest.mark.parametrize(("start_s", "end_s"), [(2.5, 3.25), (0, 0.5), (5.5, 6), (0.5, 5)])
def test_regenerating_a_span_keeps_every_other_sample(model, start_s, end_s):
    rate = 22_050
    time_s = torch.arange(6 * rate) / rate
    old = Audio(0.3 * torch.sin(2 * torch.pi * torch.tensor([[220.0], [330.0]]) * time_s), rate)
    before = old.samples.clone()
    new = model.regenerate(old, start_s, end_s, prompt="hiss", steps=1)
    first, last = round(start_s * rate), round(end_s * rate)
    assert (new.samples.shape, new.sample_rate) == (before.shape, rate)
    assert torch.equal(old.samples, before)
    assert torch.equal(new.samples[:, :first], before[:, :first])
    assert torch.equal(new.samples[:, last:], before[:, last:])
    inside = new.samples[:, first + 2000 : last - 2000]
    assert 0.005 < inside.std() < 0.06  # The model's hiss, and no longer the tones.
    torch.testing.assert_close(new.samples[:, [first, last - 1]], before[:, [first, last - 1]], atol=2e-3, rtol=0)


def test_regenerating_shows_the_network_the_sound_on_both_sides(model, solves):
    old = Audio(noise("old", (512 * 200,), std=0.1), 16_000)
    model.regenerate(old, 3.2, 3.52, steps=1)  # Latents 100 to 110.
    [call] = solves
    known, mask = call["known"]
    assert mask.tolist() == [True] * 26 + [False] * 10 + [True] * 27
    torch.testing.assert_close(known, model.parts.codec.encode(old.samples[None]).mean[:, 74:137])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"duration_s": 0}, "duration must be over 0"),
        ({"duration_s": float("nan")}, "duration must be over 0"),
        ({"duration_s": 1e9}, "at most 14400 s"),
        ({"window_s": 0.1}, "window must be from 0.64"),
        ({"overlap_s": 2}, "overlap"),
        ({"steps": 0}, "at least one step"),
        ({"solver": "rk4"}, "choose from euler"),
        ({"seed": 2**32}, "seed must be from 0"),
        ({"guidance": float("inf")}, "finite"),
        ({"prompt": {-1: "rain"}}, "0 s or later"),
    ],
)
def test_bad_requests_are_refused(model, options, message):
    with pytest.raises(ValueError, match=message):
        model.generate(**options)


@pytest.mark.parametrize("span", [(-1, 1), (1, 1), (1, 3), (float("nan"), 1)])
def test_a_span_outside_the_sound_is_refused(model, span):
    with pytest.raises(ValueError, match=r"not a span of this 2\.00 s sound"):
        model.regenerate(Audio(torch.zeros(32_000), 16_000), *span)


def test_diverged_weights_are_named_instead_of_written():
    model = small_model()
    model.network.final_layer.conv.bias.data[0] = torch.nan
    with pytest.raises(ValueError, match="not finite"):
        model.generate(duration_s=0.5, steps=1)


def test_the_step_compiles_to_one_graph_that_gives_the_same_latents(model, solves, monkeypatch, device):
    graphs, compile = [], torch.compile
    if device.type == "cpu":  # The default backend takes half a minute there.
        options = {"backend": lambda graph, _: graphs.append(graph) or graph, "fullgraph": True}
        monkeypatch.setattr(torch, "compile", lambda function, **given: compile(function, **given, **options))
    network = copy.deepcopy(model.network).to(device)
    plain, compiled = (FlowAudio(model.config, network=network) for _ in range(2))
    compiled.compile()
    for each in (plain, compiled):
        each.generate(prompt="rain", duration_s=3, steps=3)
    assert len(graphs) == (device.type == "cpu")
    assert distance(solves[3]["result"], solves[1]["result"]) < 1e-4
