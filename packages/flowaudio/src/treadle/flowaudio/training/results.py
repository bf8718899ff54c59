import dataclasses
import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from treadle.checkpointing import ModelCard, read_checkpoint
from treadle.flowaudio.lora import ADAPTER_FILE, save_adapter, split_adapter
from treadle.flowaudio.model import FlowAudio
from treadle.flowaudio.parts.custom_codec import Codec
from treadle.flowaudio.training.callbacks import SCORES, plain_network
from treadle.flowaudio.training.config import TrainConfig
from treadle.flowaudio.training.data import TrainingData
from treadle.trainloop import Callback, Run, RunFolder

log = logging.getLogger(__name__)


def began_in_first_release(folder: RunFolder[TrainConfig]) -> bool:
    """Return whether version 0.1.0 began this run. It found fewer captions, and the run must go on with just those."""
    if not folder.checkpointer.steps():
        return False
    state = read_checkpoint(folder.path / "checkpoints", entries=["results"]).state["results"]
    return bool(state.get("began_in_first_release", True))


class FlowResults(Callback, stored_as="results"):
    """A callback that writes the config at the start, and at the end the averaged model, any adapter and a summary."""

    draws_random = False

    def __init__(
        self,
        config: TrainConfig,
        folder: RunFolder[TrainConfig],
        data: TrainingData,
        start: ModelCard,
        codec: Codec | None,
        *,
        began_in_first_release: bool,
    ) -> None:
        self._card = start.after(f"Trained on {data.summary(config)}.", resumed=bool(folder.checkpointer.steps()))
        self._codec = codec
        self._validates = len(data.held_out) > 0
        self._config, self._folder, self._skipped = config, folder, data.skipped
        self._record = {
            "data_key": data.key,
            "held_out_key": data.held_out.fingerprint,
            "began_in_first_release": began_in_first_release,
        }
        self._held_out_has_changed = False
        self._losses: dict[str, float] = {}
        self._scores: dict[str, float] = {}  # Of the sounds that were generated for the held-out clips at this step.

    def on_fit_start(self, run: Run) -> None:
        if run.is_main:
            self._folder.write_config(self._config)
            self._card.write_json(self._folder.path)
            if self._held_out_has_changed:
                log.warning("The held-out clips have changed, so losses from step %d on are not comparable.", run.step)

    def on_step_start(self, run: Run) -> None:
        self._scores = {}

    def on_log(self, run: Run, scalars: Mapping[str, float]) -> None:
        self._scores |= {name.removeprefix(SCORES): x for name, x in scalars.items() if name.startswith(SCORES)}

    def on_validation_end(self, run: Run, metrics: Mapping[str, float]) -> None:
        self._losses.setdefault("before", metrics["val/loss"])
        self._losses.update(after=metrics["val/loss"], after_ema=metrics["val_ema/loss"])

    def on_fit_end(self, run: Run) -> None:
        weights = run.full_weights("ema")
        if not run.is_main:
            return
        base, adapter = split_adapter(weights)
        if adapter:
            save_adapter(adapter, base, self._folder.path / ADAPTER_FILE, base_name=_short_name(self._config.init_from))
        model = FlowAudio(self._config.model, network=plain_network(run, weights), codec=self._codec)
        summary = self.summary(run.step)
        scores = {"loss": (summary["after"] or {}).get("loss"), **self._scores}
        model.card = self._card.with_scores(scores, model.network.state_dict())
        model.save_pretrained(self._folder.path / "model", with_parts=False)
        model.card.write_json(self._folder.path)
        self._folder.write_json("summary.json", summary)

    def summary(self, step: int) -> dict[str, Any]:
        """Return the validation loss before training and at the last validation, and what was skipped."""
        before = after = None
        if self._validates and self._losses:
            losses = {when: loss if math.isfinite(loss) else None for when, loss in self._losses.items()}
            before, after = {"loss": losses["before"]}, {"loss": losses["after_ema"], "raw_loss": losses["after"]}
        return {**self._folder.summary(step, before, after), "skipped": list(map(dataclasses.asdict, self._skipped))}

    def state_dict(self) -> dict[str, Any]:
        return {"losses": dict(self._losses), "scores": dict(self._scores), **self._record}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["data_key"] != self._record["data_key"] and not self._config.new_data:
            raise ValueError(
                f"The run in {self._folder.path} was trained on other clips, captions or weights of its sets. "
                "Add new_data=true to go on with these, or choose a new run_dir."
            )
        self._losses, self._scores = dict(state["losses"]), dict(state.get("scores", {}))
        self._held_out_has_changed = state.get("held_out_key") not in (None, self._record["held_out_key"])


def _short_name(source: str | None) -> str:
    """Return a preset or a hub id as it is, and of a path only the last part: an adapter is made to be shared."""
    path = Path(source or "").expanduser()
    return path.name if path.is_absolute() or path.exists() else str(path)
