import html
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from treadle.callbacks.logs import media_files
from treadle.callbacks.logs.service import Outcome, ServiceLogger
from treadle.callbacks.logs.summaries import valid_text
from treadle.trainloop import Media

_EXIT_CODES = {"finished": 0, "failed": 1, "preempted": 75}
_DEFAULT_SETTINGS = {
    # The client's own 15 seconds would let a kill take away steps that a checkpoint holds, and that never come again.
    "x_transaction_log_flush_interval": 0.2,
    # By default, `fit` would not return for as long as the service is down.
    "finish_timeout": 300.0,
}


class WandB(ServiceLogger, stored_as="wandb"):
    """Logs scalars, every kind of `Media` and the run's settings to Weights & Biases. It needs the extra `wandb`.

    Checkpoints hold the id of the W&B run, so a resumed job logs to the same run. If the script has called
    `wandb.init`, this logs to that run and leaves it open. Charts have the metric "step" as their x-axis, so a scalar
    of that name is logged as "step_".

    Args:
        project: The name of the W&B project.
        config: The run's settings, as a mapping, a dataclass, an `argparse.Namespace` or text.
        strict: Let media that cannot be logged end the run. By default they give a warning.
        **options: Further arguments of `wandb.init`, such as `name`, `entity`, `tags` or `mode`.

    Attributes:
        run_id: The id of the W&B run, on rank 0. It is None until there is a run.
    """

    makes_requests = False

    def __init__(self, project: str, *, config: Any = None, strict: bool = False, **options: Any) -> None:
        super().__init__("wandb", config, strict)
        self._options = {"project": project, **options}
        self._row_step: int | None = None  # The step of the row of history that is being filled.

    def _connect(self) -> None:
        import wandb

        self._is_ours, self._has_warned, self._row_step = wandb.run is None, False, None
        self._remote = wandb.run or self._start_run()
        self._log_to(self._remote.id)
        self._remote.config.update(self._config, allow_val_change=True)
        self._remote.define_metric("step")
        self._remote.define_metric("*", step_metric="step")

    def _start_run(self) -> Any:
        import wandb

        known = wandb.Settings.model_fields  # A name that starts with x_ may leave in any release.
        settings = wandb.Settings(**{name: value for name, value in _DEFAULT_SETTINGS.items() if name in known})
        given = self._options.get("settings") or {}
        settings.update_from_settings(wandb.Settings(**given) if isinstance(given, dict) else given)
        options: dict[str, Any] = self._options | {"settings": settings}
        if self.run_id is None:
            return wandb.init(**options)
        # A run that was forked from another must not be forked again at each resume.
        options = {"id": self.run_id, **options, "resume": "allow", "fork_from": None, "resume_from": None}
        try:
            return wandb.init(**options)
        except wandb.errors.CommError as error:
            self._warn(f"cannot reach its run, and goes on offline. Upload the logs with `wandb sync`. {error}")
            options["mode"] = "offline"
            return wandb.init(**options)

    def write_scalars(self, step: int, scalars: Mapping[str, float]) -> None:
        self._connect_if_needed()
        try:
            self._add_to_row(step, scalars)
        except Exception as error:
            self._warn_of_loss(error)

    def write_media(self, step: int, name: str, media: Media) -> None:
        import wandb

        self._connect_if_needed()
        with ExitStack() as stack:
            if media.kind == "histogram":
                value = wandb.Histogram(np_histogram=media_files.histogram(media))
            elif media.kind == "text":
                text = html.escape(valid_text(str(media.data)))
                value = wandb.Html(f"<pre>{text}</pre>")
            else:
                # Given arrays, the client would need moviepy and soundfile. It copies a file when that is logged.
                path = stack.enter_context(media_files.temporary_file(media, "media"))
                value = {".png": wandb.Image, ".gif": wandb.Video, ".wav": wandb.Audio}[path.suffix](str(path))
            self._add_to_row(step, {name: value})

    def _add_to_row(self, step: int, values: Mapping[str, Any]) -> None:
        if step != self._row_step:
            self.flush()
        row = {"step_" if name == "step" else valid_text(name): value for name, value in values.items()}
        # The client drops a row whose number is below that of the last, as the step is after a kill or a rollback.
        # So the number follows the step only where it can, and the true step is in the row.
        self._remote.log(row | {"step": step}, step=max(step, self._remote.step), commit=False)
        self._row_step = step

    def flush(self) -> None:
        """Hand the row to the client's own process, which stores it, uploads it, and retries if the service is down."""
        if self._row_step is not None:
            self._row_step = None
            try:
                self._remote.log({}, commit=True)
            except Exception as error:
                self._warn_of_loss(error)

    def _between_steps(self) -> None:
        self.flush()

    def _warn_of_loss(self, error: Exception) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._warn(f"is losing logs, as its client has failed. Training goes on. {error!r}")

    def _disconnect(self, outcome: Outcome) -> None:
        self.flush()
        if self._is_ours:
            if outcome == "preempted":
                self._remote.mark_preempting()
            self._remote.finish(exit_code=_EXIT_CODES[outcome])
