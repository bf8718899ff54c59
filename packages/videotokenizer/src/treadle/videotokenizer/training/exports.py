import shutil
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from treadle.checkpointing import CheckpointError, list_steps
from treadle.trainloop import Callback, Run, choose_device
from treadle.videotokenizer.export import BackgroundExporter
from treadle.videotokenizer.export.background import check_built_in
from treadle.videotokenizer.export.exporting import checked_shape
from treadle.videotokenizer.networks.latent_stats import LatentStats
from treadle.videotokenizer.tokenizer import Tokenizer
from treadle.videotokenizer.training.config import TrainConfig, architecture_of
from treadle.videotokenizer.training.results import TokenizerResults, averaged_weights


def check_export_options(config: TrainConfig) -> None:
    """Refuse a mistake in the `export` keys now, and not after the first checkpoint."""
    if not config.export.formats:
        return
    check_built_in(architecture_of(config))
    checked_shape(architecture_of(config), config.export.formats, config.export.shape)
    try:
        choose_device(config.export.device)
    except ValueError as error:
        raise ValueError(f"export.device cannot be used: {error}") from None


def clear_unfinished_exports(config: TrainConfig) -> None:
    """Remove what killed jobs left of their exports. Call it on rank 0, once the run folder is claimed."""
    for leftover in Path(config.run_dir, "exports").glob(".step_*.partial*"):
        shutil.rmtree(leftover, ignore_errors=True)


class ExportCheckpoints(Callback, stored_as="export_checkpoints"):
    """With each checkpoint, exports the averaged weights to `<run_dir>/exports/step_N`, in the background.

    An export starts with the step after its checkpoint. So no save waits for an earlier export or fails with it, and a
    preempted run leaves at once. The next job makes up for the exports that were not written.
    """

    draws_random = False

    def __init__(self, config: TrainConfig, results: TokenizerResults) -> None:
        self._config, self._results, self._exporter = config, results, BackgroundExporter()
        self._waiting: dict[int, tuple[dict[str, Tensor], LatentStats | None]] = {}  # By step, on rank 0.

    def on_fit_start(self, run: Run) -> None:
        if not run.is_main:
            return
        checkpoints = Path(self._config.run_dir) / "checkpoints"
        for step in list_steps(checkpoints)[-2:]:  # One export may have been under way, and one waiting for it.
            if not self._folder(step).is_dir():
                with suppress(CheckpointError):  # A damaged checkpoint gets no export.
                    model = Tokenizer.from_pretrained(checkpoints / self._folder(step).name, device="cpu")
                    self._waiting[step] = model.state_dict(), model.latent_stats

    def on_checkpoint_start(self, run: Run) -> None:
        weights = averaged_weights(run)
        if run.is_main:
            self._waiting[run.step] = weights, self._results.latent_stats

    def on_step_start(self, run: Run) -> None:
        self._submit_waiting()

    def on_fit_end(self, run: Run) -> None:
        self._submit_waiting()
        self._exporter.wait()

    def teardown(self, run: Run) -> None:
        self._exporter.cancel()

    def _submit_waiting(self) -> None:
        for step in list(self._waiting):
            weights, stats = self._waiting.pop(step)
            options = dict(vars(self._config.export))  # Its keys are named as `submit`'s options.
            options["dtype"] = {"fp32": torch.float32, "bf16": torch.bfloat16}[options.pop("precision")]
            model, card = architecture_of(self._config), self._results.card
            self._exporter.submit(model, weights, self._folder(step), latent_stats=stats, card=card, **options)

    def _folder(self, step: int) -> Path:
        return Path(self._config.run_dir) / "exports" / f"step_{step:09d}"
