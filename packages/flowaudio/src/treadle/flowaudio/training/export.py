"""The work of `flowaudio export`."""

from pathlib import Path

from treadle.callbacks import PostHocEMA
from treadle.checkpointing import read_run_weights
from treadle.flowaudio.model import FlowAudio
from treadle.flowaudio.training.lora import load_adapter, merge_adapter, merged_weights

SNAPSHOTS = "ema"


def export(source: str, folder: Path, *, ema: bool, sigma_rel: float | None, adapter: Path | None) -> None:
    """Write a model folder, with another average of a run's weights or with an adapter merged in, if asked."""
    model = FlowAudio.from_pretrained(source, ema=ema, device="cpu")
    weights = model.network.state_dict()
    if sigma_rel is not None:
        run = Path(source).expanduser()
        if not (run / SNAPSHOTS).is_dir():
            raise ValueError(f"--sigma-rel needs a run folder with EMA snapshots, and {source} has none.")
        # Snapshots hold only what trains, under the keys of the network in training.
        trained = read_run_weights(run, ema=False)
        assert trained is not None  # Raw weights come from a checkpoint or not at all.
        weights = merged_weights({**trained, **PostHocEMA(run / SNAPSHOTS).synthesize(sigma_rel)})
    update = {} if adapter is None else load_adapter(adapter, weights)
    model.network.load_state_dict(merge_adapter(weights, update))
    model.save_pretrained(folder)
