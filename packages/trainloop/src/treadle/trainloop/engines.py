"""How forward and backward run: in one process, or under DDP. FSDP is in `sharding`."""

import itertools
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from treadle.trainloop.batchnorm import is_synced
from treadle.trainloop.gathering import full_tensor
from treadle.trainloop.ranks import Ranks
from treadle.trainloop.step import Phase

Forward = Callable[[], Tensor | None]
"""Runs a step on its batch, and returns what to differentiate. None stands for a batch that adds nothing."""

_BROADCAST_BYTES = 2**26


class Engine:
    """One process.

    Attributes:
        lockstep: Whether the model itself communicates, so that a rank with no batch must run it all the same.
    """

    lockstep = False

    def __init__(self, model: nn.Module, ranks: Ranks) -> None:
        self.model, self.ranks = model, ranks

    def backward(self, phase: Phase, forward: Forward, sync: bool) -> None:
        """Run `forward` and add its gradients. With `sync`, all that has been added is averaged over the ranks."""
        if (loss := forward()) is not None:
            torch.autograd.backward(loss)

    def freeze_others(self, phase: Phase) -> Sequence[Tensor]:
        """Spare the backward pass the other phases' parameters. Returns those to unfreeze afterwards."""
        own = {parameter for group in phase.optimizer.param_groups for parameter in group["params"]}
        return [
            each.requires_grad_(False) for each in self.model.parameters() if each.requires_grad and each not in own
        ]

    def share_buffers(self) -> None:
        """Give every rank the buffers of rank 0, which are the ones that a checkpoint holds."""

    def gathered(self) -> AbstractContextManager[None]:
        """A context in which the model can be called outside a step."""
        return nullcontext()

    def scattered(self) -> AbstractContextManager[None]:
        """A context that undoes any `gathered` around it, so that the model's own parameters can be changed."""
        return nullcontext()

    def full_weights(self) -> dict[str, Tensor]:
        """A CPU copy of the model's state dict, with sharded tensors gathered."""
        return {
            key: full_tensor(value).to("cpu", copy=True)
            for key, value in self.model.state_dict().items()
            if isinstance(value, Tensor)
        }


class Caller(nn.Module):
    """What DDP and FSDP wrap. They see a forward pass, and the step still gets the user's own model."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, forward: Forward) -> Tensor:
        if (loss := forward()) is not None:
            return loss
        # The other ranks wait for this one's gradients, so there must be a backward pass. It starts from no elements.
        return next(each for each in self.module.parameters() if each.requires_grad).flatten()[:0].sum()


class Replicated(Engine):
    """DDP, with one reducer per phase."""

    def __init__(self, model: nn.Module, ranks: Ranks, phases: Sequence[Phase]) -> None:
        super().__init__(model, ranks)
        self.lockstep = is_synced(model)
        self._buffers = stored_buffers(model)
        self._phases: dict[str, tuple[list[bool], DistributedDataParallel]] = {}
        broadcast([*model.parameters(), *model.buffers()])
        with warnings.catch_warnings(action="ignore"):
            _SpendWarning.apply(ranks.device)  # type: ignore[no-untyped-call,unused-ignore]

    def backward(self, phase: Phase, forward: Forward, sync: bool) -> None:
        wrapped = self._wrapped(phase)
        with nullcontext() if sync else wrapped.no_sync():
            loss = wrapped(forward)
            try:
                loss.backward()
            except RuntimeError as error:
                if "mark a variable ready only once" in str(error):
                    error.add_note("Under DDP, activation checkpointing needs use_reentrant=False.")
                raise

    def _wrapped(self, phase: Phase) -> DistributedDataParallel:
        # A reducer serves the parameters that trained when it was made, so unfreezing one calls for another.
        trains = [parameter.requires_grad for parameter in phase.module.parameters()]
        if phase.name not in self._phases or self._phases[phase.name][0] != trains:
            self._phases.pop(phase.name, None)
            # Without find_unused_parameters DDP regroups its buckets after its first step. That changes the order
            # of the sums over three or more ranks, so the first step after a resume would round differently.
            wrapped = DistributedDataParallel(Caller(phase.module), find_unused_parameters=True, init_sync=False)
            wrapped.broadcast_buffers = False  # DDP would send them before a step; share_buffers does it after.
            self._phases[phase.name] = trains, wrapped
        return self._phases[phase.name][1]

    def share_buffers(self) -> None:
        broadcast(self._buffers())


class _SpendWarning(torch.autograd.Function):
    """DDP advises, once per process, to turn off `find_unused_parameters`, which our users cannot and must not do.

    It says so from C++, past Python's filters, except inside a call such as this one.
    """

    @staticmethod
    def forward(context: Any, device: torch.device) -> None:
        parameter = nn.Parameter(torch.zeros(1, device=device))
        with torch.enable_grad():
            caller = Caller(nn.ParameterList([parameter]))
            DistributedDataParallel(caller, find_unused_parameters=True, init_sync=False)(parameter.sum)


def stored_buffers(model: nn.Module) -> Callable[[], list[Tensor]]:
    """A function that returns the buffers in the model's state dict. A module may replace its own at any step."""
    keys = set(model.state_dict())
    places = [
        (module, name)
        for prefix, module in model.named_modules()
        for name, _ in module.named_buffers(recurse=False)
        if (f"{prefix}.{name}" if prefix else name) in keys
    ]
    return lambda: list(itertools.starmap(getattr, places))


@torch.no_grad()
def broadcast(tensors: Iterable[Tensor]) -> None:
    """Overwrite the tensors with rank 0's, in few messages."""
    pending: dict[Any, list[Tensor]] = defaultdict(list)
    sizes: dict[Any, int] = defaultdict(int)

    def send(group: list[Tensor]) -> None:
        flat = torch.cat([tensor.flatten() for tensor in group])
        dist.broadcast(flat.view(torch.uint8), 0)
        for tensor, part in zip(group, flat.split([tensor.numel() for tensor in group]), strict=True):
            tensor.copy_(part.view(tensor.shape))

    for tensor in tensors:
        pending[tensor.dtype].append(tensor)
        sizes[tensor.dtype] += tensor.nbytes
        if sizes[tensor.dtype] > _BROADCAST_BYTES:
            del sizes[tensor.dtype]
            send(pending.pop(tensor.dtype))
    for group in pending.values():
        send(group)
