"""FSDP2: shards the user's model in place, and points the user's optimizers at the shards."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim import Optimizer

from treadle.trainloop.batches import map_tensors
from treadle.trainloop.batchnorm import is_synced
from treadle.trainloop.engines import Caller, Engine, Forward, broadcast, stored_buffers
from treadle.trainloop.ranks import Ranks
from treadle.trainloop.step import Phase


class Sharded(Engine):
    """Each block is gathered for its own forward and backward; all other parameters for the whole step."""

    def __init__(self, model: nn.Module, ranks: Ranks, phases: Sequence[Phase], blocks: Sequence[nn.Module]) -> None:
        super().__init__(model, ranks)
        self._gathered = False
        self.lockstep = bool(blocks) or is_synced(model)
        self._buffers = stored_buffers(model)
        broadcast([*model.parameters(), *model.buffers()])

        names = {parameter: name for name, parameter in model.named_parameters()}
        mesh = init_device_mesh(ranks.device.type, (ranks.world_size,))
        for block in reversed(blocks):  # Children before their parents.
            _shard(block, mesh)
        self._caller = Caller(model)
        self._root = _shard(self._caller, mesh)
        shards = dict(model.named_parameters())
        for optimizer in {phase.optimizer for phase in phases}:
            _rebind(optimizer, lambda parameter: shards[names[parameter]])

        # FSDP takes the first module that it sees called for the root, and a callback might call a block first.
        with torch.no_grad():
            self._caller(lambda: torch.zeros(()))
        self._reshard()

    def backward(self, phase: Phase, forward: Forward, sync: bool) -> None:
        self._root.set_requires_gradient_sync(sync)
        self._caller(forward).backward()

    def freeze_others(self, phase: Phase) -> Sequence[Tensor]:
        # FSDP keeps its own record of what trains. The other phases' gradients are computed, and then dropped.
        return ()

    def share_buffers(self) -> None:
        broadcast(self._buffers())

    def gathered(self) -> AbstractContextManager[None]:
        return self._switched(True)

    def scattered(self) -> AbstractContextManager[None]:
        return self._switched(False)

    @contextmanager
    def _switched(self, gathered: bool) -> Iterator[None]:
        if gathered == self._gathered:
            yield
            return
        enter, leave = (self._root.unshard, self._reshard) if gathered else (self._reshard, self._root.unshard)
        enter()
        self._gathered = gathered
        try:
            yield
        finally:
            self._gathered = not gathered
            leave()

    def _reshard(self) -> None:
        for module in self._caller.modules():
            if isinstance(module, FSDPModule):
                module.reshard()


def _shard(module: nn.Module, mesh: DeviceMesh) -> FSDPModule:
    """Shard what is not sharded yet, and give each such parameter a gradient in every backward pass, if only zeros.

    FSDP sends the gradients that exist, so ranks that used different parameters would send messages of different sizes.
    """
    places = [
        (owner, name)
        for owner in module.modules()
        for name, parameter in owner.named_parameters(recurse=False)
        if not isinstance(parameter, DTensor)
    ]

    @torch.compiler.disable  # type: ignore[untyped-decorator,unused-ignore]
    def after_forward(module: nn.Module, inputs: object, outputs: object) -> tuple[object, list[Tensor]]:
        gathered = [getattr(owner, name) for owner, name in places]
        watched: list[Tensor] = []

        def before_backward(grad: Tensor) -> None:
            for parameter in gathered:
                if parameter.requires_grad and parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)

        def watch(output: object) -> object:
            for tensor in output if isinstance(output, tuple) else [output]:  # A PackedSequence comes whole.
                if isinstance(tensor, Tensor) and tensor.grad_fn is not None:
                    tensor.register_hook(before_backward)
                    watched.append(tensor)
            return output

        map_tensors(watch, outputs)
        return outputs, watched  # FSDP must watch them too, and in torch 2.11 it does not look inside a dataclass.

    module.register_forward_hook(after_forward)  # Ahead of FSDP's own, which puts the shards back.
    sharded = fully_shard(module, mesh=mesh)
    module.register_forward_hook(lambda module, inputs, pair: pair[0])
    return sharded


def _rebind(optimizer: Optimizer, shard_of: Callable[[nn.Parameter], nn.Parameter]) -> None:
    for group in optimizer.param_groups:
        for index, old in enumerate(group["params"]):
            new = group["params"][index] = shard_of(old)
            if old in optimizer.state:
                optimizer.state[new] = {key: _like(value, new) for key, value in optimizer.state.pop(old).items()}


def _like(value: object, parameter: Tensor) -> object:
    if isinstance(value, Tensor) and isinstance(parameter, DTensor) and value.shape == parameter.shape:
        return distribute_tensor(value.to(parameter.device), parameter.device_mesh, parameter.placements)
    return value
