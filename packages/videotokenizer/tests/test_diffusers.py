"""From diffusers' own classes and pipelines, and back into them."""

import json
import random
from contextlib import suppress
from dataclasses import replace

import pytest
import torch
from tokenizer_fixtures import command, error, noise, seeded, tiny, with_bottleneck
from training_fixtures import footage, write

from treadle.videotokenizer import PRESETS, Architecture, LatentStats, Tokenizer
from treadle.videotokenizer.export import export
from treadle.videotokenizer.loading.diffusers import check_exportable

SMALL = Architecture(channels=4, z_channels=4, latent_channels=4)
CLIP = noise("clip", (2, 3, 25, 32, 48))


@pytest.fixture(scope="module")
def diffusers():
    import diffusers

    return diffusers


@pytest.fixture(scope="module")
def published(diffusers, tmp_path_factory):
    """A small VAE in a pipeline's folder, with statistics for each of five latent frames."""
    torch.manual_seed(0)
    vae = diffusers.AutoencoderKLCosmos(
        latent_channels=4,
        encoder_block_out_channels=(4, 8, 8, 8),
        decode_block_out_channels=(8, 8, 8, 8),
        num_layers=1,
        latents_mean=torch.randn(20).tolist(),
        latents_std=(0.5 + torch.rand(20)).tolist(),
    )
    folder = tmp_path_factory.mktemp("pipeline")
    vae.save_pretrained(folder / "vae")
    (folder / "model_index.json").write_text("{}")
    torch.save({"transformer.weight": torch.zeros(1)}, folder / "model.pt")
    return vae.eval(), folder


def test_import_keeps_the_statistics_of_each_frame(published):
    vae, folder = published
    model = Tokenizer.from_pretrained(folder, device="cpu")
    latents = model.encode(CLIP)
    mean, std = (torch.tensor(vae.config[f"latents_{name}"]).view(1, 4, 5, 1, 1)[:, :, :4] for name in ("mean", "std"))
    torch.testing.assert_close(model.normalize(latents), (latents - mean) / std)


def test_statistics_that_do_not_fit_are_left_out(published, tmp_path, caplog):
    published[0].save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"latents_mean": [0] * 7, "latents_std": [1] * 7}))
    assert Tokenizer.from_pretrained(tmp_path).latent_stats is None
    assert "do not fit its 4 channels" in caplog.text


def test_a_tuned_decoder_goes_back_with_the_pipelines_statistics(published, diffusers, tmp_path):
    vae, folder = published
    data, settings = (
        write(tmp_path / "a.mkv", footage()),
        ["clips={crop: 16, frames: 9, held_out_frames: 9}", "steps=2"],
    )
    tuning = [f"init_from={folder}", "freeze=encoder", f"data={data}", f"run_dir={tmp_path / 'run'}", "device=cpu"]
    assert command("train", *tuning, *settings, "optimizer.warmup=0") == 0
    for _ in range(2):  # An earlier export is replaced.
        assert command("export", "--model", tmp_path / "run", "-o", tmp_path / "vae", "--formats", "diffusers") == 0
    tuned, ours = (
        diffusers.AutoencoderKLCosmos.from_pretrained(tmp_path / "vae"),
        Tokenizer.from_pretrained(tmp_path / "run"),
    )
    assert (tuned.config.latents_mean, tuned.config.latents_std) == (vae.config.latents_mean, vae.config.latents_std)
    with torch.no_grad():
        latents = vae.encode(CLIP).latent_dist.mode()
        assert torch.equal(tuned.encode(CLIP).latent_dist.mode(), latents)
        pixels = tuned.decode(latents).sample
        assert error(pixels, ours.decode(latents)) < 1e-4 < error(pixels, vae.decode(latents).sample)


def random_architecture(seed):
    pick = random.Random(seed).choice
    while True:
        try:
            return replace(
                SMALL,
                patch_size=pick([1, 2, 4]),
                spatial_compression=pick([4, 8, 16]),
                temporal_compression=pick([2, 4, 8]),
                channels_mult=tuple(pick([1, 2, 3]) for _ in range(pick([1, 2, 3, 4]))),
                decoder_channels_mult=pick([None, (1, 2), (2, 1, 3), (1, 1, 2, 2)]),
                num_res_blocks=pick([1, 2]),
            )
        except ValueError:
            continue


@pytest.mark.parametrize("seed", range(8))
def test_diffusers_computes_what_was_exported(seed, diffusers, tmp_path):
    model, clip = seeded(random_architecture(seed)), CLIP[:1, :, :17, :16, :32]
    export(model, tmp_path, formats=["diffusers"])
    peer, found = diffusers.AutoencoderKLCosmos.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(found.values())
    assert peer.config.latents_mean is None
    with torch.no_grad():
        latents = peer.encode(clip).latent_dist.mode()
        assert error(latents, model.encode(clip)) < 1e-4
        assert error(peer.decode(latents).sample, model.decode(latents)) < 1e-4
    torch.testing.assert_close(Tokenizer.from_pretrained(tmp_path, device="cpu").state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"media": "image"}, "is for images"),
        ({"bottleneck": "vae"}, "has the bottleneck vae"),
        ({"bottleneck": "lfq", "num_groups": 2}, "has the bottleneck lfq and has num_groups=2"),
        ({"z_channels": 5}, "z_channels=5 but latent_channels=4"),
        ({"temporal_compression": 8, "legacy_mode": True}, "legacy_mode on"),
    ],
)
def test_what_diffusers_cannot_hold_is_refused_with_the_reason(changes, words, tmp_path):
    with pytest.raises(ValueError, match=words):
        export(seeded(replace(SMALL, **changes)), tmp_path / "vae", formats=["diffusers"])
    assert not (tmp_path / "vae").exists()


