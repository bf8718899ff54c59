"""Choosing the device that this process computes on, and moving small values to it."""

import os

import torch
from torch import Tensor

from treadle.trainloop.distributed.launcher import place_in_job


def choose_device(wanted: str | torch.device = "auto") -> torch.device:
    """Return the device that this process should compute on.

    This process's GPU is the one that the script chose with `torch.cuda.set_device`, or the only one that
    `CUDA_VISIBLE_DEVICES` shows, or else the GPU of its local rank.

    Args:
        wanted: `"cuda"` means this process's GPU. `"auto"` means that GPU if there is one, else MPS if there is only
            one process, else the CPU. Any other device, such as `"cuda:1"`, is taken as given.

    Raises:
        ValueError: If the name is not a device, or the GPU or MPS device does not exist.
    """
    if wanted == "auto":
        alone = place_in_job().world_size == 1
        wanted = "cuda" if torch.cuda.is_available() else "mps" if alone and torch.mps.is_available() else "cpu"
    try:
        device = torch.device(wanted)
    except RuntimeError:
        raise ValueError(f"device is {wanted!r}; choose auto, cpu, cuda, cuda:N or mps.") from None
    if device.type == "cuda":
        index = _own_gpu() if device.index is None else device.index
        if index >= torch.cuda.device_count():
            raise ValueError(f"This process needs GPU {index}, but torch sees {torch.cuda.device_count()} GPUs.")
        return torch.device("cuda", index)
    if device.type == "mps" and not torch.mps.is_available():
        raise ValueError("device is 'mps', but torch sees no such device.")
    return device


def _own_gpu() -> int:
    # torch starts on GPU 0, so set_device(0) looks like no call at all, and must not put every rank there.
    if torch.cuda.is_initialized() and (chosen := torch.cuda.current_device()) > 0:
        return chosen
    # Some launchers show each process its own GPU only, as Slurm does with --gpus-per-task.
    if torch.cuda.device_count() == 1 and "CUDA_VISIBLE_DEVICES" in os.environ:
        return 0
    return place_in_job().local_rank or 0


def widest_float(device: torch.device) -> torch.dtype:
    """Return the type to sum in. Sums over millions of samples need float64, which MPS and many others lack."""
    return torch.float64 if device.type in ("cpu", "cuda") else torch.float32


def moved_to(tensor: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Return a tensor on `device`, without waiting for the device where that is safe.

    It is safe only on the way to CUDA, which has read ordinary host memory by the time the call returns. MPS reads it
    later, when a temporary has been freed.
    """
    if tensor.is_cpu:  # Types are converted on the CPU, since the other device may lack one of them.
        tensor = tensor.to(dtype=dtype)
    return tensor.to(device, non_blocking=device.type == "cuda").to(dtype=dtype)
