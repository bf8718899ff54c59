"""`from_pretrained` and `save_pretrained`, and the published parts, on tiny stand-ins in the published layout."""

import dataclasses
import json
import os
import shutil

import pytest
import torch
import torch.nn.functional as F
from flowaudio_standins import distance, noise, small_model, weights, write_mmaudio_files, write_steady_video

from treadle.checkpointing import Checkpointer
from treadle.flowaudio import Audio, AudioVAE, FlowAudio, FlowNetwork, ModelConfig, Synchformer, Vocoder
from treadle.flowaudio.lora import add_lora
from treadle.flowaudio.model_config import PRESETS
from treadle.flowaudio.networks import flow
from treadle.flowaudio.parts.frozen_parts import FrozenParts
from treadle.flowaudio.sound.mel import LogMel
from treadle.trainloop.config import save_config
from treadle.videotokenizer.video import sample_clips

CLIP = "ext_weights/DFN5B-CLIP-ViT-H-14-378"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_mmaudio_files(tmp_path_factory.mktemp("MMAudio"))


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return write_steady_video(tmp_path_factory.mktemp("video") / "v.mp4", 0.8, lit={10})


def load(source, **options):
    return FlowAudio.from_pretrained(source, **{"device": "cpu"} | options)


def same_weights(a, b):
    return all(torch.equal(value, b.state_dict()[key]) for key, value in a.state_dict().items())


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_describes_its_network_without_reading_a_file(name):
    assert FrozenParts.from_config(PRESETS[name]).network_shape(PRESETS[name]) == flow.PRESETS[name]


def test_the_published_encoders_give_the_token_counts_of_the_specification():
    parts = FrozenParts.from_config(PRESETS["small_16k"])
    counts = [(parts.clip.token_count(d), parts.sync.token_count(d)) for d in (8, 2, 1.5, 0.64, 0.1)]
    assert counts == [(64, 192), (16, 40), (12, 24), (5, 8), (1, 8)]


def test_a_saved_folder_is_whole_wherever_it_is_moved(files, video, tmp_path):
    shutil.copytree(files, tmp_path / "source")
    model = load(tmp_path / "source")
    expected, identities = model.generate(video, "rain", steps=2), model.parts.identities()
    model.save_pretrained(tmp_path / "saved")
    shutil.rmtree(tmp_path / "source")
    moved = (tmp_path / "saved").rename(tmp_path / "moved")
    load(moved).save_pretrained(moved)  # Over itself.
    assert torch.equal(load(moved).generate(video, "rain", steps=2).samples, expected.samples)
    assert load(moved, dtype=torch.bfloat16).parts.identities() == identities
    assert expected.duration_s == 0.8


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_44k_stack(tmp_path, video, dtype, device):
    model = load(write_mmaudio_files(tmp_path, "large_44k_v2"), device=device, dtype=dtype)
    assert (model.config.version, model.network.latent_std.dtype) == (2, torch.float32)
    audio = model.generate(video, "rain", steps=1, duration_s=0.3)
    assert (audio.samples.shape, audio.samples.dtype, audio.sample_rate) == ((13_230,), torch.float32, 44_100)
    assert 0 < audio.samples.abs().max() <= 1


def test_only_the_parts_that_a_request_needs_are_read(files, video, tmp_path):
    shutil.copytree(files, tmp_path, dirs_exist_ok=True)
    model = load(tmp_path)
    vae = torch.load(tmp_path / "ext_weights/v1-16.pth")
    torch.save({key: value for key, value in vae.items() if "encoder" not in key}, tmp_path / "ext_weights/v1-16.pth")
    (tmp_path / "ext_weights/synchformer_state_dict.pth").unlink()
    model.generate(prompt="rain", duration_s=0.5, steps=1)
    assert "_model" not in vars(model.parts.clip)
    with pytest.raises(FileNotFoundError, match=r"synchformer_state_dict\.pth"):
        model.generate(video, steps=1)


@torch.no_grad()
def test_the_vae_codec_is_the_mel_front_end_the_vae_and_the_vocoder(files):
    codec, wave = load(files).parts.codec, noise("wave", (1, 512 * 9), std=0.2)
    vae = AudioVAE.from_state_dict(weights("tiny_vae_16k"), preset="tiny_vae_16k")
    vocoder = Vocoder.from_state_dict(weights("tiny_vocoder_16k"), preset="tiny_vocoder_16k")
    mean, logvar = vae.encode(LogMel(16_000)(wave))
    torch.testing.assert_close(tuple(codec.encode(wave)), (mean.mT, logvar.exp().sqrt().mT))
    torch.testing.assert_close(codec.decode(mean.mT), vocoder(vae.decode(mean))[:, 0])
    long = codec.encode(noise("wave", (1, 512 * 401), std=0.2)).mean
    assert long.shape == (1, 401, 20)
    assert codec.decode(long).shape == (1, 512 * 401)


