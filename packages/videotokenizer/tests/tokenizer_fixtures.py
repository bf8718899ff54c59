"""Small models with seeded weights, and the golden outputs of NVIDIA's code."""

import gzip
import json
import warnings
import zlib
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import torch

from treadle.videotokenizer import PRESETS, Tokenizer, cli
from treadle.videotokenizer.networks.cosmos import halves

DATA = Path(__file__).parent / "data"
TINY = [name for name in PRESETS if name.startswith("tiny")]
TINY_VIDEO = [name for name in TINY if PRESETS[name].is_video]
PUBLISHED = [name for name in PRESETS if name not in TINY and not name.startswith("wan")]  # Of Cosmos.
BOTTLENECKS = ["ae", "vae", "fsq", "residual_fsq", "lfq", "vq"]


def noise(name, shape, mean=0.0, std=0.5, salt=""):
    """The uniform noise that the goldens' weights and inputs are made of."""
    generator = np.random.RandomState(zlib.crc32(f"{salt}/{name}".encode()))
    values = generator.uniform(-np.sqrt(3), np.sqrt(3), tuple(shape)) * std + mean
    return torch.tensor(values, dtype=torch.float32)


def manifest(name, folder=DATA / "golden"):
    return json.loads(gzip.decompress((folder / f"{name}.json.gz").read_bytes()))


def weights_of(record, salt=""):
    return {key: noise(key, *entry, salt=salt) for key, entry in record["tensors"].items()}


def constants_of(record):
    return {key: torch.zeros(shape) for key, shape in record["derived"].items()}


@cache
def tiny(name, salt=""):
    """Shared between tests: copy it before changing it."""
    return Tokenizer.from_state_dict(weights_of(manifest(name), salt), preset=name)


@cache
def seeded(config):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return Tokenizer(config).eval()


def narrow(name):
    """A published preset's design at a width of 4, with 2 groups in place of 32."""
    config = PRESETS[name]
    return replace(config, channels=4, z_channels=5, num_res_blocks=1, num_groups=min(config.num_groups, 2))


def with_bottleneck(bottleneck, media="video"):
    config = replace(narrow("CV4x8x8-360p"), media=media, bottleneck=bottleneck, latent_channels=6, codebook_size=64)
    return seeded(config)


def run_one_block(monkeypatch):
    """Tracing takes time by the layer. Of a model of one width, run every kind of stage, but one residual block."""

    def stages(groups):
        for group in groups:
            for name, child in group.named_children():
                if name not in ("block", "block_2"):
                    yield child

    monkeypatch.setattr(halves, "_stages", stages)


def error(found, expected):
    """The largest difference, as a share of the largest value."""
    found, expected = torch.as_tensor(found).detach().cpu(), torch.as_tensor(expected).detach().cpu()
    assert found.shape == expected.shape
    return float((found.double() - expected.double()).abs().max() / expected.double().abs().max())


def assert_same_tokens(found, expected):
    if expected.is_floating_point():
        assert error(found, expected) < 1e-4
    else:
        assert torch.equal(found.cpu(), expected.cpu())


def assert_same_model(found, expected):
    assert found.config == expected.config
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0, check_device=False)


class _Traced(torch.nn.Module):
    def __init__(self, groups):
        super().__init__()
        self.groups = groups

    def forward(self, x):
        return torch.nn.functional.group_norm(x.reshape(1, 4, -1) * 2, self.groups)


def write_archive(path, state, *, groups, nested=True):
    """Real traced TorchScript as NVIDIA's is laid out: a tree of modules, bfloat16, and `group_norm` in its code."""
    root = _Traced(groups)
    for key, value in state.items():
        module, value = root, value.bfloat16() if value.is_floating_point() else value
        if not nested:
            root._buffers[key] = value
            continue
        *parents, leaf = key.split(".")
        for name in parents:
            if name not in module._modules:
                module.add_module(name, torch.nn.Module())
            module = module._modules[name]
        module.register_buffer(leaf, value)
    with warnings.catch_warnings(action="ignore"):
        torch.jit.save(torch.jit.trace(root, torch.zeros(8), check_trace=False), path)


def command(*arguments):
    """Run `videotokenizer` in this process, and return its exit status."""
    return cli.main([str(argument) for argument in arguments])
