"""A user's own network, written with public names only."""

import json
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from training_fixtures import footage, write

from treadle.videotokenizer import PRESETS, Architecture, Network, NetworkConfig, TokenFile, Tokenizer
from treadle.videotokenizer.export import BackgroundExporter, export
from treadle.videotokenizer.training import TrainConfig, train


@dataclass(frozen=True)
class PatchConfig(NetworkConfig):
    spatial_compression: int = 4
    temporal_compression: int = 2
    latent_channels: int = 5
    bottleneck: str = "ae"


class PatchEncoder(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.patcher = nn.Conv3d(3, channels, (2, 4, 4), (2, 4, 4))  # In NVIDIA's files, this name holds constants.
        self.mix = nn.Conv3d(channels, channels, (2, 1, 1))
        self.register_buffer("gain", torch.tensor(0.5), persistent=False)

    def forward(self, video, stream):
        is_first = stream is None or not stream.started
        x = self.patcher(torch.cat([video[:, :, :1], video], 2) if is_first else video) * self.gain
        x = F.pad(x, (0, 0, 0, 0, 1, 0)) if is_first else torch.cat([stream.past[self], x], 2)
        if stream is not None:
            stream.past[self] = x[:, :, -1:]
        return self.mix(x)


class PatchNetwork(Network, config=PatchConfig):
    def __init__(self, config):
        super().__init__(config)
        self.encoder = PatchEncoder(config.latent_channels * (2 if config.bottleneck == "vae" else 1))
        self.decoder = nn.ConvTranspose3d(config.latent_channels, 3, (2, 4, 4), (2, 4, 4))

    def encode(self, video, stream=None):
        return self.encoder(video, stream)

    def decode(self, codes, stream=None):
        return self.decoder(codes)[:, :, int(stream is None or not stream.started) :]


@dataclass(frozen=True)
class ScaledConfig(PatchConfig):
    scale: float = 1.0


@pytest.fixture
def model():
    torch.manual_seed(0)
    return Tokenizer(PatchConfig()).eval()


@pytest.fixture
def clip():
    return torch.rand(1, 3, 10, 14, 17, generator=torch.Generator().manual_seed(1)) * 2 - 1


@pytest.mark.parametrize("bottleneck", ["ae", "vae"])
def test_it_encodes_decodes_and_streams(bottleneck, clip, tmp_path):
    model = Tokenizer(PatchConfig(bottleneck=bottleneck)).eval()
    latents = model.encode(clip)
    assert latents.shape == (1, 5, 6, 4, 5)
    pixels = model.decode(latents, shape=clip.shape)
    assert_close(pixels, model(clip).video)
    streamed = list(model.encode_stream(clip.split([2, 5, 3], 2)))
    assert_close(torch.cat(streamed, 2), latents)
    assert_close(torch.cat(list(model.decode_stream(streamed, shape=clip.shape)), 2), pixels)
    assert_close(TokenFile.write(tmp_path / "a.safetensors", latents, model).read(), latents)


def test_it_loads_with_its_config(model, clip, tmp_path):
    model.save_pretrained(tmp_path)
    assert "preset=config" in (tmp_path / "README.md").read_text()
    generator = torch.get_rng_state()
    for loaded in (
        Tokenizer.from_pretrained(tmp_path, preset=PatchConfig(), device="cpu"),
        Tokenizer.from_pretrained(tmp_path, preset=PatchConfig(), device="cpu", part="encoder"),
        Tokenizer.from_state_dict(model.state_dict(), preset=PatchConfig()),
    ):
        assert torch.equal(loaded.encode(clip), model.encode(clip))
    assert torch.equal(torch.get_rng_state(), generator)
    with pytest.raises(ValueError, match="misshapen"), pytest.warns(match="were saved with .*latent_channels=5"):
        Tokenizer.from_pretrained(tmp_path, preset=PatchConfig(latent_channels=6))


def test_its_folder_alone_is_refused_and_nothing_is_imported(model, tmp_path, monkeypatch):
    model.save_pretrained(tmp_path / "model")
    with pytest.raises(ValueError, match=r"custom network, saved with .PatchConfig\(spatial_compression=4"):
        Tokenizer.from_pretrained(tmp_path / "model")
    (tmp_path / "my_network.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    record = json.loads((tmp_path / "model/config.json").read_text())
    record["config"]["architecture"]["description"] = "__import__('my_network')"
    (tmp_path / "model/config.json").write_text(json.dumps(record))
    with pytest.raises(ValueError, match="preset=config"):
        Tokenizer.from_pretrained(tmp_path / "model")
    assert "my_network" not in sys.modules


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_it_is_exported_but_not_for_diffusers_or_in_the_background(model, clip, tmp_path):
    clip = clip[:, :, :5, :8, :8]
    export(model, tmp_path / "out", formats=["jit"], shape=clip.shape)
    assert_close(torch.jit.load(tmp_path / "out/tokenizer_enc.jit")(clip), model.encode(clip))
    with pytest.raises(ValueError, match="diffusers has no class"):
        export(model, tmp_path / "vae", formats=["diffusers"])
    with pytest.raises(ValueError, match="in the background"):
        BackgroundExporter().submit(model.config, model.state_dict(), tmp_path / "later")


def test_it_trains_under_a_preset_name(tmp_path, monkeypatch):
    monkeypatch.setitem(PRESETS, "patch", PatchConfig())
    data = write(tmp_path / "a.mkv", footage())
    settings = ["preset=patch", "init=random", "steps=3", "device=cpu", f"data={data}", f"run_dir={tmp_path / 'run'}"]
    settings += ["clips={crop: 16, frames: 5, held_out_frames: 5}", "optimizer={warmup: 0, lr: 0.01}"]
    with pytest.raises(ValueError, match="in the background"):
        train(TrainConfig.from_arguments(*settings, "export.formats=jit"))
    summary = train(TrainConfig.from_arguments(*settings))
    assert summary["after"]["psnr"] > summary["before"]["psnr"]
    from_run = Tokenizer.from_pretrained(tmp_path / "run")
    monkeypatch.setitem(PRESETS, "other", ScaledConfig())
    with pytest.raises(ValueError, match="another preset"):
        train(TrainConfig.from_arguments("preset=other", *settings[1:]))
    monkeypatch.delitem(PRESETS, "patch")
    with pytest.raises(ValueError, match="add it to PRESETS"):
        Tokenizer.from_pretrained(tmp_path / "run")
    from_folder = Tokenizer.from_pretrained(tmp_path / "run/model", preset=PatchConfig())
    assert_close(from_folder.state_dict(), from_run.state_dict(), rtol=0, atol=0)


def test_a_broken_contract_is_named(model):
    class LooseConfig(PatchConfig):
        pass

    class Loose(PatchNetwork, config=LooseConfig):
        def __init__(self, config):
            super().__init__(config)
            self.scale = nn.Parameter(torch.ones(()))

    class WiderArchitecture(Architecture):
        pass

    class NoCosmos(PatchNetwork, config=WiderArchitecture):
        pass

    for config, error, message in (
        (LooseConfig(), ValueError, "holds scale outside its encoder and decoder"),
        (replace(model.config, bottleneck="fsq"), ValueError, "takes ae or vae"),
        (replace(model.config, temporal_compression=0), ValueError, "temporal_compression is 0"),
        (WiderArchitecture(), TypeError, "Derive your own from NetworkConfig"),
        (NetworkConfig(), TypeError, "config=MyConfig"),
    ):
        with pytest.raises(error, match=message):
            Tokenizer(config)
    with pytest.raises(ValueError, match="does not implement checkpoint_activations"):
        model.checkpoint_activations()


def test_a_wrong_shape_is_refused_and_not_cropped(model, clip, monkeypatch):
    latents = model.encode(clip)
    monkeypatch.setattr(PatchNetwork, "decode", lambda self, codes, stream=None: self.decoder(codes))
    for call in (lambda: model(clip), lambda: model.decode(latents, shape=clip.shape)):
        with pytest.raises(ValueError, match=r"PatchNetwork.decode turned .* needs \(1, 3, 11, 16, 20\)"):
            call()
    monkeypatch.setattr(PatchNetwork, "encode", lambda self, video, stream=None: latents.repeat(1, 2, 1, 1, 1))
    with pytest.raises(ValueError, match=r"PatchNetwork.encode turned .* needs \(1, 5, 6, 4, 5\)"):
        model.encode(clip)


def test_a_config_belongs_to_one_network():
    with pytest.raises(TypeError, match="is the config of PatchNetwork"):

        class Other(PatchNetwork, config=PatchConfig):
            pass


def test_a_setting_that_changes_no_shape_still_tells_models_apart(clip, tmp_path):
    one, other = Tokenizer(ScaledConfig()), Tokenizer(ScaledConfig(scale=2.0))
    other.load_state_dict(one.state_dict())
    files = [TokenFile.write(tmp_path / "a.safetensors", one.encode(clip), model) for model in (one, one, other)]
    assert files[0].fingerprint == files[1].fingerprint != files[2].fingerprint


def test_a_stored_model_folder_gives_the_latents_that_it_gave():
    model = Tokenizer.from_pretrained(
        Path(__file__).parent / "stored/model-custom-v1", preset=PatchConfig(), device="cpu"
    )
    latents = model.encode(torch.linspace(-1, 1, 48).view(1, 3, 1, 4, 4))
    assert_close(latents.flatten(), torch.tensor([-0.0386137, -0.1093922, -0.2629862, -0.0106281, 0.1212576]))
