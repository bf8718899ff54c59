"""Wan's VAEs beside diffusers' `AutoencoderKLWan`: its results, its folders, Wan's own files, and its pipelines."""

import json
import os
import random
from pathlib import Path

import pytest
import torch
from tokenizer_fixtures import assert_same_model, command, error, noise
from training_fixtures import footage, write
from wan_fixtures import STATS, VERSIONS, small, vary_gains, wan

from treadle.videotokenizer import PRESETS, Tokenizer, video
from treadle.videotokenizer.export import export
from treadle.videotokenizer.loading.diffusers_wan import diffusers_key
from treadle.videotokenizer.loading.wan import PUBLISHED_STATS

CLIP = noise("clip", (2, 3, 13, 32, 48))
# What the published folders' configs hold beyond diffusers' defaults.
PUBLISHED = {
    "wan2.1": {},
    "wan2.2": {"base_dim": 160, "decoder_base_dim": 256, "z_dim": 48, "is_residual": True, "patch_size": 2}
    | {"in_channels": 12, "out_channels": 12, "scale_factor_spatial": 16},
}
SMALL = {"base_dim": 4, "decoder_base_dim": 6, "z_dim": 4, "latents_mean": STATS.mean, "latents_std": STATS.std}


@pytest.fixture(scope="module")
def diffusers():
    import diffusers

    return diffusers


def peer(diffusers, version, **settings):
    torch.manual_seed(0)
    return vary_gains(diffusers.AutoencoderKLWan(**PUBLISHED[version] | settings))


@pytest.fixture(scope="module", params=VERSIONS)
def published(request, diffusers, tmp_path_factory):
    """A narrow VAE with the published levels and blocks, and a pipeline's folder that holds it."""
    vae, folder = peer(diffusers, request.param, **SMALL), tmp_path_factory.mktemp("pipeline")
    vae.save_pretrained(folder / "vae")
    (folder / "model_index.json").write_text("{}")
    return vae, folder


@torch.no_grad()
def assert_agree(model, vae, clip):
    theirs, ours = vae.encode(clip).latent_dist, model.posterior(clip)
    assert error(model.encode(clip), theirs.mean) < 1e-4
    assert error(ours.log_variance, theirs.logvar) < 1e-4
    assert error(model.decode(theirs.mean).clamp(-1, 1), vae.decode(theirs.mean).sample) < 1e-4


@pytest.mark.parametrize("frames", [1, 5, 13])
def test_it_computes_what_diffusers_does(frames, published, device):
    vae, folder = published
    model = Tokenizer.from_pretrained(folder, device=device)
    assert model.latent_stats == STATS
    assert_agree(model, vae, CLIP[:, :, :frames])


def test_it_has_diffusers_gradients(published):
    vae, model = published[0], Tokenizer.from_pretrained(published[1], device="cpu")
    clip = CLIP[:1, :, :9, :16, :32].clone().requires_grad_()
    ours = torch.autograd.grad(model(clip).video.clamp(-1, 1).square().sum(), [clip, *model.parameters()])
    weights = [vae.get_parameter(diffusers_key(name, model.config)) for name, _ in model.named_parameters()]
    theirs = torch.autograd.grad(vae(clip).sample.square().sum(), [clip, *weights])
    assert error(ours[0], theirs[0]) < 1e-4
    assert error(*(torch.cat([grad.flatten() for grad in grads]) for grads in (ours, theirs))) < 1e-4


@pytest.mark.parity
@pytest.mark.parametrize("version", VERSIONS)
def test_full_size_agrees_with_diffusers(version, diffusers, tmp_path):
    """The clip is large enough for every level but the coarsest to take the tuned kernels."""
    vae = peer(diffusers, version)
    vae.save_pretrained(tmp_path)
    model = Tokenizer.from_pretrained(tmp_path, device="cpu")
    assert model.config == PRESETS[version]
    assert_agree(model, vae, noise("clip", (1, 3, 9, 128, 128)))
    torch.save(model.state_dict(), tmp_path / f"{version.title()}_VAE.pth")
    again = Tokenizer.from_pretrained(tmp_path, device="cpu")
    assert (again.config, again.latent_stats) == (PRESETS[version], PUBLISHED_STATS[version])


