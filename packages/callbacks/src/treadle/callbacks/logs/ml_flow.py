import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from PIL import Image

from treadle.callbacks.checks import join_names
from treadle.callbacks.logs import media_files
from treadle.callbacks.logs.ml_flow_scalars import Names, ScalarQueue
from treadle.callbacks.logs.service import Outcome, ServiceLogger, own_random_numbers
from treadle.callbacks.logs.summaries import valid_text
from treadle.trainloop import Media

_STATUSES = {"finished": "FINISHED", "failed": "FAILED", "preempted": "KILLED"}
_SEND_EVERY_S = 10.0
_PAUSE_PER_SECOND_OF_SENDING = 20  # So a server that is slow or down takes a twentieth of the time at most.
_MAX_PARAM_LENGTH = 6000  # The client cuts a longer value off, with a warning.
_CLIENT_DEFAULTS = {
    # Left alone, the client retries for minutes, while training and the other ranks wait.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    # Its telemetry draws from Python's global generator on a thread, and so at any moment of training.
    "MLFLOW_DISABLE_TELEMETRY": "true",
}


class MLflow(ServiceLogger, stored_as="mlflow"):
    """Logs scalars as metrics, `Media` as artifacts and settings as params to MLflow. It needs the extra `mlflow`.

    Checkpoints hold the id of the MLflow run, so a resumed job logs to the same run. If the script has called
    `mlflow.start_run`, this logs to that run and leaves it open. Scalars are sent every 10 seconds and before each
    checkpoint, and wait in memory while the server is down.

    Args:
        experiment: The name of the MLflow experiment. It is created if it does not exist.
        config: The run's settings, as a mapping, a dataclass, an `argparse.Namespace` or text. MLflow's params cannot
            change, so a setting that differs on a resume goes into the tag `changed.<name>`, with a warning.
        tracking_uri: The server or the local store. The default is MLflow's own, such as `MLFLOW_TRACKING_URI`.
        strict: Let media that cannot be logged end the run. By default they give a warning.
        **options: Further arguments of `MlflowClient.create_run`, such as `run_name` or `tags`.

    Attributes:
        run_id: The id of the MLflow run, on rank 0. It is None until there is a run.
    """

    makes_requests = False

    def __init__(
        self,
        experiment: str,
        *,
        config: Any = None,
        tracking_uri: str | None = None,
        strict: bool = False,
        **options: Any,
    ) -> None:
        super().__init__("mlflow", config, strict)
        self._experiment, self._tracking_uri, self._options = experiment, tracking_uri, options
        self._media_names = Names()

    def _connect(self) -> None:
        self._scalars, self._is_down, self._send_at = ScalarQueue(), False, 0.0
        with _calling_client():
            import mlflow

            users_run = mlflow.active_run()
            self._is_ours = users_run is None
            if users_run is not None:
                self._log_to(users_run.info.run_id)
            self._client: Any = None
            if self.run_id is None:  # A failure now is likely a wrong address, and had better end the run.
                self._join_run()
        self._send()

    def _join_run(self) -> None:
        """Find or create the remote run, mark it as running, and log the config."""
        import mlflow

        client = mlflow.MlflowClient(self._tracking_uri)
        if not self._is_ours:
            remote = client.get_run(self.run_id)
        elif remote := self._find_run(client, experiment_id := self._experiment_id(client)):
            client.update_run(self.run_id, status="RUNNING")
        else:
            remote = client.create_run(experiment_id, **self._options)
        self._log_to(remote.info.run_id)
        self._log_config(client, remote.data)
        self._client = client

    def _experiment_id(self, client: Any) -> str:
        if (experiment := client.get_experiment_by_name(self._experiment)) is None:
            try:
                return str(client.create_experiment(self._experiment))
            except Exception:  # Another job may have created it just now.
                if (experiment := client.get_experiment_by_name(self._experiment)) is None:
                    raise
        return str(experiment.experiment_id)

    def _find_run(self, client: Any, experiment_id: str) -> Any:
        """Return the run `run_id`, unless it was deleted, or is in another experiment or another store."""
        found = self.run_id and client.search_runs([experiment_id], f"attributes.run_id = '{self.run_id}'")
        return found[0] if found else None

    def _log_config(self, client: Any, stored: Any) -> None:
        from mlflow.entities import Param, RunTag

        names = Names()
        values = {names[name]: value for name, value in _flatten(self._config)}
        new = [Param(name, value) for name, value in values.items() if name not in stored.params]
        changed = [name for name, old in stored.params.items() if values.get(name, old)[:_MAX_PARAM_LENGTH] != old]
        # A setting that has changed back must not keep the tag of its last value.
        tagged = [name for name in values if name in changed or f"changed.{name}" in stored.tags]
        tags = [RunTag(f"changed.{name}", values[name]) for name in tagged]
        client.log_batch(self.run_id, params=new, tags=tags, synchronous=True)
        if changed:
            self._warn(f"keeps the first values of {join_names(changed)}. The new ones are in the tags `changed.*`.")

    def write_scalars(self, step: int, scalars: Mapping[str, float]) -> None:
        self._connect_if_needed()
        self._scalars.add(step, scalars)

    def write_media(self, step: int, name: str, media: Media) -> None:
        self._connect_if_needed()
        if self._is_down:
            raise ConnectionError("The server is down.")
        name = self._media_names[name]
        with media_files.temporary_file(media, f"step_{step:09d}") as path, _calling_client():
            if path.suffix == ".png" and name.isascii():  # Only these can be shown in a chart with a slider.
                with Image.open(path) as image:
                    self._client.log_image(self.run_id, image, key=name, step=step, synchronous=True)
            else:
                self._client.log_artifact(self.run_id, str(path), name)

    def _between_steps(self) -> None:
        if self._scalars and time.monotonic() >= self._send_at:
            self._send()

    def flush(self) -> None:
        if self._is_connected and self._scalars and not self._is_down:
            self._send()

    def _send(self) -> None:
        """Send the scalars that wait, or keep them if the server is down.

        It runs on the training thread. On another, the client's retries would draw training's random numbers.
        """
        began = time.monotonic()
        try:
            with _calling_client():
                if self._client is None:
                    self._join_run()
                self._scalars.send(self._client, str(self.run_id))
            self._is_down = False
        except Exception as error:
            if not self._is_down:
                self._warn(f"cannot reach its run. Training goes on, and the scalars will be sent later. {error}")
            self._is_down = True
        now = time.monotonic()
        self._send_at = now + max(_SEND_EVERY_S, (now - began) * _PAUSE_PER_SECOND_OF_SENDING)

    def _disconnect(self, outcome: Outcome) -> None:
        self._send()
        if self._is_down:
            self._warn(f"has lost {len(self._scalars)} scalars and could not end its run, as the server is still down.")
        elif self._is_ours:
            with _calling_client():
                self._client.set_terminated(self.run_id, _STATUSES[outcome])


def _flatten(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield each setting's dotted name, and its value as text."""
    for name, value in settings.items():
        if isinstance(value, dict) and value:
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, valid_text(str(value))


@contextmanager
def _calling_client() -> Iterator[None]:
    """Give the client its own random numbers, and our defaults for the variables that the user has not set."""
    defaults = {name: value for name, value in _CLIENT_DEFAULTS.items() if name not in os.environ}
    os.environ.update(defaults)
    try:
        with own_random_numbers():
            yield
    finally:
        for name in defaults:
            del os.environ[name]
