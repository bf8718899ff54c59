"""Stand-in weights, models and media for the tests, and the golden outputs that MMAudio's code gave."""

import gzip
import json
import os
import zlib
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
import torch

from treadle.flowaudio import FlowAudio, FlowNetwork, ModelConfig
from treadle.flowaudio.parts.frozen_parts import FrozenParts


def noise(name, shape, mean=0.0, std=1.0):
    """The uniform noise that the goldens were made from: seeded by its name."""
    half_width = np.sqrt(3)
    values = np.random.RandomState(zlib.crc32(b"/" + name.encode())).uniform(-half_width, half_width, tuple(shape))
    return torch.tensor(mean + std * values, dtype=torch.float32)


def _find(file, folder):
    if (path := Path(__file__).parent / "golden" / file).exists():
        return path
    if "TREADLE_REFERENCE" not in os.environ:
        pytest.fail(f"{file} is a full-size reference file. Set TREADLE_REFERENCE to the folder that holds flowaudio/.")
    return Path(os.environ["TREADLE_REFERENCE"], "flowaudio", folder, file)


def manifest(name):
    return json.loads(gzip.decompress(_find(f"{name}.json.gz", "manifests").read_bytes()))


def weights(name):
    return {key: noise(key, *entry) for key, entry in manifest(name)["tensors"].items()}


def golden(name):
    with np.load(_find(f"{name}.npz", "golden")) as file:
        return {key: torch.from_numpy(file[key]) for key in file}


def given(outputs, name):
    """The input called `name` of a golden file."""
    spread = {"mel": {"mean": -2}, "wave": {"std": 0.7}, "frames": {"std": 0.5}}
    return noise(name, outputs[f"{name}_shape"].tolist(), **spread.get(name, {}))


def distance(actual, expected):
    """The largest error, as a share of the largest expected value."""
    assert actual.shape == expected.shape
    return ((actual.detach().cpu() - expected.cpu()).abs().max() / expected.abs().max().cpu()).item()


def small_model(**settings):
    """A model of the parts that need no download, with weights that make every input matter."""
    config = ModelConfig(
        **{"width": 16, "heads": 2, "joint_blocks": 1, "fused_blocks": 1, "duration_s": 2.0} | settings
    )
    parts = FrozenParts.from_config(config)
    shapes = FlowNetwork(parts.network_shape(config)).state_dict()
    state = {key: noise(key, value.shape, std=value[0].numel() ** -0.5 / 2) for key, value in shapes.items()}
    hiss = noise("hiss", (1, 16 * parts.codec.samples_per_latent), std=0.02)
    state["latent_mean"] = parts.codec.encode(hiss).mean.mean(1, keepdim=True)
    state["latent_std"] = torch.full_like(state["latent_mean"], 0.2)
    return FlowAudio(config, network=FlowNetwork.from_state_dict(state, preset=parts.network_shape(config)))


def write_video(path, times_s, *, lit=(), size=(32, 48), last_s=0.04, rotation=0, codec="libx264", sound=None):
    """A dark picture at each of `times_s`, white where the frame's index is in `lit`. `sound` is (start_s, Audio)."""
    tick = Fraction(1, 60_000)
    with av.open(str(path), "w") as output:
        stream = output.add_stream(codec, rate=25, options={"preset": "ultrafast"} if codec == "libx264" else {})
        stream.height, stream.width, stream.pix_fmt = *size, "yuv420p"
        stream.time_base = stream.codec_context.time_base = tick
        if rotation:
            stream.set_display_rotation(rotation)
        if sound:
            start_s, (samples, rate) = sound
            samples = torch.atleast_2d(samples)
            layout = f"{len(samples)}c"
            track = output.add_stream("flac", rate=rate, layout=layout)
            frame = av.AudioFrame.from_ndarray(samples.T.reshape(1, -1).contiguous().numpy(), "flt", layout)
            frame.sample_rate, frame.time_base, frame.pts = rate, Fraction(1, rate), round(start_s * rate)
            output.mux([*track.encode(frame), *track.encode(None)])
        packets = []
        for index, time_s in enumerate(times_s):
            frame = av.VideoFrame.from_ndarray(np.full((*size, 3), 255 if index in lit else 20, np.uint8), "rgb24")
            frame.pts, frame.time_base = round(time_s / tick), tick
            packets += stream.encode(frame)
        packets += stream.encode(None)
        for packet in packets:
            packet.duration = round(last_s / tick)
        output.mux(packets)
    return path


def write_steady_video(path, duration_s, rate=25, **options):
    return write_video(path, np.arange(round(duration_s * rate)) / rate, last_s=1 / rate, **options)


def write_clip_model(folder, *, text_width=28, projection=24):
    """A small random `CLIPModel` in the hub's layout, whose tokenizer knows single letters."""
    from transformers import CLIPConfig, CLIPModel, CLIPTokenizer

    letters = [chr(code) for code in range(33, 127)]
    vocabulary = [*letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    tower = {"intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = {"hidden_size": text_width, "vocab_size": 190, "bos_token_id": 188, "eos_token_id": 189}
    vision = {"hidden_size": 8, "image_size": 378, "patch_size": 63}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = CLIPModel(CLIPConfig(text_config=tower | text, vision_config=tower | vision, projection_dim=projection))
    model.save_pretrained(folder)
    CLIPTokenizer(vocab={token: index for index, token in enumerate(vocabulary)}, merges=[]).save_pretrained(folder)
    return folder


def write_mmaudio_files(root, name="small_16k", *, full_size=False):
    """MMAudio's files under their published names and nesting, holding stand-in weights: tiny unless `full_size`."""
    rate, tiny = "16k" if "16k" in name else "44k", "" if full_size else "tiny_"
    network = name if full_size else "tiny_v1" if rate == "16k" else "tiny_v2"
    vocoder = f"{tiny}vocoder_{rate}"

    def with_constants(model):
        return weights(model) | {key: torch.zeros(shape) for key, shape in manifest(model)["derived"].items()}

    files = {
        f"weights/mmaudio_{name}.pth": lambda: with_constants(network),
        f"ext_weights/v1-{rate[:2]}.pth": lambda: weights(f"{tiny}vae_{rate}"),
        f"ext_weights/{'best_netG' if rate == '16k' else 'bigvgan_generator'}.pt": lambda: {
            "generator": with_constants(vocoder)
        },
        "ext_weights/synchformer_state_dict.pth": lambda: (
            weights(f"{tiny}synchformer") | {"afeat_extractor.unused": torch.zeros(1)}
        ),
    }
    for file, content in files.items():
        (root / file).parent.mkdir(parents=True, exist_ok=True)
        torch.save(content(), root / file)
    widths = {"text_width": 1024, "projection": 1024} if full_size else {}
    write_clip_model(root / "ext_weights/DFN5B-CLIP-ViT-H-14-378", **widths)
    return root