@pytest.mark.published
@pytest.mark.parametrize(("version", "repo"), [("wan2.1", "Wan2.1-T2V-1.3B"), ("wan2.2", "Wan2.2-TI2V-5B")])
def test_published_weights(version, repo, diffusers):
    """Needs the hub, or TREADLE_WAN: a folder that holds the repos, with and without "-Diffusers", by their names."""
    source = str(Path(os.environ.get("TREADLE_WAN", "Wan-AI")) / repo)
    model, own = (Tokenizer.from_pretrained(name, device="cpu") for name in (f"{source}-Diffusers", source))
    assert_same_model(own, model)
    assert own.latent_stats == model.latent_stats
    clip = video.to_tensor(video.probe(video.sample_clips() / "rabbit.mp4").clip(0, 9)[:, :208])[None]
    assert_agree(model, diffusers.AutoencoderKLWan.from_pretrained(f"{source}-Diffusers", subfolder="vae"), clip)
    assert 10 * torch.log10(4 / (model.decode(model.encode(clip)) - clip).square().mean()) > 25


def test_our_keys_are_those_that_diffusers_reads_from_wans_own_file(diffusers, tmp_path):
    """diffusers converts only Wan 2.1's file."""
    model = wan(small("wan2.1", num_res_blocks=2))
    torch.save(model.state_dict(), tmp_path / "Wan2.1_VAE.pth")
    peer(diffusers, "wan2.1", **SMALL).save_config(tmp_path)
    vae = diffusers.AutoencoderKLWan.from_single_file(str(tmp_path / "Wan2.1_VAE.pth"), config=str(tmp_path))
    assert_agree(model, vae.eval(), CLIP[:1, :, :5])
    assert PUBLISHED_STATS["wan2.1"].mean == tuple(peer(diffusers, "wan2.1", base_dim=2).config.latents_mean)
    assert PUBLISHED_STATS["wan2.1"].std == tuple(peer(diffusers, "wan2.1", base_dim=2).config.latents_std)


def test_wan_2_2_has_the_keys_of_wans_repository():
    with torch.device("meta"):
        shapes = {key: list(value.shape) for key, value in Tokenizer(PRESETS["wan2.2"]).state_dict().items()}
    expected = {
        "encoder.conv1.weight": [160, 12, 3, 3, 3],
        "encoder.downsamples.0.downsamples.2.resample.1.weight": [160, 160, 3, 3],
        "encoder.downsamples.1.downsamples.0.shortcut.weight": [320, 160, 1, 1, 1],
        "encoder.downsamples.1.downsamples.2.time_conv.weight": [320, 320, 3, 1, 1],
        "encoder.middle.1.norm.gamma": [640, 1, 1],
        "conv1.weight": [96, 96, 1, 1, 1],
        "decoder.upsamples.0.upsamples.3.time_conv.weight": [2048, 1024, 3, 1, 1],
        "decoder.upsamples.3.upsamples.0.residual.0.gamma": [512, 1, 1, 1],
        "decoder.head.2.weight": [12, 256, 3, 3, 3],
    }
    assert {key: shapes[key] for key in expected} == expected


@pytest.mark.parametrize("seed", range(6))
def test_any_architecture_goes_to_diffusers_and_comes_back_from_both_kinds_of_file(seed, diffusers, tmp_path):
    pick = random.Random(seed).choice
    mult, halves_time = pick([((2, 2), (True,)), ((1, 2, 2), (True, False)), ((2, 4, 4), (True, True))])
    settings = {"channels_mult": mult, "halves_time": halves_time, "num_res_blocks": pick([1, 2, 3])}
    model = wan(small(VERSIONS[seed % 2], patch_size=pick([1, 2]), **settings))
    export(model, tmp_path, formats=["diffusers"])
    vae, found = diffusers.AutoencoderKLWan.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(found.values())
    assert (vae.config.latents_mean, vae.config.latents_std) == (list(STATS.mean), list(STATS.std))
    assert_agree(model, vae, CLIP[:1, :, :9, :16, :24])
    assert_same_model(Tokenizer.from_pretrained(tmp_path), model)
    assert_same_model(Tokenizer.from_state_dict(model.state_dict()), model)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"attn_scales": [0.5]}, "attn_scales"),
        ({"in_channels": 4}, "in_channels 4"),
        ({"temperal_downsample": [True]}, "4 levels need 3"),
        ({"base_dim": 2**40}, "from 1 to"),
        ({"dim_mult": 3}, "can be built"),
        ({"base_dim": 8}, "misshapen"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(changes, words, published, tmp_path):
    published[0].save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(json.loads((tmp_path / "config.json").read_text()) | changes))
    with pytest.raises(ValueError, match=words):
        Tokenizer.from_pretrained(tmp_path)


def test_diffusers_weights_without_their_config_are_named(published):
    with pytest.raises(ValueError, match="diffusers' keys"):
        Tokenizer.from_state_dict(published[0].state_dict())


