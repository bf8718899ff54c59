"""Using the model outside a training step: in eval mode, and with other weights such as an average."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import Tensor, nn

from treadle.trainloop.distributed.strategy import Strategy
from treadle.trainloop.distributed.tensors import full_tensor

Variants = dict[str, Callable[[], AbstractContextManager[Any]]]  # As `Run.weight_variants` describes them.


class WeightSwitch:
    """Switches the model to one of its variants, and back. With the name None it keeps the weights that it holds."""

    def __init__(self, strategy: Strategy) -> None:
        self._strategy = strategy
        self._current: str | None = None

    @contextmanager
    def callable_with(self, name: str | None, variants: Variants) -> Iterator[None]:
        """Let the model be called with the weights `name`. Under FSDP every rank must enter."""
        with self._holding(name, variants), self._strategy.parameters_as("whole"):
            yield

    def copy_of(self, name: str | None, variants: Variants) -> dict[str, Tensor]:
        """Return the whole state dict of the weights `name`, on the CPU. Under FSDP every rank must call it."""
        with self._strategy.parameters_as("shards"), self._holding(name, variants):
            state = self._strategy.model.state_dict().items()
            return {key: full_tensor(value).to("cpu", copy=True) for key, value in state if isinstance(value, Tensor)}

    @contextmanager
    def _holding(self, name: str | None, variants: Variants) -> Iterator[None]:
        if name is None or name == self._current:
            yield
            return
        if name not in variants:
            raise ValueError(f"This run has no weights called {name!r}; it has {list(variants)}.")
        if self._current is not None:
            raise ValueError(f"The model cannot take the weights {name!r} while it holds {self._current!r}.")
        self._current = name
        try:
            with self._strategy.parameters_as("shards"), variants[name]():
                yield
        finally:
            self._current = None


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Put the model in eval mode, and afterwards give each submodule back the mode that it had."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        # Parents come first, so each child has the last word. Some modules do work in train(), so it is called.
        for module, training in modes:
            if module.training != training:
                module.train(training)
