"""Shapes, causality, bottlenecks and the fast layers."""

import copy
import itertools
import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from tokenizer_fixtures import BOTTLENECKS, TINY, error, narrow, noise, run_one_block, seeded, tiny, with_bottleneck
from torch.testing import assert_close

from treadle.videotokenizer import Architecture, Tokenizer
from treadle.videotokenizer.networks import quantizers
from treadle.videotokenizer.networks.cosmos.wavelets import Haar, InverseHaar


@pytest.mark.parametrize("name", ["tiny-CV4", "tiny-DV"])
def test_any_length_follows_one_rule_and_comes_back(name):
    model = tiny(name)
    step, clip = model.config.temporal_compression, noise("clip", (1, 3, 73, 13, 18))
    whole = model.decode(model.encode(clip))
    for frames in [*range(1, 19), 72]:
        tokens = model.encode(clip[:, :, :frames])
        assert tokens.shape[-3] == 1 + math.ceil((frames - 1) / step)
        assert tokens.shape[1:] == model.config.token_shape(frames, 13, 18)
        pixels = model.decode(tokens, shape=(frames, 13, 18))
        assert pixels.shape == (1, 3, frames, 13, 18)
        # Frames in complete groups are those of the longer clip: the padding shifts nothing.
        complete = frames - (frames - 1) % step
        assert error(pixels[:, :, :complete], whole[:, :, :complete, :13, :18]) < 1e-4


def test_later_frames_leave_earlier_latents_unchanged():
    model, clip = tiny("tiny-CV"), noise("clip", (1, 3, 25, 16, 16))
    edited = clip.clone()
    edited[:, :, 9:] = 0
    before, after = model.encode(clip), model.encode(edited)
    assert torch.equal(before[:, :, :2], after[:, :, :2])
    assert error(after[:, :, 2], before[:, :, 2]) > 0.01


@pytest.mark.parametrize("media", ["video", "image"])
@pytest.mark.parametrize("bottleneck", BOTTLENECKS)
def test_training_pass_agrees_with_coding_and_reaches_every_weight(bottleneck, media, device):
    model = copy.deepcopy(with_bottleneck(bottleneck, media)).to(device)
    for pixels in (noise("clip", (2, 3, 6, 11, 16)).to(device), noise("still", (2, 3, 11, 16)).to(device)):
        result, tokens = model.eval()(pixels), model.encode(pixels)
        assert_close(result.indices if model.config.is_discrete else result.latents, tokens)
        assert_close(model.decode(tokens, shape=pixels.shape), result.video)

        result = model.train()(pixels)
        maps = [field for field in (result.kl, result.quantizer_loss) if field is not None]
        assert [field.shape for field in maps] == [result.latents[:, :1].shape] * (bottleneck in ("vae", "lfq", "vq"))
        model.zero_grad()
        sum(field.mean() for field in [(result.video - pixels).abs(), *maps]).backward()
        assert all(weight.grad is not None and weight.grad.isfinite().all() for weight in model.parameters())
        assert next(model.encoder.parameters()).grad.any()


def test_an_image_model_codes_each_frame_alone():
    model, clip = tiny("tiny-CI"), noise("clip", (2, 3, 3, 16, 24))
    assert error(model.encode(clip), torch.stack([model.encode(frame) for frame in clip.unbind(2)], 2)) < 1e-5


def test_vae_samples_its_posterior_and_reports_its_kl():
    model = copy.deepcopy(with_bottleneck("vae")).train()
    with torch.no_grad():
        model.quant_conv.conv3d.weight.zero_()
        model.quant_conv.conv3d.bias.copy_(torch.tensor([3.0] * 6 + [math.log(0.25)] * 6))
        torch.manual_seed(0)
        result = model(noise("clip", (4, 3, 5, 64, 64)))
    assert result.codes.mean() == pytest.approx(3, abs=0.05)
    assert result.codes.std() == pytest.approx(0.5, abs=0.05)
    kl = torch.distributions.kl_divergence(torch.distributions.Normal(3.0, 0.5), torch.distributions.Normal(0.0, 1.0))
    assert_close(result.kl, torch.full_like(result.kl, 6 * kl))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_codes_and_indices_convert_exactly(dtype, device):
    torch.manual_seed(0)
    cases = [
        (quantizers.FSQ((8, 8, 8, 5, 5, 5)), 64_000),
        (quantizers.FSQ((2, 7, 255, 6)), 2 * 7 * 255 * 6),
        (quantizers.LFQ(14), 2**14),
        (quantizers.VQ(2048, 8), 2048),
    ]
    for quantizer, size in cases:
        quantizer.to(device, dtype)
        indices = torch.arange(size, dtype=torch.int32, device=device)
        assert torch.equal(quantizer.to_indices(quantizer.to_codes(indices).to(dtype)), indices)


