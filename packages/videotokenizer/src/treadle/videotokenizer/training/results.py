import logging
from collections.abc import Mapping
from typing import Any

import torch

from treadle.checkpointing import read_model_card
from treadle.trainloop import Callback, Run, RunFolder, StepResult
from treadle.videotokenizer.evaluation.metrics import TokenStats
from treadle.videotokenizer.loading import model_folder
from treadle.videotokenizer.loading.sources import card_by_name
from treadle.videotokenizer.networks.latent_stats import LatentStats
from treadle.videotokenizer.tokenizer import Tokenizer
from treadle.videotokenizer.training import latent_stats
from treadle.videotokenizer.training.callbacks import SkippedFiles
from treadle.videotokenizer.training.config import TrainConfig, architecture_of
from treadle.videotokenizer.training.corpus import Corpus
from treadle.videotokenizer.training.data import Batch
from treadle.videotokenizer.training.objective import DISCRIMINATOR

log = logging.getLogger(__name__)


class TokenizerResults(Callback, stored_as="results"):
    """Follows validation, keeps `config.yaml` and `summary.json` up to date, and gives checkpoints latent statistics.

    At the end it writes the averaged weights as the model folder `model`, and their `latent_stats.json`.
    """

    draws_random = False

    def __init__(
        self, config: TrainConfig, folder: RunFolder[TrainConfig], model: Tokenizer, corpus: Corpus, bad: SkippedFiles
    ) -> None:
        self._config, self._folder, self._corpus, self._bad_files = config, folder, corpus, bad
        encoder = (model.get_submodule(child) for child in model.network._halves["encoder"])
        self._encoder_is_frozen = not any(weight.requires_grad for child in encoder for weight in child.parameters())
        self._tokens: dict[str, TokenStats] = {}
        self._state: dict[str, Any] = {"before": None, "after": None}
        self._keep_stats(model.latent_stats if self._encoder_is_frozen else None)
        card, saved = model.card, folder.saved_config()
        if saved:  # A run that release 0.1.0 began has no card.
            card = read_model_card(folder.path, kind=model_folder.KIND, default=card_by_name(saved.init_from))
        self.card = card.after(f"Trained on {corpus.amount}.", resumed=saved is not None)

    @property
    def latent_stats(self) -> LatentStats | None:
        """The statistics of the averaged weights in the latest checkpoint, if it has any."""
        return model_folder.parse_stats(self._state["latent_stats"], self._folder.path)

    def summary(self, step: int) -> dict[str, Any]:
        """Return the scores before training and, with the averaged weights, at the last validation."""
        scores = self._folder.summary(step, self._state["before"], self._state["after"])
        return {**scores, "skipped": self._bad_files.reasons}

    def on_fit_start(self, run: Run) -> None:
        self._check_validation_data(run)
        if run.is_main:
            self._folder.write_config(self._config)
            self.card.write_json(self._folder.path)

    def _check_validation_data(self, run: Run) -> None:
        """Refuse to go on with other validation files, and forget scores that later ones cannot be compared with."""
        now = self._corpus.validation_set.record()
        saved = self._state.get("validation", now)
        if saved["fingerprint"] != now["fingerprint"] and not self._config.new_data:
            raise ValueError(
                f"The run in {self._folder.path} was validated on other files. Add new_data=true to go on with these."
            )
        if saved != now:
            self._state |= {"before": None, "after": None}
            if run.is_main:
                log.warning("The validation frames have changed, so the summary leaves out the earlier scores.")
        self._state["validation"] = now

    def on_validation_start(self, run: Run) -> None:
        self._tokens = {"val": TokenStats(), "val_ema": TokenStats()}

    def on_validation_step_end(self, run: Run, batch: Batch, result: StepResult) -> None:
        if not batch["error"][0] and result.outputs.indices is not None:
            self._tokens["val"].add_indices(result.outputs.indices)
            self._tokens["val_ema"].add_indices(result.variants["ema"].outputs.indices)

    def on_validation_end(self, run: Run, metrics: Mapping[str, float]) -> None:
        scores, totals = dict(metrics), {prefix: TokenStats() for prefix in self._tokens}
        for tokens in run.ranks.gather(self._tokens):
            for prefix, total in totals.items():
                total.merge(tokens[prefix])
        if not _below("val_ema/psnr/", scores):  # No file could be read.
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
        if run.is_main:
            self._folder.write_json("summary.json", self.summary(run.step))

    def on_checkpoint_start(self, run: Run) -> None:
        stats = self.latent_stats if self._encoder_is_frozen else None
        if stats is None and latent_stats.is_due(self._config, run.step):
            stats = self._measure(run, averaged_weights(run))
        self._keep_stats(stats)

    def on_fit_end(self, run: Run) -> None:
        weights = averaged_weights(run)
        stats = self.latent_stats or self._measure(run, weights)  # A callback may have stopped the run at any step.
        if run.is_main:
            card = self.card.with_scores(self._state["after"] or {}, weights)
            model_folder.write(self._folder.path / "model", architecture_of(self._config), weights, stats, card)
            card.write_json(self._folder.path)
            if stats is None:
                (self._folder.path / "latent_stats.json").unlink(missing_ok=True)
            else:
                self._folder.write_json("latent_stats.json", model_folder.stats_record(stats))
            self._folder.write_json("summary.json", self.summary(run.step))

    def _measure(self, run: Run, weights: Mapping[str, torch.Tensor]) -> LatentStats | None:
        copy = Tokenizer.from_state_dict(weights, preset=architecture_of(self._config))
        del copy.decoder  # The device has the training model to hold as well.
        return latent_stats.measure(copy.to(run.device), self._corpus, self._config, run.ranks)

    def _keep_stats(self, stats: LatentStats | None) -> None:
        self._state["latent_stats"] = model_folder.stats_record(stats)
        self._state["frozen_encoder"] = self._encoder_is_frozen

    def state_dict(self) -> dict[str, Any]:
        return dict(self._state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._state = dict(state)


def averaged_weights(run: Run) -> dict[str, torch.Tensor]:
    """Return the tokenizer's averaged weights, without a discriminator's. Every rank must call it."""
    return {key: value for key, value in run.full_weights("ema").items() if not key.startswith(f"{DISCRIMINATOR}.")}


def _below(prefix: str, scores: Mapping[str, float]) -> dict[str, float]:
    return {name.removeprefix(prefix): value for name, value in sorted(scores.items()) if name.startswith(prefix)}
