from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from treadle.trainloop import Callback, Run, RunFolder, StepResult, choose_device
from treadle.videotokenizer.evaluation.metrics import TokenStats
from treadle.videotokenizer.export import BackgroundExporter
from treadle.videotokenizer.export.exporting import checked_shape
from treadle.videotokenizer.loading import model_folder
from treadle.videotokenizer.networks.config import LatentStats
from treadle.videotokenizer.training.config import TrainConfig, architecture_of
from treadle.videotokenizer.training.data import Batch
from treadle.videotokenizer.training.objective import DISCRIMINATOR


class TokenizerResults(Callback, stored_as="results"):
    """Follows validation, and keeps `config.yaml`, `summary.json` and `latent_stats.json` up to date.

    At the end it writes the averaged weights as the model folder `model`.
    """

    draws_random = False

    def __init__(self, config: TrainConfig, folder: RunFolder[TrainConfig]) -> None:
        self._config, self._folder = config, folder
        self._tokens: dict[str, TokenStats] = {}
        self._state: dict[str, Any] = {"before": None, "after": None, "latent_stats": None}

    @property
    def latent_stats(self) -> LatentStats | None:
        """The statistics of the averaged weights' latents at the last validation."""
        return self._state["latent_stats"] and LatentStats(**self._state["latent_stats"])

    def summary(self, step: int) -> dict[str, Any]:
        """Return the scores before training and, with the averaged weights, at the last validation."""
        return self._folder.summary(step, self._state["before"], self._state["after"])

    def on_fit_start(self, run: Run) -> None:
        if run.is_main:
            self._folder.write_config(self._config)

    def on_validation_start(self, run: Run) -> None:
        self._tokens = {"val": TokenStats(), "val_ema": TokenStats()}

    def on_validation_step_end(self, run: Run, batch: Batch, result: StepResult) -> None:
        if batch["error"][0]:
            return
        for prefix, each in (("val", result), ("val_ema", result.variants["ema"])):
            self._tokens[prefix].add_latents(each.outputs.latents)
            if each.outputs.indices is not None:
                self._tokens[prefix].add_indices(each.outputs.indices)

    def on_validation_end(self, run: Run, metrics: Mapping[str, float]) -> None:
        scores, totals = dict(metrics), {prefix: TokenStats() for prefix in self._tokens}
        for tokens in run.ranks.gather(self._tokens):
            for prefix, total in totals.items():
                total.merge(tokens[prefix])
        if not totals["val_ema"].positions:
            return
        if size := architecture_of(self._config).vocabulary_size:
            use = {f"{prefix}/{k}": v for prefix, total in totals.items() for k, v in total.codebook(size).items()}
            scores |= use
            run.log(use)
        averaged = _below("val_ema/", scores)
        after = {name: value for name, value in averaged.items() if "/" not in name}
        self._state["after"] = {**after, "files": _below("psnr/", averaged)}
        if run.step == 0:
            self._state["before"] = self._state["after"]
        self._state["latent_stats"] = dict(zip(("mean", "std"), totals["val_ema"].mean_and_std(), strict=True))
        self._write(run)

    def on_fit_end(self, run: Run) -> None:
        weights = _averaged_weights(run)
        if run.is_main:
            model_folder.write(self._folder.path / "model", architecture_of(self._config), weights, self.latent_stats)
        self._write(run)

    def _write(self, run: Run) -> None:
        if run.is_main:
            self._folder.write_json("summary.json", self.summary(run.step))
            if self._state["latent_stats"]:
                self._folder.write_json("latent_stats.json", self._state["latent_stats"])

    def state_dict(self) -> dict[str, Any]:
        return dict(self._state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._state = dict(state)


def _averaged_weights(run: Run) -> dict[str, torch.Tensor]:
    return {key: value for key, value in run.full_weights("ema").items() if not key.startswith(f"{DISCRIMINATOR}.")}


def _below(prefix: str, scores: Mapping[str, float]) -> dict[str, float]:
    return {name.removeprefix(prefix): value for name, value in sorted(scores.items()) if name.startswith(prefix)}


class ExportCheckpoints(Callback, stored_as="export_checkpoints"):
    """With each checkpoint, exports the averaged weights to `<run_dir>/exports/step_N`, in the background."""

    draws_random = False

    def __init__(self, config: TrainConfig, results: TokenizerResults) -> None:
        # A mistake shows now, not after the first checkpoint.
        checked_shape(architecture_of(config), config.export.formats, config.export.shape)
        try:
            choose_device(config.export.device)
        except ValueError as error:
            raise ValueError(f"export.device cannot be used: {error}") from None
        self._config, self._results, self._exporter = config, results, BackgroundExporter()
        self._step: int | None = None

    def on_checkpoint_start(self, run: Run) -> None:
        weights = _averaged_weights(run)
        self._step, options = run.step, dict(vars(self._config.export))  # Its keys are named as `submit`'s options.
        options["dtype"] = {"fp32": torch.float32, "bf16": torch.bfloat16}[options.pop("precision")]
        if run.is_main:
            model, stats = architecture_of(self._config), self._results.latent_stats
            self._exporter.submit(model, weights, self._folder(run), latent_stats=stats, **options)

    def on_fit_end(self, run: Run) -> None:
        # The last checkpoint may come from a run that was killed before its export was written.
        if self._step != run.step and not run.ranks.broadcast(self._folder(run).is_dir()):
            self.on_checkpoint_start(run)
        self._exporter.wait()

    def teardown(self, run: Run) -> None:
        self._exporter.wait()

    def _folder(self, run: Run) -> Path:
        return Path(self._config.run_dir) / "exports" / f"step_{run.step:09d}"
