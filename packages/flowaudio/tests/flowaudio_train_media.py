"""Small real media files, and short runs on them, for the tests of extraction, training and evaluation."""

import json
import math
import resource
from contextlib import contextmanager

import numpy as np
import torch

from treadle.flowaudio import Audio
from treadle.flowaudio.cli import main
from treadle.videotokenizer.video import VideoWriter, add_sound, probe

HALF_SECOND = ["model.duration_s=0.5"]
TINY = [
    *HALF_SECOND,
    *("model.width=16", "model.heads=2", "model.joint_blocks=2", "model.fused_blocks=1", "model.codec.channels=8"),
]
QUICK = [*TINY, "global_batch=4", "optimizer.warmup=0", "sampling.steps=2", "previews.count=0", "inference.every=null"]


def tone(duration_s, hertz=440.0, rate=16_000, level=0.5):
    t = torch.arange(round(duration_s * rate), dtype=torch.float64) / rate
    return level * torch.sin(2 * math.pi * hertz * t).float()


def bursts(times_s, duration_s, rate=16_000, seed=0):
    """Noise that starts at each time and dies away."""
    t = torch.arange(round(duration_s * rate)) / rate
    envelope = sum(((t >= time) * torch.exp(-40 * (t - time).abs()) for time in times_s), torch.zeros_like(t))
    return 0.2 * envelope * torch.randn(len(t), generator=torch.Generator().manual_seed(seed))


def write_sound(path, samples, rate=16_000):
    Audio(samples, rate).save(path)


def write_video(path, flashes_s, duration_s, *, fps=25, sound=True):
    """Black, but for a white frame at each flash, which has a burst of noise."""
    frames = np.zeros((round(duration_s * fps), 32, 32, 3), np.uint8)
    frames[[round(time * fps) for time in flashes_s]] = 255
    silent = path.with_name(f".{path.name}") if sound else path
    with VideoWriter(silent, rate=fps) as writer:
        writer.write(frames)
    if sound:
        add_sound(probe(silent), path, bursts(flashes_s, duration_s).numpy(), 16_000)
        silent.unlink()


def write_media(folder, *, videos=3, sounds=5):
    """Captioned files of half a second."""
    for index in range(videos):
        write_video(folder / f"video{index}.mkv", [0.08 + 0.08 * index], 0.48)
        (folder / f"video{index}.txt").write_text("a bang")
    for index in range(sounds):
        write_sound(folder / f"sound{index}.wav", tone(0.2 + 0.05 * (index % 5), 300 + 50 * index))
        (folder / f"sound{index}.txt").write_text(f"tone number {index}")
    return folder


def write_mmaudio_store(folder, *, with_video=True):
    """Two items of noise, at the published sizes for 16 kHz. Returns the arrays."""
    shapes = {"mean": (2, 250, 20), "std": (2, 250, 20), "text_features": (2, 77, 1024)}
    if with_video:
        shapes |= {"clip_features": (2, 64, 1024), "sync_features": (2, 192, 768)}
    folder.mkdir()
    rng = np.random.default_rng(0)
    arrays = {stem: rng.random(shape, np.float32) for stem, shape in shapes.items()}
    for stem, array in arrays.items():
        array.tofile(folder / f"{stem}.memmap")
    meta = {stem: {"device": "cpu", "shape": shape, "dtype": "torch.float32"} for stem, shape in shapes.items()}
    (folder / "meta.json").write_text(json.dumps({**meta, "shape": [], "_type": "TensorDict"}))
    text_column = "label" if with_video else "caption"
    folder.with_name(f"{folder.name}.tsv").write_text(f'id\t{text_column}\n0012\train\n-x.y\t"a ""b"""\n')
    return arrays


def flowaudio(*arguments):
    """Run the command in this process, and require it to succeed."""
    assert main([str(argument) for argument in arguments]) == 0


def refusal(capsys, *arguments):
    """Run a command that must fail, and return its error line."""
    capsys.readouterr()
    assert main([str(argument) for argument in arguments]) == 1
    [line] = [line for line in capsys.readouterr().err.splitlines() if line.startswith("flowaudio: error: ")]
    return line


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@contextmanager
def disk_full_after(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