def test_statistics_for_more_channels_are_not_taken_for_frames(diffusers, tmp_path, caplog):
    peer(diffusers, "wan2.1", base_dim=2, z_dim=4).save_pretrained(tmp_path)
    assert Tokenizer.from_pretrained(tmp_path).latent_stats is None
    assert "do not fit its 4 channels" in caplog.text


def test_a_tuned_decoder_goes_back_with_the_pipelines_statistics(published, diffusers, tmp_path):
    vae, folder = published
    data = write(tmp_path / "a.mkv", footage())
    tuning = ["finetune", f"init_from={folder}", "freeze=encoder", f"data={data}", f"run_dir={tmp_path / 'run'}"]
    sizes = ["clips={crop: 16, frames: 9, held_out_frames: 5}", "steps=2", "global_batch=1", "workers=0", "device=cpu"]
    losses = "losses={window_frames: 5, window_step: 4, perceptual: {weight: 0}, gram: {weight: 0}}"
    assert command("train", *tuning, *sizes, losses, "optimizer={warmup: 0, lr: 0.01}", "precision=fp32") == 0
    assert command("export", "--model", tmp_path / "run", "-o", tmp_path / "vae", "--formats", "diffusers") == 0
    tuned = diffusers.AutoencoderKLWan.from_pretrained(tmp_path / "vae")
    assert (tuned.config.latents_mean, tuned.config.latents_std) == (list(STATS.mean), list(STATS.std))
    assert_agree(Tokenizer.from_pretrained(tmp_path / "run"), tuned, CLIP[:1, :, :5])
    with torch.no_grad():
        latents = vae.encode(CLIP[:1, :, :5]).latent_dist.mode()
        assert torch.equal(tuned.encode(CLIP[:1, :, :5]).latent_dist.mode(), latents)
        assert error(tuned.decode(latents).sample, vae.decode(latents).sample) > 1e-3


@pytest.mark.parametrize("kind", ["WanPipeline", "WanVideoToVideoPipeline"])
def test_it_stands_in_for_the_vae_of_a_pipeline(kind, published, diffusers, device):
    vae, folder = published
    torch.manual_seed(0)
    sizes = {"num_attention_heads": 1, "attention_head_dim": 12, "text_dim": 8, "freq_dim": 8, "ffn_dim": 8}
    transformer = diffusers.WanTransformer3DModel(in_channels=4, out_channels=4, num_layers=1, **sizes).eval()

    def generate(vae):
        scheduler = diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True)
        parts = {"tokenizer": None, "text_encoder": None, "transformer": transformer, "scheduler": scheduler}
        pipeline = getattr(diffusers, kind)(vae=vae, **parts).to(device)
        pipeline.set_progress_bar_config(disable=True)
        # The video's last two frames fill no token.
        frames = (CLIP[:1, :, :11, :, :32].transpose(1, 2) / 2 + 0.5).clamp(0, 1)
        options = {"num_frames": 13} if kind == "WanPipeline" else {"video": frames}
        options |= {"height": 32, "width": 32, "num_inference_steps": 3, "guidance_scale": 1, "output_type": "pt"}
        embeds, generator = noise("prompt", (1, 3, 8)).to(device), torch.Generator().manual_seed(0)
        return pipeline(prompt_embeds=embeds, generator=generator, **options).frames

    if kind != "WanPipeline" and vae.config.is_residual:
        pytest.skip("diffusers' pipeline takes every VAE to compress 8 times.")
    expected = generate(vae)
    vae.cpu()
    assert expected.std() > 0.05
    assert error(generate(Tokenizer.from_pretrained(folder, device="cpu").as_diffusers()), expected) < 1e-4


def test_the_stand_in_clamps_as_the_vae_does(published):
    model = Tokenizer.from_pretrained(published[1], device="cpu")
    with torch.no_grad():
        model.decoder.head["2"].bias += 1
    latents = noise("latents", (1, 4, 2, 2, 2)).requires_grad_()
    pixels = model.as_diffusers().decode(latents).sample
    assert model.decode(latents).max() > pixels.max() == 1
    assert torch.autograd.grad(pixels.sum(), latents)[0].any()


def test_the_stand_in_has_what_other_pipelines_ask_of_the_vae(published):
    """Sana's denormalise only for this class, and AnyFlow's call `_encode`."""
    vae, ours = published[0], Tokenizer.from_pretrained(published[1], device="cpu").as_diffusers()
    assert isinstance(ours, type(vae))
    assert error(ours._encode(CLIP[:1, :, :5]), vae._encode(CLIP[:1, :, :5])) < 1e-4
    for name in ("z_dim", "spatial_compression_ratio", "temperal_downsample", "temperal_upsample"):
        assert getattr(ours, name) == getattr(vae, name)
