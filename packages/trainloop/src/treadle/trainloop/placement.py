"""Gets a model ready for its device, its ranks and its precision."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import nn
from torch.amp.grad_scaler import GradScaler

from treadle.trainloop.batchnorm import serve_on_cpu
from treadle.trainloop.engines import Engine, Replicated
from treadle.trainloop.ranks import Ranks
from treadle.trainloop.step import Phase

Shard = type[nn.Module] | Sequence[type[nn.Module] | nn.Module] | Callable[[nn.Module], bool]
"""The blocks that FSDP gathers one at a time: a class, a sequence of classes or modules, or a test."""


def place(
    model: nn.Module, phases: Sequence[Phase], ranks: Ranks, strategy: str, shard: Shard | None, sync_batchnorm: bool
) -> Engine:
    """Move the model, and replicate or shard it if there are several ranks."""
    if strategy not in ("ddp", "fsdp"):
        raise ValueError(f"strategy is {strategy!r}; choose 'ddp' or 'fsdp'.")
    if shard is not None and strategy != "fsdp":
        raise ValueError("shard= picks the blocks for FSDP, so it needs strategy='fsdp'.")
    blocks = [] if shard is None else _blocks(model, shard)
    _check_phases(model, phases, ranks)
    model.to(ranks.device)
    for phase in phases:
        if phase.optimizer.state:  # Loading puts the state where its parameters now are.
            phase.optimizer.load_state_dict(phase.optimizer.state_dict())
    if ranks.world_size == 1:
        return Engine(model, ranks)
    if sync_batchnorm:
        nn.SyncBatchNorm.convert_sync_batchnorm(model)
    if ranks.device.type == "cpu":
        serve_on_cpu(model)
    if strategy == "ddp":
        return Replicated(model, ranks, phases)
    from treadle.trainloop.sharding import Sharded  # Importing FSDP takes most of a second.

    return Sharded(model, ranks, phases, blocks)


def mixed_precision(
    precision: str, scaler: GradScaler | None, device: torch.device
) -> tuple[torch.dtype | None, GradScaler | None]:
    """The autocast type and the loss scaler, where there is one."""
    if precision not in ("fp32", "bf16", "fp16"):
        raise ValueError(f"precision is {precision!r}; choose 'fp32', 'bf16' or 'fp16'.")
    if scaler is not None and precision != "fp16":
        raise ValueError(f"A scaler is for precision='fp16'; {precision} needs none.")
    if precision == "fp32":
        return None, None
    if precision == "bf16":
        return torch.bfloat16, None
    scaler = scaler or GradScaler(device.type)
    return torch.float16, scaler if scaler.is_enabled() else None


@contextmanager
def deterministic_kernels() -> Iterator[None]:
    """Choose deterministic kernels. An operation that has none raises, unless the user has asked torch only to warn.

    Warning is not the default, because attention then keeps its faster backward pass, which does not repeat.
    """
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    enabled, warn_only = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    benchmark, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
    torch.use_deterministic_algorithms(True, warn_only=enabled and warn_only)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(enabled, warn_only=warn_only)
        torch.backends.cudnn.benchmark = benchmark


def _blocks(model: nn.Module, shard: Shard) -> list[nn.Module]:
    def chosen(module: nn.Module) -> bool:
        if isinstance(shard, type):
            return isinstance(module, shard)
        if isinstance(shard, Sequence | nn.ModuleList | nn.Sequential):
            return any(isinstance(module, each) if isinstance(each, type) else module is each for each in shard)
        return module is shard if isinstance(shard, nn.Module) else shard(module)

    if not (blocks := [module for module in model.modules() if chosen(module)]):
        raise ValueError("shard= matches no module of the model.")
    return blocks


def _check_phases(model: nn.Module, phases: Sequence[Phase], ranks: Ranks) -> None:
    names = [phase.name for phase in phases]
    if not names or len(set(names)) < len(names):
        raise ValueError(f"A run needs at least one phase, each with a name of its own, not {names}.")
    if min(phase.start for phase in phases) > 0:
        raise ValueError("At least one phase must start at step 0.")
    in_model = set(model.parameters())
    for phase in phases:
        own = set(phase.module.parameters())
        if not own <= in_model:
            raise ValueError(f"The module of phase {phase.name!r} is not part of the model, so it would not be saved.")
        optimized = {parameter for group in phase.optimizer.param_groups for parameter in group["params"]}
        # One process can train parameters that are saved through extra=, but nothing would sync them between ranks.
        if not optimized <= own and (ranks.world_size > 1 or len(phases) > 1 or not optimized & own):
            raise ValueError(f"The optimizer of phase {phase.name!r} has parameters outside the module that it trains.")
