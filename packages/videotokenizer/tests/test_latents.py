"""Normalising latents, a VAE's posterior, gradients through coding, and writing tokens of one's own."""

import copy
from dataclasses import replace

import pytest
import torch
from tokenizer_fixtures import command, error, noise, seeded, tiny, with_bottleneck

from treadle.videotokenizer import LatentStats, TokenFile, Tokenizer
from treadle.videotokenizer.networks.latent_stats import from_rows
from treadle.videotokenizer.video import probe, to_frames

CLIP = noise("clip", (2, 3, 10, 20, 27))


def with_stats(stats):
    model = copy.deepcopy(tiny("tiny-CV"))
    model.latent_stats = stats
    return model


def test_normalised_latents_are_standard_and_come_back(device):
    latents = tiny("tiny-CV").encode(CLIP).to(device)
    model = with_stats(LatentStats(latents.mean((0, 2, 3, 4)), latents.std((0, 2, 3, 4))))
    normal = model.normalize(latents)
    assert normal.mean((0, 2, 3, 4)).tolist() == pytest.approx([0] * 4, abs=1e-5)
    assert normal.std((0, 2, 3, 4)).tolist() == pytest.approx([1] * 4)
    assert error(model.denormalize(normal), latents) < 1e-6
    assert torch.equal(model.normalize(latents[:, :, 1]), normal[:, :, 1])
    assert torch.equal(model.normalize(latents.bfloat16()), model.normalize(latents.bfloat16().float()).bfloat16())


def test_statistics_by_frame_follow_a_stream_and_are_saved(tmp_path):
    stats = from_rows([[1, 3]] * 4, [[2, 4]] * 4)
    assert (stats.mean[0], stats.std[0]) == (2, pytest.approx(11**0.5))
    with_stats(stats).save_pretrained(tmp_path)
    model, latents = Tokenizer.from_pretrained(tmp_path), torch.full((1, 4, 3, 2, 2), 5.0)
    assert model.latent_stats == stats
    assert model.normalize(latents)[0, 0, :, 0, 0].tolist() == [2, 0.5, 0.5]
    assert model.normalize(latents[:, :, 1:], first_frame=1)[0, 0, :, 0, 0].tolist() == [0.5, 0.5]
    assert model.denormalize(latents[:, :, 0]).unique().tolist() == [11]


def test_a_channel_that_never_varies_is_only_shifted():
    assert LatentStats([2], [0]).normalize(torch.full((1, 1, 1, 1, 1), 3.0)).item() == 1


def test_normalising_does_not_guess():
    model = with_stats(LatentStats([0] * 4, [1] * 4))
    with pytest.raises(ValueError, match="no latent statistics"):
        tiny("tiny-CV").normalize(torch.zeros(1, 4, 1, 1, 1))
    with pytest.raises(ValueError, match="needs a batch axis"):
        model.normalize(torch.zeros(4, 3, 2, 2))
    with pytest.raises(ValueError, match="indices"):
        model.denormalize(torch.zeros(1, 4, 2, 2, dtype=torch.int32))
    with pytest.warns(UserWarning, match="taken as 4 stills"):
        model.normalize(torch.zeros(4, 4, 2, 2))


@pytest.mark.parametrize("clip", [CLIP, CLIP[:, :, 0]], ids=["video", "still"])
def test_the_posterior_is_the_one_that_training_sees(clip):
    model = with_bottleneck("vae")
    posterior = model.posterior(clip)
    assert torch.equal(posterior.mean, model.encode(clip))
    kl = (posterior.mean.square() + posterior.log_variance.exp() - 1 - posterior.log_variance).sum(1, keepdim=True) / 2
    assert error(kl, model(clip).kl) < 1e-5
    generator = torch.Generator().manual_seed(0)
    draws = torch.stack([posterior.sample(generator) for _ in range(200)])
    standard = (draws - posterior.mean) / (posterior.log_variance / 2).exp()
    assert (standard.mean().item(), standard.std().item()) == pytest.approx((0, 1), abs=0.02)
    assert torch.equal(posterior.sample(generator.manual_seed(0)), draws[0])
    assert not draws.requires_grad
    assert model.posterior(clip, grad=True).sample().requires_grad
    with pytest.raises(ValueError, match="Only a VAE"):
        tiny("tiny-CV").posterior(clip)


