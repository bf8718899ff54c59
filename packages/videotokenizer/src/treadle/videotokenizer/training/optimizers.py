"""The optimizers: AdamW as in the published recipe, and Muon and SOAP for short runs."""

from collections.abc import Callable, Sequence
from functools import partial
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
_FIRST_REFRESHES, _REFRESH_EVERY = 10, 25  # SOAP finds its bases at each of the first steps, and then now and again.
_COVARIANCES = ("taps_covariance", "outputs_covariance", "inputs_covariance")
_BASES = ("taps_basis", "outputs_basis", "inputs_basis")

State = dict[str, Tensor]  # Of one parameter.
Group = dict[str, Any]


class KernelOptimizer(torch.optim.Optimizer):
    """A subclass's update for convolution kernels, and AdamW for all other parameters, with AdamW's `defaults`."""

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> None:  # type: ignore[override]
        if closure is not None:
            raise ValueError(f"{type(self).__name__} takes no closure.")
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    rule = self._kernel_update if parameter.ndim > 2 and not group.get("gains") else _adam_update
                    update = rule(parameter.grad, self.state[parameter], group)
                    if group["weight_decay"]:
                        parameter.mul_(1 - group["lr"] * group["weight_decay"])
                    parameter.sub_(update, alpha=group["lr"])

    def _kernel_update(self, gradient: Tensor, state: State, group: Group) -> Tensor:
        raise NotImplementedError


class Muon(KernelOptimizer):
    """Muon: a kernel's momentum is flattened to a matrix and made nearly orthogonal.

    So fine detail, whose gradients are tiny next to those of brightness, is learnt as fast. `torch.optim.Muon` takes
    only 2D parameters, and computes in bfloat16, which most CPUs emulate slowly.
    """

    def _kernel_update(self, gradient: Tensor, state: State, group: Group) -> Tensor:
        if not state:
            state["momentum"] = torch.zeros_like(gradient)
        beta = group["betas"][0]
        momentum = state["momentum"].lerp_(gradient, 1 - beta)
        return _on_whole(_orthogonal, gradient.lerp(momentum, beta))


class SOAP(KernelOptimizer):
    """SOAP (arXiv 2409.11321): Adam, in the eigenbases of the gradients' covariance along each axis of a kernel.

    The axes are the taps, the outputs and the inputs. Apart, they cost about as much as Muon's iterations.
    """

    def _kernel_update(self, gradient: Tensor, state: State, group: Group) -> Tensor:
        return _on_whole(partial(_soap_update, state=state, group=group), gradient)


def _on_whole(function: Callable[[Tensor], Tensor], kernel: Tensor) -> Tensor:
    """Apply a function that needs the whole kernel. Under FSDP each rank does all, and keeps its shard."""
    if not isinstance(kernel, DTensor):
        return function(kernel)
    return distribute_tensor(function(full_tensor(kernel)), kernel.device_mesh, kernel.placements, src_data_rank=None)


def _adam_update(gradient: Tensor, state: State, group: Group) -> Tensor:
    if "step" not in state:
        state.update(momentum=torch.zeros_like(gradient), squares=torch.zeros_like(gradient))
        state["step"] = torch.zeros((), device="cpu")
    (beta1, beta2), count = group["betas"], float(state["step"].add_(1))
    momentum = state["momentum"].lerp_(gradient, 1 - beta1)
    squares = state["squares"].lerp_(gradient.square(), 1 - beta2)
    return momentum.div(1 - beta1**count).div_(squares.div(1 - beta2**count).sqrt_().add_(group["eps"]))


def _orthogonal(kernel: Tensor) -> Tensor:
    """Return the kernel with its singular values evened out."""
    matrix = kernel.flatten(1)
    tall = matrix.shape[0] > matrix.shape[1]
    x: Tensor = (matrix.T if tall else matrix) / (matrix.norm() + 1e-12)
    a, b, c = _NEWTON_SCHULZ
    for _ in range(_ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    x *= _ADAM_UPDATE_SIZE * max(x.shape) ** 0.5
    return (x.T if tall else x).reshape(kernel.shape)


def _soap_update(kernel: Tensor, state: State, group: Group) -> Tensor:
    gradient = kernel.flatten(2).permute(2, 0, 1).contiguous()  # (taps, outputs, inputs)
    count, beta = int(state.get("step", 0)), group["betas"][1]
    for axis, name in enumerate(_COVARIANCES):
        rows = gradient.movedim(axis, 0).flatten(1)
        if not count:
            state[name] = rows.new_zeros(len(rows), len(rows))
        state[name].addmm_(rows, rows.T, beta=beta, alpha=1 - beta)
    if count < _FIRST_REFRESHES or count % _REFRESH_EVERY == 0:
        _refresh_bases(state)
    bases = [state[name] for name in _BASES]
    update = _adam_update(_rotated(gradient, bases), state, group)
    return _rotated(update, [basis.T for basis in bases]).permute(1, 2, 0).reshape(kernel.shape)


def _refresh_bases(state: State) -> None:
    """Find the covariances' eigenvectors, and carry Adam's moments over to them."""
    # In float32 the search may not converge, and MPS has neither it nor float64.
    bases = [torch.linalg.eigh(state[name].cpu().double())[1].float().to(state[name]) for name in _COVARIANCES]
    if "momentum" in state:
        changes = [state[name].T @ basis for name, basis in zip(_BASES, bases, strict=True)]
        state["momentum"] = _rotated(state["momentum"], changes)
        state["squares"] = _rotated(state["squares"], [change.square() for change in changes])
    # Laid out as a checkpoint gives them back, so that a resumed run rounds alike.
    state.update(zip(_BASES, (basis.contiguous() for basis in bases), strict=True))


def _rotated(x: Tensor, bases: Sequence[Tensor]) -> Tensor:
    """Return (taps, outputs, inputs) values in other bases: a matrix for each axis, with a column for each vector."""
    taps, outputs, inputs = bases
    return (taps.T @ (outputs.T @ (x @ inputs)).flatten(1)).view(x.shape)


def build_optimizer(
    module: nn.Module, config: TokenizerOptimizer, steps: int
) -> tuple[torch.optim.Optimizer, LRScheduler]:
    """Return an optimizer of the module's trainable parameters, and its schedule over a run of `steps`."""
    named = [(name, parameter) for name, parameter in module.named_parameters() if parameter.requires_grad]
    if not named:
        raise ValueError("freeze leaves nothing to train.")
    # Wan stores its norms' gains with as many axes as a kernel has.
    gains = [parameter for name, parameter in named if name.endswith(".gamma")]
    others = [parameter for name, parameter in named if not name.endswith(".gamma")]
    defaults: Any = {"lr": config.lr, "betas": (*config.betas,), "eps": config.eps, "weight_decay": config.weight_decay}
    optimizer: torch.optim.Optimizer
    if config.name == "adamw":
        optimizer = torch.optim.AdamW([parameter for _, parameter in named], **defaults)
    else:
        groups: list[Group] = [{"params": others}, {"params": gains, "gains": True}]
        optimizer = {"muon": Muon, "soap": SOAP}[config.name]([group for group in groups if group["params"]], defaults)
    return optimizer, schedule(optimizer, steps=steps, **config.schedule_options())
