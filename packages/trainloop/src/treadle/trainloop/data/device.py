from contextlib import closing
from typing import Any

import torch
from torch import Tensor

from treadle.trainloop.data.batch import Batches, map_tensors


def to_device(batches: Batches, device: torch.device) -> Batches:
    """Return the same batches, with their tensors on `device`."""
    if device.type == "cpu":
        return batches
    return _copied_ahead(batches, device) if device.type == "cuda" else _copied(batches, device)


def _copied(batches: Batches, device: torch.device) -> Batches:
    with closing(batches):
        for batch in batches:
            batch.data = map_tensors(lambda item: item.to(device), batch.data)
            yield batch


def _copied_ahead(batches: Batches, device: torch.device) -> Batches:
    """Copy each batch on a second CUDA stream while the one before it is being used."""
    side, main = torch.cuda.Stream(device), torch.cuda.current_stream(device)

    def copy(item: Any) -> Any:
        if not (isinstance(item, Tensor) and item.is_cpu and item.layout is torch.strided):
            return item.to(device)
        with torch.cuda.stream(side):
            moved = (item if item.is_pinned() else item.clone().pin_memory()).to(device, non_blocking=True)
        moved.record_stream(main)
        return moved

    held, failure = None, None
    with closing(batches):
        try:
            for batch in batches:
                main.wait_stream(side)  # For the held batch only: the next one's copy is queued after this.
                batch.data = map_tensors(copy, batch.data)
                if held is not None:
                    yield held
                held = batch
        except Exception as error:  # It belongs to the next batch, which the run may never ask for.
            failure = error
    if held is not None:
        main.wait_stream(side)
        yield held
    if failure is not None:
        raise failure
