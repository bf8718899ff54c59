"""Wan's VAEs behind `Tokenizer`: streams, files, commands and training."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from tokenizer_fixtures import assert_same_model, command, error, noise
from training_fixtures import footage, tensors, write
from wan_fixtures import STATS, VERSIONS, small, wan

from treadle.videotokenizer import PRESETS, TokenDataset, TokenFile, Tokenizer
from treadle.videotokenizer.export import export
from treadle.videotokenizer.kernels import switch
from treadle.videotokenizer.loading.wan import PUBLISHED_STATS
from treadle.videotokenizer.networks.wan.network import WanNetwork
from treadle.videotokenizer.presets import hub_id
from treadle.videotokenizer.training import TrainConfig, train
from treadle.videotokenizer.training.config import TokenizerOptimizer
from treadle.videotokenizer.training.optimizers import build_optimizer
from treadle.videotokenizer.video import probe, to_frames, to_tensor

SHALLOW = {"channels_mult": (1, 2, 2), "halves_time": (True, True)}


@pytest.fixture(params=VERSIONS)
def model(request):
    return wan(small(request.param, **SHALLOW))


def cut(tensor, sizes):
    """Split the frames into chunks of these sizes, and one of what is left."""
    return tensor.tensor_split(torch.tensor(sizes, dtype=torch.long).cumsum(0), dim=2)


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    st.sampled_from(VERSIONS),
    st.tuples(st.integers(1, 2), st.just(3), st.integers(1, 22), st.integers(1, 34), st.integers(1, 34)),
    st.lists(st.integers(0, 7), max_size=5),
    st.sampled_from([1, WanNetwork._pass_pixels]),
)
def test_streamed_equals_whole(version, shape, sizes, pass_pixels):
    model, clip = wan(small(version)), noise("clip", shape)
    whole = model(clip)  # With gradients on, no layer keeps frames.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(WanNetwork, "_pass_pixels", pass_pixels)
        assert error(model.encode(clip), whole.latents) < 1e-5
        assert error(model.decode(whole.latents, shape=shape), whole.video) < 1e-5
        assert error(torch.cat(list(model.encode_stream(cut(clip, sizes))), 2), whole.latents) < 1e-5
        chunks = cut(whole.latents.detach(), [size // 2 for size in sizes])
        assert error(torch.cat(list(model.decode_stream(chunks, shape=shape)), 2), whole.video) < 1e-5


def test_streams_and_gradients_through_the_tuned_kernels(model, monkeypatch):
    clip = noise("clip", (2, 3, 13, 16, 24)).requires_grad_()

    def results():
        whole = model(clip)
        gradients = torch.autograd.grad(whole.video.square().sum(), [clip, *model.parameters()])
        streamed = model.decode_stream(model.encode_stream(cut(clip.detach(), [1, 8])))
        return whole.video, torch.cat(list(streamed), 2), torch.cat([grad.flatten() for grad in gradients])

    plain = results()
    for limit in ("MIN_CHANNELS", "MIN_POSITIONS", "MIN_TRAINING_POSITIONS", "MIN_REUSED_VALUES"):
        monkeypatch.setattr(switch, limit, 1)
    for found, expected in zip(results(), plain, strict=True):
        assert 0 < error(found, expected) < 1e-4


def test_a_long_clip_goes_through_in_passes_and_a_stream_keeps_no_more_as_it_goes(model, monkeypatch):
    model, seen = copy.deepcopy(model), []
    monkeypatch.setattr(WanNetwork, "_pass_pixels", 8 * 16 * 16)

    def note(_, inputs, pixels):
        seen.append((pixels.shape[2], sum(past.untyped_storage().nbytes() for past in inputs[1].past.values())))

    model.decoder.register_forward_hook(note)
    model.decode(model.encode(noise("clip", (1, 3, 33, 16, 16))))
    assert [frames for frames, _ in seen] == [9, 8, 8, 8]
    assert len({kept for _, kept in seen}) == 1


@pytest.mark.parametrize("options", [{"tile": 16}, {"window": 9}])
def test_it_streams_in_tiles_and_in_windows(model, options):
    clip = noise("clip", (1, 3, 14, 20, 37))
    tokens = model.encode(clip, **options)
    pixels = model.decode(tokens, shape=clip.shape, **options)
    assert error(torch.cat(list(model.encode_stream(clip.split(3, 2), **options)), 2), tokens) < 1e-5
    assert (
        error(torch.cat(list(model.decode_stream(tokens.split(1, 2), shape=clip.shape, **options)), 2), pixels) < 1e-5
    )
    assert pixels.shape == clip.shape


def test_a_still_is_a_clips_first_frame(model):
    clip = noise("clip", (2, 3, 5, 16, 16))
    latents = model.encode(clip)
    assert error(model.encode(clip[:, :, 0]), latents[:, :, 0]) < 1e-5
    assert error(model.decode(latents[:, :, 0]), model.decode(latents)[:, :, 0]) < 1e-5
    gradients = torch.autograd.grad(model(clip[:, :, 0]).video.sum(), model.parameters(), allow_unused=True)
    assert all(gradient is not None for gradient in gradients)


def test_bfloat16_and_autocast_stay_close(model):
    clip = noise("clip", (1, 3, 9, 16, 16))
    expected, half = model.decode(model.encode(clip)), copy.deepcopy(model).bfloat16()
    assert 0 < error(half.decode(half.encode(clip)), expected) < 0.1
    with torch.autocast("cpu", torch.bfloat16):
        assert 0 < error(model(clip).video, expected) < 0.1


def test_checkpointing_activations_changes_no_gradient(model):
    model, clip, calls = copy.deepcopy(model), noise("clip", (1, 3, 5, 16, 16)), []
    model.decoder.middle[0].register_forward_pre_hook(lambda *_: calls.append(1))
    expected = torch.autograd.grad(model(clip).video.sum(), model.parameters())
    model.checkpoint_activations()
    torch.testing.assert_close(torch.autograd.grad(model(clip).video.sum(), model.parameters()), expected)
    assert len(calls) == 3


@pytest.mark.parametrize("version", VERSIONS)
def test_wans_own_repo_gives_its_vae_with_the_published_statistics(version, tmp_path, caplog):
    model = wan(small(version, latent_channels=PRESETS[version].latent_channels))
    torch.save(model.state_dict(), file := tmp_path / f"{version.title()}_VAE.pth")
    (tmp_path / "config.json").write_text('{"_class_name": "WanModel"}')
    save_file({"head.weight": torch.zeros(1)}, tmp_path / "diffusion_pytorch_model.safetensors")
    for source in (tmp_path, file):
        assert_same_model(loaded := Tokenizer.from_pretrained(source), model)
        assert loaded.latent_stats == PUBLISHED_STATS[version]
    assert not caplog.text
    decoder, latents = (
        Tokenizer.from_pretrained(file, part="decoder", device="cpu"),
        model.encode(torch.ones(1, 3, 9, 9)),
    )
    assert torch.equal(decoder.decode(latents), model.decode(latents))
    assert Tokenizer.from_pretrained(shutil.copy(file, tmp_path / "mine.pt")).latent_stats == PUBLISHED_STATS[version]
    assert "holds no latent statistics" in caplog.text
    assert hub_id(version.upper()).startswith(f"Wan-AI/{version.title()}-")


def test_a_file_that_lacks_a_weight_or_is_one_of_two_is_refused(model, tmp_path):
    weights = {key: value for key, value in model.state_dict().items() if key != "decoder.middle.1.proj.bias"}
    torch.save(weights, tmp_path / "Wan2.1_VAE.pth")
    with pytest.raises(ValueError, match=r"missing decoder\.middle\.1\.proj\.bias"):
        Tokenizer.from_pretrained(tmp_path)
    torch.save(weights, tmp_path / "Wan2.2_VAE.pth")
    with pytest.raises(ValueError, match="holds both"):
        Tokenizer.from_pretrained(tmp_path)


def test_a_stored_model_computes_what_it_did():
    stored = Path(__file__).parent / "stored"
    model, expected = Tokenizer.from_pretrained(stored / "wan-v1"), load_file(stored / "wan-v1.expected.safetensors")
    assert error(model.encode(expected["pixels"]), expected["latents"]) < 1e-4
    assert error(model.decode(expected["latents"]), expected["decoded"]) < 1e-4
    assert model.latent_stats == STATS


def test_the_commands_code_make_sets_and_evaluate(model, tmp_path, monkeypatch, capsys, caplog):
    monkeypatch.chdir(tmp_path)
    model.save_pretrained("model")
    clip = to_tensor(probe(write(Path("videos/a.mkv"), footage())).clip())[None]
    latents, flags = model.encode(clip), ["--model=model", "--device=cpu"]
    assert command("encode", "videos/a.mkv", "-o", "a.safetensors", "--context-frames=5", *flags) == 0
    assert "--context-frames" in caplog.text + capsys.readouterr().err
    assert error(TokenFile.open("a.safetensors").read(), latents) < 1e-4
    assert command("decode", "a.safetensors", "-o", "out.mkv", "--lossless", *flags) == 0
    pixels = model.decode(latents, shape=clip.shape).clamp(-1, 1)
    assert abs(probe("out.mkv").clip().astype(int) - to_frames(pixels[0])).max() <= 1
    assert command("encode", "videos", "-o", "set", "--clip-frames=5", *flags) == 0
    assert error(TokenDataset("set")[1]["tokens"], model.encode(clip[:, :, 5:10])[0]) < 1e-4
    capsys.readouterr()
    assert command("evaluate", "videos", "--json", *flags) == 0
    psnr = 10 * torch.log10(4 / (pixels - clip).square().mean()).item()
    assert json.loads(report := capsys.readouterr().out)["psnr"] == pytest.approx(psnr, abs=0.01)
    assert "attention" not in report


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_it_is_exported_as_programs(tmp_path):
    model, clip = wan(small("wan2.2", channels_mult=(1, 1), halves_time=(True,))), noise("clip", (1, 3, 5, 8, 8))
    export(model, tmp_path, shape=clip.shape)
    assert error(torch.export.load(tmp_path / "tokenizer_enc.pt2").module()(clip), model.encode(clip)) < 1e-5
    assert error(torch.jit.load(tmp_path / "tokenizer_ema.jit")(clip), model(clip).video) < 1e-5
    for source in (tmp_path, tmp_path / "tokenizer_ema.jit"):
        assert_same_model(Tokenizer.from_pretrained(source), model)


def tune(folder, *settings):
    common = ("clips={crop: 16, frames: 5, held_out_frames: 5, image_share: 0.5}", "device=cpu")
    optimizer = "optimizer={warmup: 0, decay: constant, lr: 0.003}"
    paths = f"data={folder.parent / 'data'}", f"run_dir={folder}"
    return train(TrainConfig.from_arguments(*common, optimizer, *paths, *settings))


@pytest.fixture
def start(tmp_path):
    """A model to tune, beside a video and a still."""
    write(tmp_path / "data/a.mkv", footage())
    write(tmp_path / "data/b.png", footage()[:1])
    wan(small("wan2.2", **SHALLOW)).save_pretrained(tmp_path / "start")
    return f"init_from={tmp_path / 'start'}"


def test_it_trains_resumes_and_keeps_its_architecture(start, tmp_path):
    summary = tune(tmp_path / "whole", start, "steps=4")
    assert summary["after"]["psnr"] > summary["before"]["psnr"]
    tune(tmp_path / "resumed", start, "steps=2")
    for other in ("preset=wan2.1", "preset=tiny-CV", "wan.channels=8"):
        with pytest.raises(ValueError, match="a run with another"):
            tune(tmp_path / "resumed", other, "steps=4")
    tune(tmp_path / "resumed", "steps=4")
    torch.testing.assert_close(tensors(tmp_path / "resumed"), tensors(tmp_path / "whole"), rtol=0, atol=0)
    assert_same_model(*(Tokenizer.from_pretrained(tmp_path / name) for name in ("whole", "resumed/model")))
    for other, words in (("wan.channels=8", r"leave out the wan\.\*"), ("model.channels=8", r"leave out the model")):
        with pytest.raises(ValueError, match=words):
            tune(tmp_path / "other", start, other)


def tune_both_ways(folder, *settings):
    WanNetwork._pass_pixels = 1  # Validation's video and still must make as many calls of each block all the same.
    return [tune(folder / strategy, f"strategy={strategy}", *settings) for strategy in ("ddp", "fsdp")]


def test_two_ranks_tune_the_decoder_alike_under_ddp_and_fsdp(start, tmp_path, launch):
    settings = start, "steps=4", "freeze=encoder", "checkpoint_activations=true", "optimizer.name=adamw"
    write(tmp_path / "val/c.mkv", footage()[::-1, :, :24].copy())
    write(tmp_path / "val/d.png", footage()[3:4])
    settings += (f"val_data={tmp_path / 'val'}", "clips.held_out_frames=13")
    ddp, fsdp = launch(tune_both_ways, tmp_path, *settings, ranks=2).results()[0]
    assert ddp["after"]["psnr"] > ddp["before"]["psnr"]
    assert fsdp["after"]["psnr"] == pytest.approx(ddp["after"]["psnr"], abs=1e-3)
    before, after = (Tokenizer.from_pretrained(tmp_path / name).state_dict() for name in ("start", "fsdp"))
    moved = {key.partition(".")[0] for key in before if not torch.equal(before[key], after[key])}
    assert moved == {"conv2", "decoder"}


def test_muon_moves_the_gains_as_adam_does(model):
    models = [copy.deepcopy(model) for _ in range(2)]
    for each, name in zip(models, ("muon", "adamw"), strict=True):
        optimizer, _ = build_optimizer(each, TokenizerOptimizer(name=name, warmup=0), steps=10)
        each(noise("clip", (1, 3, 5, 16, 16))).video.square().sum().backward()
        optimizer.step()
    muon, adamw = (each.decoder.head for each in models)
    torch.testing.assert_close(muon["0"].gamma, adamw["0"].gamma)
    assert error(muon["2"].weight, adamw["2"].weight) > 1e-3
