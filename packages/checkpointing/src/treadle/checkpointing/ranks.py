"""How the ranks agree on each stage of a save or a load. They use gloo groups of their own, apart from training's."""

import contextlib
import json
import weakref
from collections.abc import Callable, Iterator
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from treadle.checkpointing import errors

_TIMEOUT = timedelta(minutes=30)
# These errors keep their class on the other ranks. Any other error becomes a CheckpointError there.
_SHARED = (errors.DamagedCheckpointError, errors.FolderInUseError, errors.NewerFormatError, errors.UnstorableError)


class RankGroup:
    """The ranks that save or load together, for use by one thread at a time. With no group it is a single process.

    Messages go through rank 0 rather than round a ring. Nobody then waits on a rank that is itself waiting on a
    dead one, so a death fails the call everywhere as soon as its connection closes.
    """

    def __init__(self, group: Any = None) -> None:
        self._group = group
        self.rank: int = 0 if group is None else group.rank()
        self.size: int = 1 if group is None else group.size()

    @contextlib.contextmanager
    def together(self, then: Callable[[list[Any]], Any] = lambda _: None) -> Iterator[SimpleNamespace]:
        """Run a block on every rank, in which each may set `report`. Rank 0 then calls `then` with all the reports.

        Afterwards every rank has its result as `answer`. Reports and answers are JSON values. If the block or `then`
        raises anywhere, every rank raises: the same exception where it happened, and one that quotes it on the others.
        """
        exchange = SimpleNamespace(report=None, answer=None)
        if self._group is None:
            yield exchange
            exchange.answer = then([exchange.report])
            return
        failure: Exception | None = None
        try:
            yield exchange
            mine = {"value": exchange.report}
        except Exception as error:
            failure, mine = error, self._describe(error)
        if self.rank == 0:
            reports = [mine, *(self._receive(peer) for peer in range(1, self.size))]
            outcome = next((report for report in reports if "error" in report), None)
            if outcome is None:
                try:
                    outcome = {"value": then([report["value"] for report in reports])}
                except Exception as error:
                    failure, outcome = error, self._describe(error)
            for peer in range(1, self.size):
                self._send(peer, outcome)
        else:
            self._send(0, mine)
            outcome = self._receive(0)
        if failure is not None:
            raise failure
        if "error" in outcome:
            kind = next((kind for kind in _SHARED if kind.__name__ == outcome["kind"]), errors.CheckpointError)
            raise kind(outcome["error"])
        exchange.answer = outcome["value"]

    def on_first(self, work: Callable[[], Any]) -> Any:
        """Run `work` on rank 0 once all ranks have arrived, and return its result on every rank."""
        with self.together(then=lambda _: work()) as exchange:
            pass
        return exchange.answer

    def _describe(self, error: Exception) -> dict[str, Any]:
        kind = type(error).__name__
        text = str(error) if isinstance(error, (OSError, *_SHARED)) else f"{kind}: {error}"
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


class GlooGroups:
    """A checkpointer's two groups. They are made on first use, since it is often built before the process group is."""

    def __init__(self, *, collective: bool) -> None:
        self._collective = collective
        self._made_for: Callable[[], object] = lambda: None
        self._groups = (RankGroup(), RankGroup())

    def get(self) -> tuple[RankGroup, RankGroup]:
        """Return the group for the caller's thread and the one for the writer's. The first call is collective."""
        if not (self._collective and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
            return RankGroup(), RankGroup()
        if self._made_for() is not dist.group.WORLD:
            caller, writer = (RankGroup(dist.new_group(backend="gloo", timeout=_TIMEOUT)) for _ in range(2))
            self._groups, self._made_for = (caller, writer), weakref.ref(dist.group.WORLD)
        return self._groups