@torch.no_grad()
def test_video_features_are_the_same_in_any_batch_size(files):
    parts, pixels = load(files).parts, torch.randint(256, (32, 3, 384, 384), generator=torch.Generator().manual_seed(0))
    frames = pixels.byte()[..., :224, :224]
    whole = Synchformer.from_state_dict(weights("tiny_synchformer"), preset="tiny_synchformer")(
        frames[None] / 127.5 - 1
    )
    for batch_size in (1, 32):
        assert distance(parts.sync.encode(frames, batch_size=batch_size), whole[0]) < 1e-5
    assert distance(parts.clip.encode(pixels[:3].byte(), batch_size=1), parts.clip.encode(pixels[:3].byte())) < 1e-5


@torch.no_grad()
def test_a_copy_of_the_published_clip_uses_quick_gelu_whatever_its_config_says(files, tmp_path):
    config = shutil.copytree(files, tmp_path / "copy") / CLIP / "config.json"
    assert "quick_gelu" in config.read_text()
    config.write_text(config.read_text().replace("quick_gelu", "gelu"))
    assert torch.equal(load(tmp_path / "copy").parts.text.encode(["rain"]), load(files).parts.text.encode(["rain"]))


def test_clip_features_are_those_of_the_specification(files):
    from transformers import CLIPModel

    parts, clip = load(files).parts, CLIPModel.from_pretrained(files / CLIP)
    assert parts.clip.frame_format.size == 384
    frames = torch.randint(256, (2, 3, 384, 384), generator=torch.Generator().manual_seed(0)).byte()
    mean, std = torch.tensor([[0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]])
    pixels = (frames / 255 - mean[:, None, None]) / std[:, None, None]
    embedded = clip.visual_projection(clip.vision_model(pixels[..., :378, :378]).pooler_output)
    torch.testing.assert_close(parts.clip.encode(frames), F.normalize(embedded, dim=-1))

    texts = [" A\n &amp;amp;  B’", "x " * 100]
    ids = parts.text.token_ids(texts)
    last_letter = {letter: ord(letter) - 33 + 94 for letter in "a&b'x"}
    assert ids[0].tolist() == [188, *(last_letter[letter] for letter in "a&b'"), 189] + [0] * 71
    assert ids[1].tolist() == [188] + [last_letter["x"]] * 75 + [189]
    torch.testing.assert_close(parts.text.encode(texts), F.normalize(clip.text_model(ids).last_hidden_state, dim=-1))


class Planted:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_files_of_mmaudios_training_load_and_their_code_does_not_run(tmp_path):
    state, expected = weights("tiny_v1"), FlowNetwork.from_state_dict(weights("tiny_v1"), preset="tiny_v1")
    contents = {
        "exp_ckpt_last.pth": {"it": 5, "weights": state, "ema": None, "scheduler": Planted(str(tmp_path / "ran"))},
        "0.5000.pt": {f"ema_model.{key}": value for key, value in state.items()} | {"_extra_state": {"step": 5000}},
    }
    for name, content in contents.items():
        torch.save(content, tmp_path / name)
        network = load(tmp_path / name).network
        assert network.shape == expected.shape
        assert same_weights(network, expected)
    assert not (tmp_path / "ran").exists()


def test_an_mmaudio_checkpoint_says_that_its_averages_are_not_used(tmp_path):
    state = weights("tiny_v1")
    averages = {f"ema_models.0.ema_model.{key}": value + 1 for key, value in state.items()}
    averages["ema_models.0._extra_state"] = {"initted": torch.tensor(True), "step": torch.tensor(5)}
    torch.save({"it": 5, "weights": state, "ema": averages}, tmp_path / "exp_ckpt_last.pth")
    with pytest.warns(UserWarning, match="raw weights.*ema_final"):
        network = load(tmp_path / "exp_ckpt_last.pth").network
    assert torch.equal(network.empty_clip_feat.cpu(), state["empty_clip_feat"])


@dataclasses.dataclass
class Settings:
    model: ModelConfig


class Average:
    def __init__(self, network):
        self.weights = {key: value + 1 for key, value in network.named_parameters()}

    def state_dict(self):
        return {"weights": self.weights}

    def load_state_dict(self, state):
        self.weights = state["weights"]


