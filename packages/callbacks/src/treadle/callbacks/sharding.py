"""Treating whole tensors and the sharded ones of FSDP alike."""

import sys
from typing import Any, cast

from torch import Tensor


def is_dtensor(tensor: Tensor) -> bool:
    # Importing DTensor takes most of a second, and no tensor can be one until other code has imported it.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local_shard(tensor: Any) -> Tensor:
    """Return this rank's shard of a DTensor, sharing its memory. A plain tensor is returned as it is."""
    return cast(Tensor, tensor.to_local() if is_dtensor(tensor) else tensor)


def sharded_like(tensor: Tensor, like: Any) -> Tensor:
    """Return a tensor that every rank has whole, sharded as `like` is. It sends nothing between the ranks."""
    if is_dtensor(tensor) or not is_dtensor(like):
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, like.device_mesh, like.placements, src_data_rank=None)
