"""Exporting while training goes on."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from treadle.videotokenizer.export.exporting import FORMATS, check_replaceable, checked_shape, export
from treadle.videotokenizer.loading import model_folder
from treadle.videotokenizer.networks.config import LatentStats, NetworkConfig
from treadle.videotokenizer.tokenizer import Tokenizer

_CHILD = "from treadle.videotokenizer.export.background import main; main()"


class BackgroundExporter:
    """Writes exports one at a time in another process, as tracing patches global state that training is using."""

    def __init__(self) -> None:
        self._running: Future[None] | None = None

    def submit(
        self,
        config: NetworkConfig,
        weights: Mapping[str, Tensor],
        folder: str | os.PathLike[str],
        *,
        latent_stats: LatentStats | None = None,
        formats: Collection[str] = FORMATS,
        shape: Sequence[int] | None = None,
        dtype: torch.dtype = torch.float32,
        device: str | torch.device = "cpu",
        strict: bool = True,
    ) -> None:
        """Copy `weights` and start an export, once the one before has ended. The options are those of `export`."""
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
        copied = {key: value.detach().to("cpu", copy=True) for key, value in weights.items()}
        thread = ThreadPoolExecutor(1)
        self._running = thread.submit(_export_in_child, config, copied, latent_stats, options)
        thread.shutdown(wait=False)

    def wait(self) -> None:
        """Return once the last export is on disk. If it failed, raise OSError, once."""
        running, self._running = self._running, None
        if running is not None:
            running.result()


def _export_in_child(
    config: NetworkConfig, weights: dict[str, Tensor], stats: LatentStats | None, options: dict[str, Any]
) -> None:
    # The child is no rank of the job, and leaves the cores to it.
    environment = {**os.environ, "WORLD_SIZE": "1", "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as scratch:
        model_folder.write(scratch, config, weights, stats)
        weights.clear()
        command = [sys.executable, "-P", "-c", _CHILD, scratch, json.dumps(options)]
        child = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
    if child.returncode:
        reason = child.stderr.strip().rpartition("\n")[2] or f"status {child.returncode}"
        raise OSError(f"The export to {options['folder']} failed: {reason}")


def main() -> None:
    options = json.loads(sys.argv[2])
    options["dtype"] = getattr(torch, options["dtype"])
    export(Tokenizer.from_pretrained(sys.argv[1], device="cpu"), **options)
