import math
from collections.abc import Mapping
from typing import Any

from treadle.flowaudio.lora import save_adapter, split_adapter
from treadle.flowaudio.model import FlowAudio
from treadle.flowaudio.training.callbacks import plain_network
from treadle.flowaudio.training.config import TrainConfig
from treadle.trainloop import Callback, Run, RunFolder


class FlowResults(Callback, stored_as="results"):
    """A callback that writes the config at the start, and at the end the averaged model, any adapter and a summary."""

    draws_random = False

    def __init__(self, config: TrainConfig, folder: RunFolder[TrainConfig], data_key: str) -> None:
        self._config, self._folder = config, folder
        self._data_key = data_key
        self._losses: dict[str, float] = {}

    def on_fit_start(self, run: Run) -> None:
        if run.is_main:
            self._folder.write_config(self._config)

    def on_validation_end(self, run: Run, metrics: Mapping[str, float]) -> None:
        self._losses.setdefault("before", metrics["val/loss"])
        self._losses.update(after=metrics["val/loss"], after_ema=metrics["val_ema/loss"])

    def on_fit_end(self, run: Run) -> None:
        weights = run.full_weights("ema")
        if not run.is_main:
            return
        base, adapter = split_adapter(weights)
        if adapter:
            save_adapter(adapter, base, self._folder.path / "adapter.safetensors")
        model = FlowAudio(self._config.model, network=plain_network(run, weights))
        model.save_pretrained(self._folder.path / "model", with_parts=False)
        self._folder.write_json("summary.json", self.summary(run.step))

    def summary(self, step: int) -> dict[str, Any]:
        """Return the validation loss before training and at the last validation, with averaged and raw weights."""
        losses = {when: loss if math.isfinite(loss) else None for when, loss in self._losses.items()}
        after = {"loss": losses["after_ema"], "raw_loss": losses["after"]}
        return self._folder.summary(step, {"loss": losses["before"]}, after)

    def state_dict(self) -> dict[str, Any]:
        return {"losses": dict(self._losses), "data_key": self._data_key}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["data_key"] != self._data_key and not self._config.new_data:
            raise ValueError(
                f"The run in {self._folder.path} was trained on other clips, captions or weights of its sets. "
                "Add new_data=true to go on with these, or choose a new run_dir."
            )
        self._losses = dict(state["losses"])
