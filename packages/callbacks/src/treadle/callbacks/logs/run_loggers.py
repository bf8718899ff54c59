from pathlib import Path

from treadle.callbacks.logs.json_lines import JSONLines
from treadle.callbacks.logs.progress import Progress
from treadle.callbacks.logs.tensor_board import TensorBoard
from treadle.callbacks.speed.throughput import Throughput
from treadle.trainloop import Callback
from treadle.trainloop.config import RunConfig


def run_loggers(config: RunConfig) -> list[Callback]:
    """Return the logging callbacks that the `train` commands use, for a training command of your own.

    They are `Throughput`, `TensorBoard`, `JSONLines` and `Progress`.

    Args:
        config: The run's config. The logs go to `tensorboard/` and `metrics.jsonl` in its `run_dir`. TensorBoard also
            records the config, and is `strict` if `config.debug` is set.
    """
    folder = Path(config.run_dir).expanduser()
    return [
        Throughput(),
        TensorBoard(folder / "tensorboard", config=config, strict=config.debug),
        JSONLines(folder / "metrics.jsonl"),
        Progress(),
    ]
