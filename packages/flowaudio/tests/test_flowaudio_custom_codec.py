"""A user's own codec, through the public names alone."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from flowaudio_train_media import QUICK, flowaudio, refusal, tone, write_media

from treadle.flowaudio import Audio, Codec, FlowAudio, ModelConfig
from treadle.flowaudio.training import TrainConfig, train

TINY = ModelConfig(width=16, heads=2, fused_blocks=1, duration_s=1.0)


class Blocks(Codec):
    """Lossless, with a rate, a hop and a width that no built-in codec has."""

    identity, sample_rate, samples_per_latent, channels = "blocks-v1", 24_000, 300, 300

    def __init__(self, **changes):
        vars(self).update(changes)

    def encode(self, wave):
        assert not torch.is_grad_enabled()
        latents = wave.unflatten(1, (-1, self.samples_per_latent))
        return latents, torch.zeros_like(latents)

    def decode(self, latents):
        return latents.flatten(1)


class LikeMel(Codec):
    """Has the name and all the sizes of the built-in codec of `QUICK`."""

    identity, sample_rate, samples_per_latent, channels = "mel", 16_000, 512, 8

    def encode(self, wave):
        latents = wave.unflatten(1, (-1, 8, 64)).mean(3)
        return latents, torch.zeros_like(latents)

    def decode(self, latents):
        return latents.flatten(1).repeat_interleave(64, dim=1)


def config(folder, run, *keys):
    return TrainConfig.from_arguments(*QUICK, "steps=1", f"data={folder / 'media'}", f"run_dir={folder / run}", *keys)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds `media`, and the run `run` that was trained on it with `Blocks`."""
    folder = tmp_path_factory.mktemp("codec")
    write_media(folder / "media", videos=1, sounds=2)
    train(config(folder, "run", "global_batch=32", "previews.count=1", "inference.every=1"), codec=Blocks())
    return folder


def test_it_reconstructs_generates_and_regenerates(tmp_path):
    model, sound = FlowAudio(TINY, codec=Blocks()), Audio(tone(1.51, rate=24_000), 24_000)
    assert model.reconstruct(sound).samples.equal(sound.samples)
    made = model.generate(prompt={0: "rain", 1: "wind"}, duration_s=2.51, steps=1)
    assert (len(made.samples), made.sample_rate) == (60_240, 24_000)
    patched = model.regenerate(sound, 0.5, 1, steps=1).samples
    assert patched[:12_000].equal(sound.samples[:12_000]) and not patched.equal(sound.samples)

    model.save_pretrained(tmp_path)
    loaded = FlowAudio.from_pretrained(tmp_path, codec=Blocks(), device="cpu")
    assert loaded.generate(prompt={0: "rain", 1: "wind"}, duration_s=2.51, steps=1).samples.equal(made.samples)
    assert "needs a custom codec" in (tmp_path / "README.md").read_text()


def test_a_run_extracts_scores_and_resumes_with_it(folder):
    [manifest] = folder.glob("run/cache/store_*/store.json")
    assert json.loads(manifest.read_text())["made_by"]["codec"] == "custom:blocks-v1:300:24000:300"
    assert json.loads((folder / "run/inference/latest/scores.json").read_text())["log_spectral_distance_db"] > 0
    assert train(TrainConfig.from_arguments(str(folder / "run/config.yaml"), "steps=2"), codec=Blocks())["step"] == 2
    model = FlowAudio.from_pretrained(folder / "run", codec=Blocks())
    assert model.config.codec.kind == "custom:blocks-v1:300"
    assert model.generate(folder / "media/video0.mkv", steps=1).duration_s == pytest.approx(0.48)


def test_fine_tuning_keeps_it_or_takes_it_on(folder, caplog):
    keys = ("steps=1", "val_fraction=0", "previews.count=0", "inference.every=null", f"data={folder / 'media'}")
    adapting = TrainConfig.from_arguments(
        *keys, f"init_from={folder / 'run'}", f"run_dir={folder / 'a'}", "lora.rank=1"
    )
    train(adapting, codec=Blocks())
    assert (folder / "a/adapter.safetensors").is_file() and "learnt anew" not in caplog.text

    FlowAudio(config(folder, "b").model).save_pretrained(folder / "built-in")
    train(
        config(folder, "b", "val_fraction=0", "sampling.steps=25", f"init_from={folder / 'built-in'}"), codec=LikeMel()
    )
    assert "learnt anew" in caplog.text


