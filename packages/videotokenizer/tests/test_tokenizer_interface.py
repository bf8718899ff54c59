"""A network that shares nothing with Cosmos but the interface can do all that a tokenizer does."""

import copy
import json
from dataclasses import dataclass, replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from tokenizer_fixtures import assert_same_model, assert_same_tokens, error, noise, tiny
from torch import nn
from training_fixtures import footage, tensors, write

from treadle.callbacks import progress_bar
from treadle.videotokenizer import PRESETS, TokenFile, Tokenizer
from treadle.videotokenizer.commands.file_coder import FileCoder
from treadle.videotokenizer.evaluation.report import evaluate
from treadle.videotokenizer.export import export
from treadle.videotokenizer.networks.config import NetworkConfig
from treadle.videotokenizer.networks.interface import Network, is_first_chunk
from treadle.videotokenizer.networks.quantizers import LFQ
from treadle.videotokenizer.tokens.coding import CodingOptions
from treadle.videotokenizer.tokens.token_file import fingerprint
from treadle.videotokenizer.training import TrainConfig, train
from treadle.videotokenizer.video import probe, to_frames, to_tensor


@dataclass(frozen=True)
class ToyConfig(NetworkConfig):
    bottleneck: str
    media: str = "video"
    spatial_compression: int = 4
    temporal_compression: int = 2
    channels: int = 8
    latent_channels: int = 5

    @property
    def vocabulary_size(self):
        return 2**self.latent_channels if self.is_discrete else None


class CausalConv(nn.Conv3d):
    """Channels-first, and padded with zeros in time: both unlike Cosmos."""

    def forward(self, x, stream=None):
        past = None if stream is None else stream.past.get(self)
        x = F.pad(x, (0, 0, 0, 0, 1, 0)) if past is None else torch.cat([past, x], 2)
        if stream is not None:
            stream.past[self] = x[:, :, -1:]
        return super().forward(x)


class ToyNetwork(Network, config=ToyConfig):
    _halves = {"encoder": ("patchify", "encoder"), "decoder": ("decoder", "unpatchify")}  # noqa: RUF012
    _block_type = CausalConv

    def __init__(self, config):
        super().__init__(config)
        width, moments, patch = config.channels, 1 + (config.bottleneck == "vae"), (2, 4, 4)
        self.patchify = nn.Conv3d(3, width, patch, patch)
        self.encoder = CausalConv(width, moments * config.latent_channels, (2, 1, 1))
        self.quantizer = LFQ(config.latent_channels) if config.is_discrete else None
        self.decoder = CausalConv(config.latent_channels, width, (2, 1, 1))
        self.unpatchify = nn.ConvTranspose3d(width, 3, patch, patch)

    def encode(self, video, stream=None):
        if is_first_chunk(stream):
            video = torch.cat([video[:, :, :1], video], 2)
        return self.encoder(self.patchify(video).tanh(), stream)

    def decode(self, codes, stream=None):
        return self.unpatchify(self.decoder(codes, stream).tanh())[:, :, int(is_first_chunk(stream)) :]


def register(patch, bottleneck):
    """Training needs a name for the config."""
    patch.setitem(PRESETS, "toy", ToyConfig(bottleneck))


@pytest.fixture(params=["vae", "lfq"])
def toy(request, monkeypatch):
    register(monkeypatch, request.param)
    torch.manual_seed(0)
    return Tokenizer(PRESETS["toy"]).eval()


@pytest.mark.parametrize("options", [{}, {"tile": 8}, {"window": 9}])
def test_it_streams_in_one_piece_in_tiles_and_in_windows(toy, options):
    clip = noise("clip", (2, 3, 12, 18, 21))
    tokens = toy.encode(clip, **options)
    pixels = toy.decode(tokens, shape=clip.shape, **options)
    assert_same_tokens(torch.cat(list(toy.encode_stream(clip.split(5, 2), **options)), -3), tokens)
    assert error(torch.cat(list(toy.decode_stream(tokens.split(2, -3), shape=clip.shape, **options)), 2), pixels) < 1e-5
    if "window" not in options:  # No layer looks beyond its patch, so tiles change nothing.
        assert error(pixels, toy(clip).video) < 1e-5


def test_it_writes_and_decodes_token_files(toy, tmp_path):
    video, clip = probe(write(tmp_path / "in.mkv", footage())), to_tensor(footage())[None]
    coder = FileCoder(toy, CodingOptions(), 8)
    bar = partial(progress_bar, "toy")
    coder.encode(video, tmp_path / "tokens.safetensors", fingerprint(toy.network), bar)
    file = TokenFile.open(tmp_path / "tokens.safetensors")
    assert_same_tokens(file.read(), toy.encode(clip))
    assert file.fingerprint != fingerprint(Tokenizer(toy.config).network)
    coder.decode(file, tmp_path / "out.mkv", bar, lossless=True)
    expected = to_frames(toy.decode(file.read(), shape=clip.shape)[0])
    assert abs(probe(tmp_path / "out.mkv").clip().astype(int) - expected).max() <= 1