@pytest.mark.parametrize("levels", [2, 3, 5, 8])
def test_fsq_uses_every_level_and_no_other(levels):
    indices = quantizers.FSQ((levels,))(torch.linspace(-30, 30, 5001)[:, None]).indices
    assert indices.unique().tolist() == list(range(levels))


def test_residual_fsq_quantizes_what_is_left():
    latents, stage = noise("latents", (500, 2), std=1.5), quantizers.FSQ((8, 5))
    codes, indices = quantizers.ResidualFSQ((8, 5), 4)(latents)
    assert torch.equal(indices[:, 1], stage(latents - stage(latents).codes).indices)
    assert (codes - latents).square().mean() < (stage(latents).codes - latents).square().mean() / 10


def test_lfq_loss_equals_the_sum_over_the_whole_codebook():
    quantizer, latents = quantizers.LFQ(5), noise("latents", (40, 5), std=0.005)
    codes, indices = quantizer(latents)
    book = quantizer.to_codes(torch.arange(32))
    chances = (-torch.cdist(latents.double(), book.double()).square() / 0.01).softmax(1)
    for weight in (None, (torch.arange(40) < 3).float()):
        use = chances[: 40 if weight is None else 3].mean(0)
        entropy = torch.special.entr(chances).sum(1) - torch.special.entr(use).sum()
        expected = 0.25 * (latents - codes).square().mean(1) + 0.1 * entropy
        assert_close(quantizer.loss(latents, indices, weight), expected.float())


def test_vq_picks_the_nearest_entry_and_weights_its_commitment():
    quantizer, latents = quantizers.VQ(50, 3), noise("latents", (200, 3)).requires_grad_()
    codes, indices = quantizer(latents)
    assert torch.equal(indices.long(), torch.cdist(latents, quantizer.embedding.weight).argmin(1))
    quantizer.loss(latents, indices, None).sum().backward()
    assert_close(latents.grad, 0.25 * 2 * (latents - codes).detach() / 3)
    assert_close(quantizer.embedding.weight.grad.sum(0), -4 * latents.grad.sum(0))


@pytest.mark.parametrize("name", TINY)
def test_bfloat16_works(name, device):
    model, pixels = copy.deepcopy(tiny(name)).to(device, torch.bfloat16), noise("clip", (1, 3, 9, 16, 32))
    tokens = tiny(name).encode(pixels)
    own = model.encode(pixels)
    assert (own.shape, own.dtype) == (tokens.shape, torch.int32 if model.config.is_discrete else torch.bfloat16)
    assert error(model(pixels.to(device, torch.bfloat16)).latents, tiny(name)(pixels).latents) < 0.1
    assert error(model.decode(tokens), tiny(name).decode(tokens)) < 0.1


@pytest.mark.parametrize("bottleneck", BOTTLENECKS)
def test_autocast_trains(bottleneck, device):
    model, pixels = copy.deepcopy(with_bottleneck(bottleneck)).to(device).train(), noise("clip", (1, 3, 5, 16, 16))
    with torch.autocast(device.type, torch.bfloat16):
        result = model(pixels.to(device))
    result.video.float().mean().backward()
    assert next(model.encoder.parameters()).grad.isfinite().all()
    assert error(result.latents, model(pixels.to(device)).latents) < 0.1


def test_activation_checkpointing_keeps_less_for_the_same_gradients():
    model, pixels = copy.deepcopy(tiny("tiny-CV4")), noise("clip", (1, 3, 5, 16, 16))
    outcomes = []
    for enabled in (False, True):
        model.checkpoint_activations(enabled)
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x, kept=kept: kept.append(x) or x, lambda x: x):
            loss = model(pixels).video.abs().mean()
        outcomes.append((sum(x.numel() for x in kept), torch.autograd.grad(loss, list(model.parameters()))))
    assert outcomes[1][0] < outcomes[0][0] / 3
    assert_close(outcomes[1][1], outcomes[0][1], rtol=0, atol=0)


@pytest.mark.parametrize(("patch", "video"), list(itertools.product([1, 2, 4, 8], [False, True])))
def test_wavelets_invert_and_start_with_the_mean(patch, video):
    pixels = noise("clip", (2, 3, 1 + patch, 8, 16))
    bands = Haar(patch, video=video)(pixels, True)
    assert_close(InverseHaar(patch, video=video)(bands, True), pixels)
    assert_close(bands[:, 0, :, :, :3].permute(0, 3, 1, 2), F.avg_pool2d(pixels[:, :, 0], patch))


