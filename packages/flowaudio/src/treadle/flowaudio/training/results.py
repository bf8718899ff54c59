"""What a run leaves in its folder, beside logs and checkpoints."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from treadle.checkpointing import atomic_output
from treadle.flowaudio.model import FlowAudio
from treadle.flowaudio.training.config import TrainConfig
from treadle.flowaudio.training.lora import save_adapter, split_adapter
from treadle.flowaudio.training.sampling import plain_network
from treadle.trainloop import Callback, Run
from treadle.trainloop.config import save_config


class Results(Callback):
    """Writes the config at the start, and at the end the averaged model, any adapter, and `summary.json`.

    Both hooks run while this job holds the folder's lock, so one that is refused changes nothing.
    """

    draws_random = False

    def __init__(self, config: TrainConfig, data_key: str) -> None:
        self._config, self._folder = config, Path(config.run_dir)
        self._data_key = data_key
        self._losses: dict[str, float] = {}

    def on_fit_start(self, run: Run) -> None:
        if run.is_main:
            save_config(self._config, self._folder / "config.yaml")

    def on_validation_end(self, run: Run, metrics: Mapping[str, float]) -> None:
        self._losses.setdefault("before", metrics["val/loss"])
        self._losses.update(after=metrics["val/loss"], after_ema=metrics["val_ema/loss"])

    def on_fit_end(self, run: Run) -> None:
        weights = run.full_weights("ema")
        if not run.is_main:
            return
        if adapter := split_adapter(weights)[1]:
            save_adapter(adapter, self._folder / "adapter.safetensors")
        model = FlowAudio(self._config.model, plain_network(run, weights))
        model.save_pretrained(self._folder / "model", with_parts=False)
        losses = {f"val_loss_{when}": loss if math.isfinite(loss) else None for when, loss in self._losses.items()}
        with atomic_output(self._folder / "summary.json") as partial:
            partial.write_text(json.dumps({"version": 1, "steps": run.step, **losses}, indent=2) + "\n")

    def describe(self, run: Run) -> str:
        """The outcome, for stdout."""
        # A run that is past `steps` writes nothing, so its `model` may be missing or older than its checkpoint.
        past = run.step > self._config.steps
        note = f"The run is already at step {run.step}, past steps={self._config.steps}, so nothing was trained.\n"
        return (note if past else "") + (
            f"Validation loss: {self._losses['before']:.4f} before, {self._losses['after']:.4f} after {run.step} steps "
            f"({self._losses['after_ema']:.4f} with the averaged weights)\n"
            f"Model: {self._folder if past else self._folder / 'model'}\n"
            f"Logs: {self._folder / 'tensorboard'}"
        )

    def state_dict(self) -> dict[str, Any]:
        return {"losses": dict(self._losses), "data_key": self._data_key}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["data_key"] != self._data_key and not self._config.new_data:
            raise ValueError(
                f"The run in {self._folder} was trained on other clips, captions or weights of its sets. "
                "Add new_data=true to go on with these, or choose a new run_dir."
            )
        self._losses = dict(state["losses"])
