from pathlib import Path

from treadle.callbacks.logs.json_lines import JSONLines
from treadle.callbacks.logs.progress import Progress
from treadle.callbacks.logs.tensor_board import TensorBoard
from treadle.callbacks.speed.throughput import Throughput
from treadle.trainloop import Callback
from treadle.trainloop.config import RunConfig


def run_loggers(config: RunConfig) -> list[Callback]:
    """Return the callbacks that measure speed, write the logs in `config.run_dir` and show progress."""
    folder = Path(config.run_dir).expanduser()
    return [
        Throughput(),
        TensorBoard(folder / "tensorboard", config=config, strict=config.debug),
        JSONLines(folder / "metrics.jsonl"),
        Progress(),
    ]