def test_a_run_folder_gives_its_latest_averaged_weights(tmp_path):
    model = small_model()
    save_config(Settings(model.config), tmp_path / "config.yaml")
    with pytest.raises(FileNotFoundError, match="no checkpoint yet"):
        load(tmp_path)

    def marker(source, **options):
        return load(source, **options).network.empty_clip_feat[0, 0].item()

    def checkpoint(step):
        model.network.empty_clip_feat.data.fill_(step)
        with Checkpointer(tmp_path / "checkpoints") as checkpoints:
            checkpoints.save(step, {"model": model.network, "ema": Average(model.network)})

    checkpoint(10)
    assert (marker(tmp_path), marker(tmp_path, ema=False)) == (11, 10)
    model.network.empty_clip_feat.data.fill_(-1)
    model.save_pretrained(tmp_path / "model")
    assert marker(tmp_path) == 11  # `model` may be that of an earlier run in this folder.
    checkpoint(20)
    assert (marker(tmp_path), marker(tmp_path / "checkpoints/step_000000010")) == (21, 11)
    shutil.rmtree(tmp_path / "checkpoints")
    assert marker(tmp_path) == -1
    with pytest.raises(FileNotFoundError, match="only its averaged weights"):
        load(tmp_path, ema=False)


def test_a_checkpoint_of_a_lora_run_loads_with_its_adapter_merged(tmp_path):
    model = small_model()
    add_lora(model.network, rank=2, alpha=2, targets=["*.qkv"])
    for parameter in model.network.parameters():
        if parameter.requires_grad:
            parameter.data.fill_(0.1)
    save_config(Settings(model.config), tmp_path / "config.yaml")
    with Checkpointer(tmp_path / "checkpoints") as checkpoints:
        checkpoints.save(1, {"model": model.network})
    loaded, adapted, base = (m.network.fused_blocks[0].attn.qkv.weight for m in (load(tmp_path), model, small_model()))
    torch.testing.assert_close(loaded, adapted)
    assert not torch.allclose(loaded, base)


def test_a_folder_without_parts_refers_to_them(files, tmp_path):
    model = load(files)
    model.save_pretrained(tmp_path / "light", with_parts=False)
    assert sorted(path.name for path in (tmp_path / "light").iterdir()) == [
        "README.md",
        "config.json",
        "model.safetensors",
    ]
    assert load(tmp_path / "light").config == model.config


def test_what_is_no_model_is_named(files, tmp_path):
    for source, message in {
        "small16k": "Did you mean small_16k",
        tmp_path: "not a model folder, a run folder",
        tmp_path / "absent": "There is no model",
        files / "ext_weights/v1-16.pth": "does not hold a flow network",
    }.items():
        with pytest.raises((OSError, ValueError), match=message):
            load(source)
    small_model().save_pretrained(tmp_path / "m")
    record = json.loads((tmp_path / "m/config.json").read_text())
    for change, message in [
        ({"widht": 16}, "width"),
        ({"width": 32}, "wrong shape"),
        ({"text": {"kind": "clp"}}, "clip"),
    ]:
        (tmp_path / "m/config.json").write_text(json.dumps(record | {"config": record["config"] | change}))
        with pytest.raises(ValueError, match=message):
            load(tmp_path / "m")


def test_saving_leaves_another_programs_folder_alone(files):
    before = sorted((files / CLIP).iterdir())
    with pytest.raises(FileExistsError, match="another program"):
        load(files).save_pretrained(files / CLIP)
    assert sorted((files / CLIP).iterdir()) == before


@pytest.mark.published
@torch.no_grad()
def test_the_published_weights_make_sound_that_follows_the_request():
    """Downloads about 7 GB, whose licences forbid commercial use: pytest -m published."""
    model = FlowAudio.from_pretrained("small_16k")
    network, codec, front_end = model.network, model.parts.codec, LogMel(16_000)
    # The checkpoint holds OpenCLIP's own tokens for the empty string, which checks the whole text path.
    assert distance(model.parts.text.encode([""])[0], network.empty_string_feat) < 0.02

    rabbit = sample_clips() / "rabbit.mp4"
    wave = Audio.load(rabbit, sample_rate=16_000).samples[None, : 512 * 150]
    wave = 0.95 * wave / wave.abs().max()
    assert (front_end(codec.decode(codec.encode(wave).mean).cpu()) - front_end(wave)).abs().mean() < 0.3

    def pitch(prompt):
        power = torch.fft.rfft(model.generate(prompt=prompt).samples).abs().square()
        return (power * torch.linspace(0, 8000, len(power))).sum() / power.sum()

    assert pitch("small birds chirping") > 2 * pitch("deep thunder rumbling")
    assert model.generate(rabbit).samples.std() > 1e-3