def test_every_published_continuous_video_model_can_be_exported():
    exportable = []
    for name, config in PRESETS.items():
        with suppress(ValueError):
            check_exportable(config)
            exportable.append(name)
    assert exportable == [name for name in PRESETS if ("CV" in name or "wan" in name) and "tiny" not in name]


def test_an_export_replaces_no_pipelines_own_vae(published, tmp_path):
    with pytest.raises(FileExistsError, match="would delete"):
        export(seeded(SMALL), published[1] / "vae", formats=["diffusers"])
    with pytest.raises(ValueError, match="two folders"):
        export(seeded(SMALL), tmp_path, formats=["diffusers", "folder"])


class AllIsSafe(torch.nn.Module):
    """Cosmos's pipelines need a safety checker. NVIDIA's is gigabytes of gated weights, and plays no part here."""

    dtype, device = torch.float32, torch.device("cpu")

    def check_video_safety(self, frames):
        return frames


@pytest.mark.parametrize("kind", ["Text", "Video"])
def test_it_stands_in_for_the_vae_of_a_cosmos_pipeline(kind, published, diffusers, device):
    vae, folder = published
    torch.manual_seed(0)
    transformer = diffusers.CosmosTransformer3DModel(
        in_channels=4 + (kind == "Video"),
        out_channels=4,
        num_attention_heads=1,
        attention_head_dim=16,
        num_layers=1,
        text_embed_dim=8,
        adaln_lora_dim=4,
        max_size=(8, 8, 8),
        concat_padding_mask=False,  # It would need torchvision.
    )
    pipeline = getattr(diffusers, f"Cosmos{kind}ToWorldPipeline")(
        None, None, transformer.eval(), vae, diffusers.EDMEulerScheduler(sigma_data=0.5), AllIsSafe()
    )
    pipeline.set_progress_bar_config(disable=True)

    def generate():
        options = {"video": (CLIP[:1, :, :9].transpose(1, 2) / 2 + 0.5).clamp(0, 1)} if kind == "Video" else {}
        options |= {"height": 32, "width": 48, "num_frames": 25, "num_inference_steps": 2, "guidance_scale": 1}
        embeds, generator = noise("prompt", (1, 3, 8)).to(device), torch.Generator().manual_seed(0)
        return pipeline.to(device)(prompt_embeds=embeds, generator=generator, output_type="pt", **options).frames

    expected = generate()
    vae.cpu()
    pipeline.vae = Tokenizer.from_pretrained(folder, device="cpu").as_diffusers()
    difference = (generate() - expected).abs()
    # The pipeline rounds to 8 bits for its safety checker.
    assert expected.std() > 0.05
    assert difference.max() < 1.01 / 255
    assert (difference > 0).float().mean() < 0.01


@pytest.mark.parametrize("sliced", [False, True])
def test_the_stand_in_codes_as_the_vae_does_a_few_frames_at_a_time(sliced, published):
    vae, model = published[0], Tokenizer.from_pretrained(published[1], device="cpu")
    ours, passes = model.as_diffusers(), []
    if sliced:
        ours.enable_slicing()
    model.encoder.register_forward_pre_hook(lambda _, inputs: passes.append(inputs[0].shape[:3:2]))
    model.decoder.register_forward_hook(lambda _, __, pixels: passes.append(pixels.shape[:3:2]))
    latents = vae.encode(CLIP).latent_dist.mode().detach()
    assert error(ours.encode(CLIP).latent_dist.sample(), latents) < 1e-4
    assert error(ours.decode(latents, return_dict=False)[0], vae.decode(latents).sample) < 1e-4
    assert max(passes) == (1 if sliced else 2, 9)

    latents.requires_grad_()
    found, expected = (torch.autograd.grad(each.decode(latents).sample.square().sum(), latents) for each in (ours, vae))
    assert error(found[0], expected[0]) < 1e-4
    assert ours.to(torch.bfloat16).decode(latents.detach()).sample.dtype == ours.dtype == torch.bfloat16


def test_the_stand_in_has_a_posterior_and_tiles(caplog):
    model = with_bottleneck("vae")
    ours, clip = model.as_diffusers(), CLIP[:1, :, :10]
    assert "no latent statistics" in caplog.text
    assert error(ours.encode(clip).latent_dist.logvar, model.posterior(clip).log_variance) < 1e-4
    assert error(ours(clip).sample, model.decode(model.encode(clip))) < 1e-4
    with pytest.warns(UserWarning, match="only their size"):
        ours.enable_tiling(None, 16, tile_sample_stride_height=12)
    assert error(ours.encode(clip).latent_dist.mode(), model.encode(clip, tile=16)) < 1e-4
    with pytest.raises(ValueError, match="gives indices"):
        tiny("tiny-DV").as_diffusers()


def test_statistics_by_channel_reach_a_pipeline():
    model = Tokenizer(SMALL)
    model.latent_stats = LatentStats([1, 2, 3, 4], [5, 6, 7, 8])
    config = model.as_diffusers().config
    assert (config.latents_mean, config.latents_std) == ([1, 2, 3, 4], [5, 6, 7, 8])


def test_the_statistics_of_another_encoder_reach_no_pipeline(published):
    model = Tokenizer.from_pretrained(published[1])
    with torch.no_grad():
        next(model.quant_conv.parameters()).mul_(2)
    assert model.as_diffusers().config.latents_mean is None
