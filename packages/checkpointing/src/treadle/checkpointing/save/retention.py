import math
from collections.abc import Mapping
from dataclasses import dataclass

from treadle.checkpointing.errors import DamagedCheckpointError, NewerFormatError
from treadle.checkpointing.format.manifest import Manifest
from treadle.checkpointing.format.names import folder_name
from treadle.checkpointing.load.verify import CheckpointReader
from treadle.checkpointing.storage.base import Storage


@dataclass(frozen=True)
class Retention:
    """The rules for keeping checkpoints, as `Checkpointer` documents them. One stays if any rule wants it."""

    last: int | None
    every: int | None = None
    steps: frozenset[int] = frozenset()
    best: int = 0
    metric: str | None = None
    mode: str = "min"

    def is_permanent(self, step: int) -> bool:
        return step in self.steps or (self.every is not None and step % self.every == 0)

    def expired(self, intact: Mapping[int, Manifest], saved: int) -> list[int]:
        """Return the steps among `intact` to delete once step `saved` is durable.

        Later steps are neither counted nor deleted. They belong to an earlier attempt, and one may be damaged
        in a way that only reading it shows, so they must not push out the checkpoint that is known to be good.
        """
        steps = sorted(step for step in intact if step <= saved)
        newest = steps if self.last is None else steps[-self.last :]
        sign = 1 if self.mode == "min" else -1
        scores = ((sign * intact[step].metrics.get(self.metric or "", math.nan), step) for step in steps)
        ranked = sorted(pair for pair in scores if not math.isnan(pair[0]))
        kept = {saved, *newest, *(step for _, step in ranked[: self.best])}
        return [step for step in steps if step not in kept and not self.is_permanent(step)]


class Pruner:
    """Deletes expired checkpoints. One that is damaged or of a newer format is neither counted nor deleted."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self.damaged: set[str] = set()  # The names of the checkpoints in which a load has found damage.
        # Those of the permanent checkpoints. A long run has many, and each read is a request.
        self.manifests: dict[str, Manifest] = {}

    def prune(self, kind: str, saved: int, retention: Retention) -> None:
        if retention.last is None:
            return
        intact = {}
        for step in self._storage.published_steps(kind):
            name = folder_name(kind, step)
            if manifest := self.manifests.get(name) or self._manifest_if_intact(name):
                intact[step] = manifest
                if retention.is_permanent(step):
                    self.manifests[name] = manifest
        for step in retention.expired(intact, saved):
            self._storage.delete(folder_name(kind, step), intact[step].sizes())

    def forget(self, name: str) -> None:
        """Drop what is known of a checkpoint that has been replaced or set aside."""
        self.damaged.discard(name)
        self.manifests.pop(name, None)

    def _manifest_if_intact(self, name: str) -> Manifest | None:
        if name in self.damaged:
            return None
        try:
            checkpoint = CheckpointReader(self._storage, name)
            checkpoint.check_sizes(checkpoint.manifest.sizes())
        except (DamagedCheckpointError, NewerFormatError):
            return None
        return checkpoint.manifest
