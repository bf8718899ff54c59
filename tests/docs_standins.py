"""What the manual's examples take for granted: a user's files and published models, all tiny."""

import dataclasses
import os
import shutil
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from workspace import ROOT

from treadle import videotokenizer
from treadle.flowaudio.model_config import PRESETS, EncoderConfig
from treadle.flowaudio.networks.flow import PRESETS as SHAPES
from treadle.videotokenizer import video
from treadle.videotokenizer.export import export
from treadle.videotokenizer.losses.perceptual import VGG16Features

sys.path += [str(ROOT / "packages/flowaudio/tests"), str(ROOT / "packages/videotokenizer/tests")]
import flowaudio_standins
import flowaudio_train_media
import tokenizer_fixtures

TINY_NETWORKS = {"small_16k": "tiny_v1", "large_44k_v2": "tiny_v2"}
NARROW = dataclasses.replace(videotokenizer.PRESETS["CV8x8x8-720p"], channels=4, num_res_blocks=1)
# The tutorials' slow scripts take a count: of clips to make, or of steps to train.
SHORT_ARGUMENTS = {"make_data.py": ["3"], "train_generator.py": ["2"]}


def short_run(command, arguments):
    """Settings that turn a `train` line into two tiny steps."""
    from_scratch = not any(argument.startswith(("init_from=", "preset=")) for argument in arguments)
    if command == "videotokenizer":
        model = ["model.channels=8", "model.z_channels=6"]
        rest = ["clips.crop=16", "clips.frames=9", "clips.held_out_frames=9", "losses.consistency.weight=0"]
    else:
        model = ["model.width=16", "model.heads=2", "model.joint_blocks=2", "model.fused_blocks=1"]
        if "small_16k" in arguments:  # New weights would get the published parts' widths, not the stand-ins'.
            model += ["model.codec.kind=mel", *(f"model.{role}.kind=small" for role in ("clip", "sync", "text"))]
        rest = ["model.duration_s=1", "sampling.steps=2", "previews.count=0", "inference.every=null"]
    common = ["steps=2", "global_batch=2", "workers=0", "precision=fp32", "compile=null"]
    return [*common, *rest, *(model if from_scratch else [])]


def write_user_files(folder):
    rabbit, city = (video.probe(video.sample_clips() / name) for name in ("rabbit.mp4", "city.mp4"))
    for name, (clip, start) in {"rabbit": (rabbit, 0), "meadow": (rabbit, 40), "city": (city, 0)}.items():
        with video.VideoWriter(folder / f"videos/{name}.mp4", rate=25) as writer:
            writer.write(clip.clip(start, 35, size=(32, 48)))
    bangs = flowaudio_train_media.bursts([0.2, 0.6], 1.0)
    video.add_sound(video.probe(folder / "videos/rabbit.mp4"), folder / "clip.mp4", bangs.numpy(), 16_000)

    captions = {}
    for index in range(3):
        flowaudio_train_media.write_video(folder / f"media/bang{index}.mkv", [0.2 + 0.2 * index], 1.0)
        flowaudio_train_media.write_sound(folder / f"media/tone{index}.wav", flowaudio_train_media.tone(1, 300 + index))
        captions |= {f"bang{index}.mkv": "a bang", f"tone{index}.wav": "a tone"}
    (folder / "media/captions.csv").write_text(
        "".join(f"{a},{b}\n" for a, b in [("file", "caption"), *captions.items()])
    )
    shutil.copytree(ROOT / "examples", folder / "examples")


def write_hub_cache(cache):
    """The published models' files, with tiny stand-in weights, as a download would leave them."""

    def snapshot(repository):
        root, commit = cache / f"models--{repository.replace('/', '--')}", "0" * 40
        (root / "snapshots" / commit).mkdir(parents=True)
        (root / "refs").mkdir()
        (root / "refs/main").write_text(commit)
        return root / "snapshots" / commit

    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        archive = snapshot("nvidia/Cosmos-Tokenize1-CV8x8x8-720p") / "autoencoder.jit"
        state = videotokenizer.Tokenizer(NARROW).state_dict()
        tokenizer_fixtures.write_archive(archive, state, groups=NARROW.num_groups, nested=False)

        vae = videotokenizer.Tokenizer(NARROW)
        vae.latent_stats = videotokenizer.LatentStats([0] * 16, [1] * 16)
        export(vae, snapshot("nvidia/Cosmos-1.0-Diffusion-7B-Text2World") / "vae", formats=["diffusers"])

        sizes = {"channels": 2, "decoder_channels": 2, "num_res_blocks": 1}
        wan = videotokenizer.Tokenizer(dataclasses.replace(videotokenizer.PRESETS["wan2.1"], **sizes))
        wan.latent_stats = vae.latent_stats
        export(wan, snapshot("Wan-AI/Wan2.1-T2V-1.3B-Diffusers") / "vae", formats=["diffusers"])

        save_file(VGG16Features().half().state_dict(), snapshot("timm/vgg16.tv_in1k") / "model.safetensors")

    mmaudio = snapshot("hkchengrex/MMAudio")
    for name in TINY_NETWORKS:
        flowaudio_standins.write_mmaudio_files(mmaudio, name)
    shutil.move(mmaudio / "ext_weights/bigvgan_generator.pt", snapshot("nvidia/bigvgan_v2_44khz_128band_512x"))
    clip = snapshot("apple/DFN5B-CLIP-ViT-H-14-378")
    for file in (mmaudio / "ext_weights/DFN5B-CLIP-ViT-H-14-378").iterdir():
        shutil.move(file, clip)


def enter(folder, cache):
    """Make this process a user's, offline in `folder`."""
    assert "huggingface_hub.constants" not in sys.modules, "It has read its settings already."
    os.chdir(folder)
    sys.path.insert(0, str(folder))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    os.environ.update(HF_HUB_CACHE=str(cache), HF_HUB_OFFLINE="1", PATH=path)
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
    os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", DO_NOT_TRACK="1")
    os.environ.pop("WANDB_SERVICE", None)  # An earlier test's helper process.
    videotokenizer.PRESETS["CV8x8x8-720p"] = NARROW  # An archive has no config, so it must fit a preset.
    # Named by their files, the encoders have their own widths in place of the published ones.
    clip = EncoderConfig("clip", str(next(cache.glob("*CLIP*/snapshots/*"))))
    sync = EncoderConfig("synchformer", str(next(cache.rglob("synchformer_state_dict.pth"))))
    for name, tiny in TINY_NETWORKS.items():
        sizes = {key: getattr(SHAPES[tiny], key) for key in ("width", "heads", "joint_blocks", "fused_blocks")}
        PRESETS[name] = dataclasses.replace(PRESETS[name], **sizes, clip=clip, text=clip, sync=sync)
