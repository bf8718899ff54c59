"""Exporting while training goes on."""

import dataclasses
import json
import os
import signal
import subprocess
import sys
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from treadle.checkpointing import ModelCard, atomic_output
from treadle.videotokenizer.export.exporting import DEFAULT_FORMATS, check_replaceable, checked_shape, export
from treadle.videotokenizer.loading import model_folder
from treadle.videotokenizer.loading.weights import is_custom
from treadle.videotokenizer.networks.config import NetworkConfig
from treadle.videotokenizer.networks.latent_stats import LatentStats
from treadle.videotokenizer.tokenizer import Tokenizer

_CHILD = "from treadle.videotokenizer.export.background import main; main()"


class _Export(NamedTuple):
    folder: Path
    child: "subprocess.Popen[bytes]"
    output: Future[tuple[bytes, bytes]]  # The child's stdout and stderr, once it has ended.


class BackgroundExporter:
    """Writes exports in another process, one at a time, while training continues.

    A thread would not do, because tracing patches global state that training uses. The process ignores the signals that
    a job scheduler sends to the whole job, so call `cancel` to end it early.
    """

    def __init__(self) -> None:
        self._running: _Export | None = None

    def submit(
        self,
        config: NetworkConfig,
        weights: Mapping[str, Tensor],
        folder: str | os.PathLike[str],
        *,
        latent_stats: LatentStats | None = None,
        card: ModelCard | None = None,
        formats: Collection[str] = DEFAULT_FORMATS,
        shape: Sequence[int] | None = None,
        dtype: torch.dtype = torch.float32,
        device: str | torch.device = "cpu",
        strict: bool = True,
    ) -> None:
        """Copy the weights and start an export. If the previous export is still running, wait for it first.

        Args:
            config: The model's `Tokenizer.config`.
            weights: The state dict to export.
            folder: A new folder, or an earlier export, which is replaced.
            latent_stats: The latent statistics of these weights, if you have them.
            card: The model card, such as `Tokenizer.card`.
            formats: As in `export`.
            shape: As in `export`.
            dtype: As in `export`.
            device: As in `export`.
            strict: As in `export`.

        Raises:
            OSError: If the previous export failed.
            ValueError: If `config` is that of a custom `Network`, whose code the other process does not have.
        """
        check_built_in(config)
        self.wait()
        folder = Path(folder).expanduser().absolute()
        check_replaceable(folder, formats)
        options = {
            "folder": str(folder),
            "formats": list(formats),
            "shape": checked_shape(config, formats, shape),
            "dtype": str(dtype).removeprefix("torch."),
            "device": str(device),
            "strict": strict,
        }
        model = {
            "architecture": model_folder.architecture_record(config),
            "latent_stats": model_folder.stats_record(latent_stats),
            "card": dataclasses.asdict(card or ModelCard()),
        }
        # The weights go through a pipe, as a temporary file could fill a disk, or outlast a killed job.
        copied = {key: value.detach().to("cpu", copy=True).contiguous() for key, value in weights.items()}
        data = safetensors.torch.save(copied)
        child = _start_child(json.dumps([model, options, len(data)]))
        thread = ThreadPoolExecutor(1)
        self._running = _Export(folder, child, thread.submit(child.communicate, data))
        thread.shutdown(wait=False)

    def wait(self) -> None:
        """Wait until the last export is on disk.

        Raises:
            OSError: If the export failed. Each failure is raised once.
        """
        if (running := self._running) is None:
            return
        errors = running.output.result()[1].decode(errors="replace")
        self.cancel()
        if status := running.child.returncode:
            reason = errors.strip().rpartition("\n")[2] or f"status {status}"
            raise OSError(f"The export to {running.folder} failed: {reason}")

    def cancel(self) -> None:
        """Stop the running export, if there is one, and remove its unfinished files."""
        running, self._running = self._running, None
        if running is None:
            return
        running.child.kill()
        running.output.result()
        if running.child.returncode < 0:
            # Beginning the same output clears what a killed writer left of it.
            with suppress(OSError), atomic_output(running.folder, replace_folder=True):
                pass


def check_built_in(config: NetworkConfig) -> None:
    """Refuse a network that the other process could build only by importing the user's code."""
    if is_custom(config):
        raise ValueError(
            "A custom network cannot be exported in the background. Leave out export.formats, and call export()."
        )


def _start_child(request: str) -> "subprocess.Popen[bytes]":
    # The child is no rank of the job, and leaves the cores to it.
    environment = {**os.environ, "WORLD_SIZE": "1", "OMP_NUM_THREADS": "1"}
    pipes: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT))
    try:  # It inherits the mask.
        return subprocess.Popen([sys.executable, "-P", "-c", _CHILD, request], env=environment, **pipes)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def main() -> None:
    model, options, size = json.loads(sys.argv[1])
    # A loader's worker that was forked meanwhile holds the pipe open, so its end cannot be waited for.
    weights = safetensors.torch.load(sys.stdin.buffer.read(size))
    folder = Path(options["folder"])
    tokenizer = Tokenizer.from_state_dict(
        weights, preset=model_folder.parse_architecture(model["architecture"], folder)
    )
    tokenizer.latent_stats = model_folder.parse_stats(model["latent_stats"], folder)
    tokenizer.card = ModelCard(**model["card"])
    export(tokenizer, **options | {"dtype": getattr(torch, options["dtype"])})
