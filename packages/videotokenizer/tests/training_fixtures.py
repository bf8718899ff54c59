"""Small real footage, and runs that take a fraction of a second a step."""

from functools import cache

import numpy as np
import torch

from treadle.checkpointing import read_checkpoint
from treadle.trainloop import Callback
from treadle.videotokenizer.training import TrainConfig, train
from treadle.videotokenizer.video import VideoWriter, probe, sample_clips, to_tensor

SMALL = (
    *("model.channels=8", "model.z_channels=6", "model.latent_channels=6", "clips.crop=16", "clips.frames=5"),
    *("clips.held_out_frames=5", "optimizer.warmup=0", "discriminator.channels=4", "discriminator.layers=2"),
    *("log_every=2", "steps=2", "device=cpu"),
)


@cache
def footage(name="rabbit", frames=24, size=(32, 48)):
    return probe(sample_clips() / f"{name}.mp4").clip(0, frames, size=size)


def clip(name="rabbit", frames=5, size=(32, 48)):
    return to_tensor(footage(name, frames, size))[None]


def write(path, frames):
    with VideoWriter(path, lossless=path.suffix == ".mkv") as writer:
        writer.write(frames)
    return path


def two_videos(folder):
    write(folder / "rabbit.mkv", footage())
    write(folder / "more/city.mp4", footage("city", 16, (40, 24)))
    return folder


def run(data, run_dir, *settings, **options):
    return train(TrainConfig.from_arguments(*SMALL, f"data={data}", f"run_dir={run_dir}", *settings), **options)


def tensors(run_dir):
    """Every tensor of the last checkpoint's weights, average and optimizers."""

    def walk(value, path):
        if isinstance(value, torch.Tensor):
            yield path, value
        elif isinstance(value, dict):
            for key, item in value.items():
                yield from walk(item, f"{path}/{key}")

    state = read_checkpoint(run_dir / "checkpoints").state
    return {
        k: v for entry in state if entry.startswith(("model", "ema", "optim")) for k, v in walk(state[entry], entry)
    }


# As few layers as can be, for tests that do not look at what is learnt.
SHALLOW = ("model={spatial_compression: 4, channels_mult: [1]}", "init=random", "optimizer.name=adamw")


def stills(folder, count, *, seed=0, low=0, high=256, size=(16, 16), suffix=".png"):
    for index in range(count):
        pixels = np.random.default_rng([seed, index]).integers(low, high, (1, *size, 3), dtype=np.uint8)
        write(folder / f"{index}{suffix}", pixels)
    return folder


class PreemptAt(Callback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, run, batch, result):
        if run.step == self.step:
            run.request_stop(unfinished=True)