def test_gradients_through_coding_are_those_of_the_whole_model(device):
    model, clip = copy.deepcopy(tiny("tiny-CV4")).to(device), CLIP.to(device, copy=True).requires_grad_()
    inputs = [clip, *model.parameters()]
    pixels = model.decode(model.encode(clip, grad=True), shape=clip.shape, grad=True)
    found, expected = (torch.autograd.grad(each.square().sum(), inputs) for each in (pixels, model(clip).video))
    assert error(found[0], expected[0]) < 1e-4
    assert error(*(torch.cat([each.flatten() for each in grads[1:]]) for grads in (found, expected))) < 1e-4
    assert not model.encode(clip).requires_grad
    assert not model.decode(model.encode(clip, grad=True)).requires_grad
    with torch.no_grad():
        assert not model.encode(clip, grad=True).requires_grad


@pytest.mark.parametrize("options", [{"window": 9}, {"tile": 16}])
def test_gradients_pass_windows_and_tiles(options):
    model, clip = copy.deepcopy(tiny("tiny-CV")).double().requires_grad_(False), CLIP[:1].double().requires_grad_()

    def loss(clip, **grad):
        return model.decode(model.encode(clip, **options, **grad), shape=clip.shape, **options, **grad).square().sum()

    step = 1e-3 * noise("step", clip.shape).double()
    (gradient,) = torch.autograd.grad(loss(clip, grad=True), clip)
    assert (gradient * step).sum().item() == pytest.approx((loss(clip + step) - loss(clip - step)).item() / 2, rel=1e-2)


def test_a_discrete_model_has_gradients_in_its_decoder_only():
    model = tiny("tiny-DV")
    assert model.decode(model.encode(CLIP), grad=True).requires_grad
    with pytest.raises(ValueError, match="Indices have no gradients"):
        model.encode(CLIP, grad=True)


@pytest.mark.parametrize(
    ("bottleneck", "clip", "options"),
    [
        ("ae", CLIP[:1], {}),
        ("ae", CLIP[:1, :, 0], {"shape": (20, 27)}),
        ("fsq", CLIP[:1], {"shape": CLIP.shape}),
        ("residual_fsq", CLIP[:1], {"shape": CLIP.shape, "window": 9}),
    ],
)
def test_the_command_decodes_tokens_of_ones_own(bottleneck, clip, options, tmp_path):
    model = with_bottleneck(bottleneck)
    model.save_pretrained(tmp_path / "model")
    tokens = model.encode(clip, window=options.get("window"))
    file = TokenFile.write(tmp_path / "own.safetensors", tokens, model, rate=29.97, **options)
    assert TokenFile.open(file.path) == file
    assert command("decode", file.path, "-o", tmp_path / "own.mkv", "--lossless", "--model", tmp_path / "model") == 0
    expected, video = model.decode(tokens, **options)[0], probe(tmp_path / "own.mkv")
    expected = to_frames(expected if expected.ndim == 4 else expected[:, None])
    assert video.clip().shape == expected.shape
    assert abs(video.clip().astype(int) - expected).max() <= 1
    assert video.frames == 1 or float(video.rate) == pytest.approx(29.97, abs=0.1)


def test_tokens_that_could_not_be_decoded_are_not_written(tmp_path):
    model, path = seeded(replace(with_bottleneck("ae").config, latent_channels=2)), tmp_path / "own.safetensors"
    latents = torch.zeros(1, 2, 3, 2, 2)
    cases = {
        r"tokens\[None\]": (latents[0], {}),
        "batch, 2, frames": (latents[:, :1], {}),
        "not all finite": (latents / 0, {}),
        "floating-point": (latents.int(), {}),
        "has tokens of": (latents, {"shape": (17, 16, 16)}),
        "need the shape": (latents, {"window": 9}),
        "frame rate": (latents, {"rate": 0}),
    }
    for words, (tokens, options) in cases.items():
        with pytest.raises(ValueError, match=words):
            TokenFile.write(path, tokens, model, **options)
    assert not path.exists()
    with pytest.raises(ValueError, match="ends in"):
        TokenFile.write(tmp_path / "video.mp4", latents, model)
    model.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="half a model"):
        TokenFile.write(path, latents, Tokenizer.from_pretrained(tmp_path, part="decoder"))
    with pytest.raises(FileExistsError, match="other tensors"):
        TokenFile.write(tmp_path / "model.safetensors", latents, model)
