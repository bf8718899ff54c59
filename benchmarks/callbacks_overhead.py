"""What the default callbacks cost per step, beside the same work in plain PyTorch and in Lightning.

The work is clipping by norm, an EMA, TensorBoard scalars every 50 steps and a progress display. A loop's cost is the
median, over interleaved rounds, of its step time with that work less its own step time without. A round's step time is
the median over blocks of 50 steps, after one block of warm-up. Then each of Treadle's callbacks is timed alone.
"""

import contextlib
import io
import itertools
import logging
import statistics
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import TQDMProgressBar, WeightAveraging
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from treadle import callbacks
from treadle.checkpointing import Checkpointer
from treadle.trainloop import Trainer

BLOCK, STEPS, DECAY = 50, 151, 0.999
LIMIT = 1e-3  # So low that every step clips, which is the slow case.


class Job:
    """A stack of linear layers, its batches, and the CPU time at which each step began."""

    def __init__(self, layers, width):
        torch.manual_seed(0)
        self.model = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.01)
        self.batches = [torch.randn(4, width)] * STEPS
        self.times = []

    def loss(self, model, batch):
        self.times.append(time.process_time())
        return nn.functional.mse_loss(model(batch), batch)


def default_set(folder):
    return [callbacks.GradClip(LIMIT), callbacks.EMA(DECAY), callbacks.TensorBoard(folder), callbacks.Progress()]


def treadle(job, folder, on, make=default_set, saving=False):
    options = {"callbacks": make(folder) if on else [], "checkpointer": Checkpointer(folder / "c") if saving else None}
    Trainer(job.model, job.optimizer, job.loss, device="cpu", **options).fit(job.batches, steps=STEPS)


def plain_pytorch(job, folder, on):
    average = AveragedModel(job.model, multi_avg_fn=get_ema_multi_avg_fn(DECAY))
    with SummaryWriter(folder) as writer:
        for step, batch in enumerate(tqdm(job.batches) if on else job.batches, 1):
            loss = job.loss(job.model, batch)
            loss.backward()
            if on:
                nn.utils.clip_grad_norm_(job.model.parameters(), LIMIT, foreach=True)
            job.optimizer.step()
            job.optimizer.zero_grad()
            if on:
                average.update_parameters(job.model)
                if step % BLOCK == 0:
                    writer.add_scalar("loss", loss.item(), step)


def with_lightning(job, folder, on):
    class Module(lightning.LightningModule):
        def training_step(self, batch):
            loss = job.loss(self.model, batch)
            if on:
                self.log("loss", loss, prog_bar=True)
            return loss

        def configure_optimizers(self):
            return job.optimizer

    module = Module()
    module.model = job.model
    options = {"logger": False, "enable_progress_bar": False}
    if on:
        extras = [WeightAveraging(use_buffers=False, multi_avg_fn=get_ema_multi_avg_fn(DECAY)), TQDMProgressBar()]
        options = {"logger": TensorBoardLogger(folder), "callbacks": extras, "gradient_clip_val": LIMIT}
    options |= {"enable_checkpointing": False, "enable_model_summary": False}
    lightning.Trainer(accelerator="cpu", max_steps=STEPS, **options).fit(module, iter(job.batches))


def step_us(loop, size, on):
    job, sink = Job(*size), io.StringIO()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(sink), contextlib.redirect_stdout(sink):
        loop(job, Path(folder), on)
    return statistics.median(b - a for a, b in itertools.pairwise(job.times[BLOCK::BLOCK])) / BLOCK * 1e6


def compare(title, loops, size, rounds):
    times = {name: [] for name in loops}
    for _ in range(rounds):
        for name, loop in loops.items():
            times[name].append((step_us(loop, size, False), step_us(loop, size, True)))
    print(f"{title}: {size[0]} layers of width {size[1]}; CPU µs a step")
    for name, pairs in times.items():
        low, cost, high = statistics.quantiles([on - off for off, on in pairs], n=4)
        base = statistics.median(off for off, _ in pairs)
        print(f"  {name:<15} {base:6.0f} without, {cost:+6.0f} with (quartiles {low:+.0f}, {high:+.0f})", flush=True)


ALONE = {
    "GradClip": lambda folder: [callbacks.GradClip(LIMIT)],
    "EMA": lambda folder: [callbacks.EMA(DECAY)],
    "TensorBoard": lambda folder: [callbacks.TensorBoard(folder)],
    "Progress": lambda folder: [callbacks.Progress()],
    "PostHocEMA": lambda folder: [callbacks.PostHocEMA(folder)],
    "NormMonitor": lambda folder: [callbacks.NormMonitor(BLOCK)],
    "Throughput": lambda folder: [callbacks.Throughput()],
    "Watchdog": lambda folder: [callbacks.Watchdog()],
    "SpikeRollback": lambda folder: [callbacks.SpikeRollback()],
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    # Freeing one large block makes glibc keep freed memory. Otherwise it may return the gradients' pages at each step,
    # or not, as the heap happens to lie, and faulting them back in costs more than the callbacks do.
    torch.empty(30 * 2**20, dtype=torch.uint8)
    peers = {"Treadle": treadle, "plain PyTorch": plain_pytorch, "Lightning": with_lightning}
    compare("The default set", peers, (2, 16), rounds=11)
    compare("The default set", peers, (16, 256), rounds=5)
    alone = {name: partial(treadle, make=make, saving=name == "SpikeRollback") for name, make in ALONE.items()}
    compare("Each alone", alone, (2, 16), rounds=7)
