"""Agreement between ranks, on gloo groups of the checkpointer's own, so that it never meets training's collectives."""

from __future__ import annotations

import contextlib
import json
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from treadle.checkpointing import errors
from treadle.checkpointing.errors import CheckpointError

T = TypeVar("T")
_TIMEOUT = timedelta(minutes=30)
_SHARED_ERRORS: dict[str, type[Exception]] = {
    kind.__name__: kind
    for kind in (
        errors.DamagedCheckpointError,
        errors.FolderInUseError,
        errors.NewerFormatError,
        errors.UnstorableError,
    )
}


class Ranks:
    """All ranks, for use by one thread at a time. With no group it is a single process.

    Messages go through rank 0 rather than round a ring. Nobody then waits on a rank that is itself waiting on a
    dead one, so a death fails the call everywhere as soon as its connection closes.
    """

    def __init__(self, group: Any = None) -> None:
        self._group = group
        self.rank: int = 0 if group is None else group.rank()
        self.size: int = 1 if group is None else group.size()

    def agree(self, work: Callable[[], Any], decide: Callable[[list[Any]], T]) -> T:
        """Run `work` on every rank, then `decide` on rank 0 with the results, and return its answer everywhere.

        Results and answers are JSON values. If either step raises anywhere, every rank raises: the same
        exception where it happened, and one that quotes it on the others.
        """
        if self._group is None:
            return decide([work()])
        failure: Exception | None = None
        try:
            mine = {"value": work()}
        except Exception as error:
            failure, mine = error, self._describe(error)
        if self.rank == 0:
            reports = [mine, *(self._receive(peer) for peer in range(1, self.size))]
            verdict = next((report for report in reports if "error" in report), None)
            if verdict is None:
                try:
                    verdict = {"value": decide([report["value"] for report in reports])}
                except Exception as error:
                    failure, verdict = error, self._describe(error)
            for peer in range(1, self.size):
                self._send(peer, verdict)
        else:
            self._send(0, mine)
            verdict = self._receive(0)
        if failure is not None:
            raise failure
        if "error" in verdict:
            raise _SHARED_ERRORS.get(verdict["kind"], CheckpointError)(verdict["error"])
        answer: T = verdict["value"]
        return answer

    def on_all(self, work: Callable[[], None]) -> None:
        self.agree(work, lambda _: None)

    def on_first(self, work: Callable[[], T]) -> T:
        return self.agree(lambda: None, lambda _: work())

    def _describe(self, error: Exception) -> dict[str, Any]:
        kind = type(error).__name__
        text = str(error) if isinstance(error, OSError) or kind in _SHARED_ERRORS else f"{kind}: {error}"
        return {"kind": kind, "error": f"on rank {self.rank}, {text}"}

    def _send(self, peer: int, message: dict[str, Any]) -> None:
        data = torch.frombuffer(bytearray(json.dumps(message).encode()), dtype=torch.uint8)
        with contextlib.suppress(RuntimeError):  # The next receive from that peer reports its death.
            self._group.send([torch.tensor([len(data)], device="cpu")], peer, 0).wait()
            self._group.send([data], peer, 0).wait()

    def _receive(self, peer: int) -> dict[str, Any]:
        length = torch.zeros(1, dtype=torch.int64, device="cpu")
        try:
            self._group.recv([length], peer, 0).wait()
            data = torch.empty(int(length), dtype=torch.uint8, device="cpu")
            self._group.recv([data], peer, 0).wait()
        except RuntimeError:
            return {"kind": "", "error": f"rank {peer} has died or stopped answering"}
        message: dict[str, Any] = json.loads(data.numpy().tobytes())
        return message


class World:
    """Makes the groups on first use, since a checkpointer is often built before the process group is."""

    def __init__(self, *, collective: bool) -> None:
        self._collective = collective
        self._made_for: Callable[[], object] = lambda: None
        self._ranks = (Ranks(), Ranks())

    def ranks(self) -> tuple[Ranks, Ranks]:
        """One `Ranks` for the caller's thread and one for the writer's. The first call is collective."""
        if not (self._collective and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
            return Ranks(), Ranks()
        if self._made_for() is not dist.group.WORLD:
            caller, writer = (Ranks(dist.new_group(backend="gloo", timeout=_TIMEOUT)) for _ in range(2))
            self._ranks, self._made_for = (caller, writer), weakref.ref(dist.group.WORLD)
        return self._ranks