def test_a_fine_tune_with_foley_resumes_with_the_same_call(folder):
    FlowAudio(config(folder, "c", "foley").model).save_pretrained(folder / "foley")
    for start, run, steps in (("foley", "c", 1), ("foley", "c", 2), ("c", "d", 1)):
        keys = ("foley", f"steps={steps}", "val_fraction=0", "sampling.steps=25", f"init_from={folder / start}")
        assert train(config(folder, run, *keys), codec=Blocks())["step"] == steps


@pytest.mark.parametrize("change", ["identity", "sample_rate", "samples_per_latent", "channels"])
def test_a_model_refuses_another(folder, change):
    other = Blocks(**{change: getattr(Blocks, change) * 2})
    with pytest.raises(ValueError, match="was made for the custom codec 'blocks-v1'"):
        FlowAudio.from_pretrained(folder / "run/model", codec=other)


def test_a_run_refuses_another(folder):
    with pytest.raises(ValueError, match=r"another model\.codec"):
        train(config(folder, "run"), codec=Blocks(identity="blocks-v2"))


def test_without_it_nothing_loads(folder, capsys):
    run, sound = folder / "run", folder / "media/sound0.wav"
    for command in (
        ["generate", "--prompt", "rain", "-o", folder / "x.wav", "--model", run],
        ["reconstruct", sound, "-o", folder / "x.wav", "--model", run],
        ["extract", folder / "media", "-o", folder / "x", "--model", run],
        ["evaluate", folder / "media", "--cache", folder / "x", "--model", run],
        ["export", "-o", folder / "x", "--model", run],
        ["train", run / "config.yaml"],
    ):
        assert "needs the custom codec 'blocks-v1'" in refusal(capsys, *command)


def test_it_is_never_taken_for_a_built_in_codec(folder, tmp_path):
    flowaudio("extract", folder / "media", "-o", tmp_path / "store", "--config", *QUICK)
    settings = config(folder, tmp_path / "run", f"data={tmp_path / 'store'}")
    with pytest.raises(ValueError, match="was extracted with codec mel:16000:8"):
        train(settings, codec=LikeMel())
    built_in = FlowAudio(settings.model)
    with pytest.raises(ValueError, match="was made for the built-in codec 'mel'"):
        FlowAudio(built_in.config, network=built_in.network, codec=LikeMel())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"identity": "a:1"}, "Blocks.identity must be a name"),
        ({"samples_per_latent": 300.0}, "Blocks.samples_per_latent must be an int"),
        ({"sample_rate": 24}, "from 8000 to 192000"),
        ({"channels": 8}, r"here \(1, 2, 8\), but returned torch.float32 \(1, 2, 300\)"),
        ({"encode": lambda wave: wave}, "must return a tuple"),
        ({"encode": lambda wave: (torch.zeros(1, 2, 300).long(),) * 2}, "must return floats"),
        ({"encode": lambda wave: (torch.zeros(1, 2, 300).log(),) * 2}, "not finite"),
        ({"decode": lambda latents: latents.flatten(1)[:, 1:]}, r"Blocks.decode must return .* here \(1, 600\)"),
    ],
)
def test_a_broken_contract_is_named(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        FlowAudio(TINY, codec=Blocks(**changes)).reconstruct(Audio(torch.zeros(600), 24_000))


def test_the_class_is_refused_in_place_of_an_instance():
    with pytest.raises(TypeError, match="must be an instance"):
        FlowAudio(TINY, codec=Blocks)


def test_a_stored_feature_store_trains_with_its_codec_and_no_other(tmp_path):
    shutil.copytree(Path(__file__).parent / "stored/store-custom-v1", tmp_path / "media")
    assert train(config(tmp_path, "run"), codec=LikeMel())["step"] == 1
    with pytest.raises(ValueError, match="was extracted with"):
        train(config(tmp_path, "other"))
