"""The optimizers: AdamW as in the published recipe, and Muon for short runs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim.lr_scheduler import LRScheduler

from treadle.trainloop import full_tensor, schedule
from treadle.videotokenizer.training.config import TokenizerOptimizer

_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
_ITERATIONS = 4
_ADAM_UPDATE_SIZE = 0.2  # The usual root mean square of Adam's updates, so that one rate suits both kinds.


class Muon(torch.optim.Optimizer):
    """Muon for convolution kernels, and AdamW for all other parameters, with the `defaults` that AdamW takes.

    A kernel's momentum is flattened to a matrix and made nearly orthogonal, so that fine detail, whose gradients are
    tiny next to those of brightness, is learnt as fast. `torch.optim.Muon` takes only 2D parameters, and computes in
    bfloat16, which most CPUs emulate slowly.
    """

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> None:  # type: ignore[override]
        if closure is not None:
            raise ValueError("Muon takes no closure.")
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    update = self._update(parameter.grad, self.state[parameter], group["eps"], *group["betas"])
                    if group["weight_decay"]:
                        parameter.mul_(1 - group["lr"] * group["weight_decay"])
                    parameter.sub_(update, alpha=group["lr"])

    @staticmethod
    def _update(gradient: Tensor, state: dict[str, Any], eps: float, beta1: float, beta2: float) -> Tensor:
        is_kernel = gradient.ndim > 2
        if not state:
            state["momentum"] = torch.zeros_like(gradient)
            if not is_kernel:
                state.update(squares=torch.zeros_like(gradient), step=torch.zeros((), device="cpu"))
        momentum: Tensor = state["momentum"].lerp_(gradient, 1 - beta1)
        if is_kernel:
            return _orthogonal(gradient.lerp(momentum, beta1))
        count = float(state["step"].add_(1))
        squares: Tensor = state["squares"].lerp_(gradient.square(), 1 - beta2)
        return momentum.div(1 - beta1**count).div_(squares.div(1 - beta2**count).sqrt_().add_(eps))


def _orthogonal(kernel: Tensor) -> Tensor:
    """Return the kernel with its singular values evened out. Under FSDP each rank does all, and keeps its shard."""
    if isinstance(kernel, DTensor):
        whole = _orthogonal(full_tensor(kernel))
        return distribute_tensor(whole, kernel.device_mesh, kernel.placements, src_data_rank=None)
    matrix = kernel.flatten(1)
    tall = matrix.shape[0] > matrix.shape[1]
    x: Tensor = (matrix.T if tall else matrix) / (matrix.norm() + 1e-12)
    a, b, c = _NEWTON_SCHULZ
    for _ in range(_ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    x *= _ADAM_UPDATE_SIZE * max(x.shape) ** 0.5
    return (x.T if tall else x).reshape(kernel.shape)


def build_optimizer(
    module: nn.Module, config: TokenizerOptimizer, steps: int
) -> tuple[torch.optim.Optimizer, LRScheduler]:
    """Return an optimizer of the module's trainable parameters, and its schedule over a run of `steps`."""
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    if not parameters:
        raise ValueError("freeze leaves nothing to train.")
    defaults: Any = {"lr": config.lr, "betas": (*config.betas,), "eps": config.eps, "weight_decay": config.weight_decay}
    optimizer = Muon(parameters, defaults) if config.name == "muon" else torch.optim.AdamW(parameters, **defaults)
    return optimizer, schedule(optimizer, steps=steps, **config.schedule_options())
