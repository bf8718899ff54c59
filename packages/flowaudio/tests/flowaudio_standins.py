"""Stand-in weights and inputs from the manifests, and the golden outputs that MMAudio's code gave for them."""

import gzip
import json
import os
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch


def noise(name, shape, mean=0.0, std=1.0):
    """The uniform noise that the goldens were made from: seeded by its name."""
    half_width = np.sqrt(3)
    draws = np.random.RandomState(zlib.crc32(b"/" + name.encode())).uniform(-half_width, half_width, tuple(shape))
    return torch.tensor(mean + std * draws, dtype=torch.float32)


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