def test_every_accepted_architecture_restores_its_input_shape():
    accepted = 0
    for media, space, time, levels, legacy in itertools.product(
        ["video", "image"], [2, 4, 8], [2, 4, 8], [1, 2, 3, 4], [False, True]
    ):
        if media == "image" and (legacy or time > 2):
            continue
        sizes = {"spatial_compression": space, "temporal_compression": time, "channels_mult": [1] * levels}
        try:
            config = Architecture(media=media, patch_size=2, channels=2, legacy_mode=legacy, **sizes)
        except ValueError:
            continue
        model, accepted = Tokenizer(config), accepted + 1
        shape = (1, 3, 1 + config.frames_per_token, space, 2 * space)
        tokens = model.encode(torch.zeros(shape))
        assert (tokens.shape[2:], model.decode(tokens).shape) == ((2, 1, 2), shape), config
    assert accepted == 11 + 30  # Image and video architectures that meet the constraints, counted from the formulas.


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"bottleneck": "pq"}, "choose from ae, vae"),
        ({"bottleneck": "FSQ"}, "latent_channels=6"),
        ({"spatial_compression": 12}, "power of two"),
        ({"spatial_compression": 32}, "needs 4 levels"),
        ({"temporal_compression": 16}, "cannot exceed"),
        ({"channels": 0}, "channels is 0"),
        ({"num_groups": 5}, "multiple of num_groups"),
        ({"bottleneck": "lfq", "latent_channels": 40}, "24 latent_channels at most"),
    ],
)
def test_an_impossible_architecture_is_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        Architecture(**fields)


@pytest.mark.parametrize(
    ("name", "call", "message"),
    [
        ("tiny-CV", lambda m: m.encode(torch.zeros(1, 9, 16, 16, 3)), r"\(batch, 3, frames"),
        ("tiny-CV", lambda m: m.encode(torch.zeros(1, 3, 9, 16, 16, dtype=torch.uint8)), "127.5"),
        ("tiny-CV", lambda m: m.encode(torch.zeros(1, 3, 0, 16, 16)), "empty"),
        ("tiny-CV", lambda m: m.encode(torch.zeros(1, 3, 16, 16), tile=20), "multiple of 8"),
        ("tiny-CV", lambda m: m.encode_stream([], context_frames=0), "context_frames is 0"),
        ("tiny-CV", lambda m: m.decode(torch.zeros(1, 5, 2, 2, 2)), r"\(batch, 4, frames"),
        ("tiny-CV", lambda m: m.decode(torch.zeros(1, 4, 2, 2, 2), shape=(17, 16, 16)), r"\(3, 2, 2\)"),
        ("tiny-CV", lambda m: m.decode(torch.zeros(1, 4, 2, 2, 2), shape=(9, 8, 16)), r"\(2, 1, 2\)"),
        ("tiny-DV", lambda m: m.decode(torch.zeros(1, 2, 2, 2)), "integer indices"),
        ("tiny-DV", lambda m: m.decode(torch.full((1, 2, 2, 2), 64_000)), "0 to 63999"),
    ],
)
def test_bad_tensors_are_named(name, call, message):
    with pytest.raises(ValueError, match=message):
        call(tiny(name))


def test_indices_stored_in_16_bits_decode():
    indices = torch.tensor([[[[63_999, 40_000]]]])
    assert torch.equal(tiny("tiny-DV").decode(indices.to(torch.uint16)), tiny("tiny-DV").decode(indices))


def test_a_compiled_encoder_is_one_graph_and_streams(monkeypatch):
    run_one_block(monkeypatch)
    plain = seeded(replace(narrow("0.1-CV4x8x8"), channels_mult=(1, 1)))
    model, clip, graphs = copy.deepcopy(plain), noise("clip", (1, 3, 9, 16, 16)), []
    model.compile(backend=lambda graph, inputs: graphs.append(graph) or graph, fullgraph=True, dynamic=False)
    assert error(torch.cat(list(model.encode_stream(clip.split([5, 4], 2))), 2), plain.encode(clip)) < 1e-5
    assert len(graphs) == 2  # The first chunk, and a later one.
    assert list(model.state_dict()) == list(plain.state_dict())


def test_a_norm_trains_after_frozen_layers():
    whole, clip = copy.deepcopy(tiny("tiny-CI")), noise("still", (2, 3, 16, 16))
    partly_frozen = copy.deepcopy(whole)
    partly_frozen.encoder.conv_in.requires_grad_(False)
    for model in (whole, partly_frozen):
        model(clip).video.square().mean().backward()
    found, expected = (model.encoder.down[0].block[0].norm1.weight.grad for model in (partly_frozen, whole))
    assert error(found, expected) < 1e-4
