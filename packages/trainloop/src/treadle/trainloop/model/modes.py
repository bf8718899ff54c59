"""Switching between train and eval mode. Some modules do work then, as an adapter that merges into its base weight."""

import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.dropout import _DropoutNd
from torch.utils._python_dispatch import TorchDispatchMode

from treadle.trainloop.distributed.tensors import is_dtensor, local_shard
from treadle.trainloop.model.trainable import join_names

Modes = Mapping[nn.Module, bool]  # Each module's `training`, parents first.


def modes_of(model: nn.Module) -> Modes:
    return {module: module.training for module in model.modules()}


def set_modes(modes: Modes) -> None:
    """Give each module its mode. A parent passes its own on, so each child comes later and has the last word."""
    for module, training in modes.items():
        if module.training != training:
            module.train(training)


def acts_on_switch(module: nn.Module) -> bool:
    """Tell whether a module may do more in `train` or `eval` than set its mode."""
    return type(module).train is not nn.Module.train or type(module).eval is not nn.Module.eval


@contextmanager
def switched(model: nn.Module, switch: Callable[[], object]) -> Iterator[None]:
    """Call `switch`, such as `model.eval`. Afterwards each module has its mode again, and each weight its very bits.

    Switching back is not enough: adding an adapter to a weight and subtracting it again rounds twice.
    """
    modes = modes_of(model)
    with ExitStack() as leave:
        undo_writes = leave.enter_context(ExitStack())
        leave.callback(set_modes, modes)
        with _noting_writes(model, undo_writes) if any(map(acts_on_switch, modes)) else nullcontext():
            switch()
        yield


@contextmanager
def _noting_writes(model: nn.Module, undo: ExitStack) -> Iterator[None]:
    """Add to `undo` what puts back the tensors that are written to, and the parameters that get other `data`."""
    before = [(each, each.data) for each in model.parameters() if not (is_dtensor(each) or nn.parameter.is_lazy(each))]
    with _CopyBeforeWrite(undo):
        yield
    for parameter, data in before:
        if parameter.data_ptr() != data.data_ptr():
            undo.callback(setattr, parameter, "data", data)


class _CopyBeforeWrite(TorchDispatchMode):
    """Sees each operation in place, also one on `.data`, so only what changes is copied and not the whole model."""

    def __init__(self, undo: ExitStack) -> None:
        super().__init__()  # type: ignore[no-untyped-call,unused-ignore]
        self._undo = undo

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if arguments and isinstance(arguments[0], Tensor) and torch.Tag.inplace_view not in operation.tags:
            alias = operation._schema.arguments[0].alias_info
            if alias is not None and alias.is_write:
                target = local_shard(arguments[0].data)
                self._undo.callback(target.copy_, target.to("cpu", copy=True))
        return operation(*arguments, **(options or {}))


def start_training(model: nn.Module) -> None:
    """Call `train` if the model itself is in eval mode. Otherwise a submodule that is in eval mode stays so.

    The exception is a pretrained model that peft has wrapped, which is in eval mode only because it was loaded so.
    """
    if not model.training:
        model.train()
    for wrapper in model.modules():
        is_peft = hasattr(type(wrapper), "get_base_model") and hasattr(wrapper, "peft_config")
        if is_peft and wrapper.training and not wrapper.get_base_model().training:  # type: ignore[operator]
            # A saved adapter does not hold the statistics of its base's batch norms, so those must not move.
            frozen_norms = [each for each in wrapper.modules() if isinstance(each, _NormBase) and _is_frozen(each)]
            wrapper.train()
            set_modes(dict.fromkeys(frozen_norms, False))


def _is_frozen(module: nn.Module) -> bool:
    return not module.training and not any(parameter.requires_grad for parameter in module.parameters())


def warn_of_training_in_eval_mode(model: nn.Module, optimized: Collection[Tensor]) -> None:
    """Name the parts that are being trained in eval mode, where that turns off dropout or activation checkpointing.

    A frozen teacher has nothing that trains, and a frozen batch norm loses neither, so those are not named.
    """
    found = [
        name
        for name, part in parts_in_eval_mode(model).items()
        if any(parameter.requires_grad and parameter in optimized for parameter in part.parameters())
        and any(not module.training and _needs_train_mode(module) for module in part.modules())
    ]
    if found:
        warnings.warn(
            f"These parts of the model train in eval mode, without their dropout or activation checkpointing: "
            f"{join_names(found)}. Pretrained models are loaded so. Call model.train() before fit, or freeze them.",
            stacklevel=5,
        )


def parts_in_eval_mode(model: nn.Module) -> dict[str, nn.Module]:
    """Return, by name, the modules in eval mode whose parent is not."""
    named = dict(model.named_modules(remove_duplicate=False))
    return {name: each for name, each in named.items() if not each.training and named[name.rpartition(".")[0]].training}


def _needs_train_mode(module: nn.Module) -> bool:
    if isinstance(module, _DropoutNd):
        return module.p > 0
    # Attention layers and stochastic depth keep a rate, and drop without a module.
    rates = (value for name, value in vars(module).items() if "drop" in name and isinstance(value, float))
    return any(rates) or vars(module).get("gradient_checkpointing") is True
