"""Batch norm over the samples of all ranks. torch's own runs on GPUs only; this adds the CPU."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm


def enable_on_cpu(model: nn.Module) -> None:
    """Make the model's `SyncBatchNorm` layers work over gloo. Their parameters and keys stay as they are."""
    for module in model.modules():
        if type(module) is nn.SyncBatchNorm:
            module.__class__ = _CpuSyncBatchNorm  # type: ignore[assignment]


def has_synced_batch_norm(model: nn.Module) -> bool:
    """Tell whether any of the model's batch norms waits for the other ranks."""
    return any(isinstance(module, nn.SyncBatchNorm | _CpuSyncBatchNorm) for module in model.modules())


class _SumOverRanks(torch.autograd.Function):
    """An all-reduce that gradients flow back through."""

    @staticmethod
    def forward(context: Any, values: Tensor, group: Any) -> Tensor:
        context.group = group
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return _SumOverRanks.apply(gradients[0], context.group), None  # type: ignore[no-untyped-call,unused-ignore]


class _CpuSyncBatchNorm(_BatchNorm):  # Not a SyncBatchNorm, because DDP refuses those on the CPU.
    process_group: Any

    def _check_input_dim(self, input: Tensor) -> None:
        if input.ndim < 2:
            raise ValueError(f"Batch norm needs [batch, channels, ...], not {tuple(input.shape)}.")

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and dist.is_initialized()):
            return super().forward(input)
        columns = input.movedim(1, -1).reshape(-1, self.num_features).double()
        local = torch.stack(
            [columns.sum(0), columns.square().sum(0), columns.new_full(columns.shape[1:], len(columns))]
        )
        total, squares, count = _SumOverRanks.apply(local, self.process_group)  # type: ignore[no-untyped-call,unused-ignore]
        mean = total / count
        variance = (squares / count - mean.square()).clamp(min=0)
        self._update_running_stats(mean.detach(), variance.detach() * count.detach() / (count.detach() - 1))

        shape = (-1,) + (1,) * (input.ndim - 2)
        output: Tensor = ((input - mean.view(shape)) * (variance + self.eps).rsqrt().view(shape)).to(input.dtype)
        if self.weight is not None:
            output = output * self.weight.view(shape)
        return output if self.bias is None else output + self.bias.view(shape)

    def _update_running_stats(self, mean: Tensor, variance: Tensor) -> None:
        if self.running_mean is None or self.running_var is None or self.num_batches_tracked is None:
            return
        self.num_batches_tracked += 1
        share = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
        self.running_mean.lerp_(mean.to(self.running_mean.dtype), share)
        self.running_var.lerp_(variance.to(self.running_var.dtype), share)