def test_it_is_evaluated(toy, tmp_path):
    report, clip = evaluate(toy, {"a": write(tmp_path / "a.mkv", footage())}), to_tensor(footage())[None]
    result = toy(clip)
    assert report["psnr"] == pytest.approx(10 * (4 / F.mse_loss(result.video.clamp(-1, 1), clip)).log10().item())
    assert report["latent_mean"] == pytest.approx(result.latents.mean((0, 2, 3, 4)).tolist(), abs=1e-5)
    assert ("perplexity" in report) == toy.config.is_discrete


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_it_is_exported(toy, tmp_path):
    clip = noise("clip", (1, 3, 5, 8, 8))
    export(toy, tmp_path, shape=clip.shape)
    stored = json.loads((tmp_path / "config.json").read_text())["config"]["architecture"]
    assert stored == {"network": "custom", "description": repr(toy.config)}
    for encoder in (
        torch.jit.load(tmp_path / "tokenizer_enc.jit"),
        torch.export.load(tmp_path / "tokenizer_enc.pt2").module(),
    ):
        assert_same_tokens(encoder(clip), toy.encode(clip))
        assert {key.partition(".")[0] for key in encoder.state_dict()} == {"patchify", "encoder"}


def train_toy(folder, *settings):
    common = ("preset=toy", "init=random", "clips={crop: 16, frames: 5, held_out_frames: 5}", "device=cpu")
    optimizer = "optimizer={warmup: 0, decay: constant, lr: 0.01}"
    return train(
        TrainConfig.from_arguments(
            *common, optimizer, f"data={folder.parent / 'a.mkv'}", f"run_dir={folder}", *settings
        )
    )


def test_it_trains_resumes_and_loads_from_its_run(toy, tmp_path):
    write(tmp_path / "a.mkv", footage())
    summary = train_toy(tmp_path / "whole", "steps=4", "freeze=encoder")
    assert summary["after"]["psnr"] > summary["before"]["psnr"]
    for steps in (2, 4):
        train_toy(tmp_path / "resumed", f"steps={steps}", "freeze=encoder")
    torch.testing.assert_close(tensors(tmp_path / "resumed"), tensors(tmp_path / "whole"), rtol=0, atol=0)
    trained = Tokenizer.from_pretrained(tmp_path / "whole", device="cpu")
    moved = {key for key, value in trained.state_dict().items() if not torch.equal(value, toy.state_dict()[key])}
    assert {key.partition(".")[0] for key in moved} == {"decoder", "unpatchify"}
    decoder = Tokenizer.from_pretrained(tmp_path / "whole", part="decoder")
    assert decoder.state_dict().keys() == moved
    with pytest.raises(ValueError, match="no linear start"):
        train_toy(tmp_path / "linear", "init=linear")


def train_sharded(folder):
    register(pytest.MonkeyPatch(), "vae")
    return train_toy(folder, "steps=4", "strategy=fsdp")


def test_it_trains_sharded(tmp_path, launch):
    write(tmp_path / "a.mkv", footage())
    summary = launch(train_sharded, tmp_path / "run", ranks=2).results()[0]
    assert summary["after"]["psnr"] > summary["before"]["psnr"]


def test_the_held_network_follows_copies_and_replaced_children():
    original, other, clip = tiny("tiny-CV"), tiny("tiny-CV", "other"), noise("clip", (1, 3, 9, 16, 16))
    tokens = original.encode(clip)
    for model in (copy.deepcopy(original), original._replicate_for_data_parallel()):
        assert_same_model(model, original)
        model.encoder, model.quant_conv = other.encoder, other.quant_conv
        assert torch.equal(model.encode(clip), other.encode(clip))
        assert torch.equal(original.encode(clip), tokens)


def test_the_held_network_follows_a_new_quantizer_config_and_mode():
    discrete, clip = tiny("tiny-DV"), noise("clip", (1, 3, 9, 16, 16))
    model = Tokenizer.from_state_dict(discrete.state_dict(), preset=replace(discrete.config, bottleneck="ae"))
    model.quantizer, model.config = discrete.quantizer, discrete.config
    assert torch.equal(model.encode(clip), discrete.encode(clip))
    assert fingerprint(model.network) == fingerprint(discrete.network)
    assert [model.train(mode).network.training for mode in (True, False)] == [True, False]


def test_a_module_of_one_argument_can_stand_in_for_a_half():
    model, clip = copy.deepcopy(tiny("tiny-CV")), noise("clip", (1, 3, 9, 16, 16))
    expected = model(clip).video
    model.encoder, model.decoder = nn.Sequential(model.encoder), nn.Sequential(model.decoder)
    assert torch.equal(model(clip).video, expected)


def test_encode_compiles_as_one_graph():
    model, clip = tiny("tiny-CV"), noise("clip", (1, 3, 9, 16, 16))
    assert torch.equal(torch.compile(model.encode, backend="eager", fullgraph=True)(clip), model.encode(clip))
