"""How many samples a batch holds. That is its weight, unless the step function gives one."""

import dataclasses
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import default_collate


def collate_and_count(collate: Callable[[list[Any]], Any], samples: list[Any]) -> tuple[Any, int]:
    """Return the batch that `collate` makes of the samples, and how many it holds.

    That is how many went in, unless `collate` has dropped some, or has joined samples that were batches already.
    """
    if collate is default_collate:
        return collate(samples), len(samples)
    # These are found first, since a collate function may take its samples apart.
    firsts = [_first_array(sample) for sample in samples if sample is not None]
    batch = collate(samples)
    (collated, depth), arrays = _first_array(batch), [array for array, _ in firsts if array is not None]
    if collated is None:
        return batch, len(firsts)
    if not arrays:
        return batch, len(collated) if _is_in_rows(batch, len(firsts)) else len(firsts)
    # Padding gives each row the shape of the largest sample.
    has_dropped = len(collated) < len(firsts) and any(collated.shape[1:] == array.shape for array in arrays)
    has_joined = collated.ndim == arrays[0].ndim and depth <= firsts[0][1] and len(collated) == sum(map(len, arrays))
    return batch, len(collated) if has_dropped or has_joined else len(firsts)


def guess_count(batch: Any) -> int:
    """Return the length of a batch's first tensor or array. With none, that of its list of samples, or else 1."""
    if type(batch) in (tuple, list) and batch and type(batch[0]) is Tensor and batch[0].ndim:
        return batch[0].shape[0]  # The usual (inputs, targets). Searching costs a tenth of the loop's own time.
    first, _ = _first_array(batch)
    if first is not None:
        return len(first)
    # Text is collated field by field, as {"text": [...]} or [("a", "b"), ("x", "y")].
    is_by_field = not isinstance(batch, list) or all(type(field) is tuple for field in batch)
    lengths = {len(field) for field in _fields(batch) if isinstance(field, list | tuple)}
    if is_by_field and len(lengths) == 1:
        return lengths.pop()
    return len(batch) if isinstance(batch, list) else 1


def warn_if_guess_is_doubtful(batch: Any) -> None:
    """Warn if a batch's other fields show that `guess_count` has measured something other than its samples."""
    fields: list[Any] = [each for each in _fields(batch) if _is_array(each) or isinstance(each, list | tuple)]
    if len(fields) < 2:
        return
    first, *others = fields
    if _is_ragged_list(first):
        rival = len(first)
    elif _is_array(first) and first.ndim > 1 and all(map(_is_array, others)):
        rival = first.shape[1]  # Time may come before the samples.
    else:
        return
    guess, lengths = guess_count(batch), set(map(len, others))
    if guess not in lengths and rival in lengths:
        warnings.warn(
            f"A batch counts as {guess} samples, the length of its first tensor, but it seems to hold {rival}. "
            "Return StepResult(loss, weight=...) from the step, so that the means are right.",
            stacklevel=2,
        )


def _is_in_rows(batch: Any, count: int) -> bool:
    """Tell whether the rows of a batch are its samples, where `count` texts or the like went into it."""
    first, depth = _first_array(batch)
    is_unstacked = depth > 1 or (isinstance(batch, list | tuple) and len(batch) == count)
    is_time_first = first.shape[1:2] == (count,)
    is_packed = len(first) == 1 or any(len(field) != len(first) for field in _fields(batch) if _is_array(field))
    return not (is_unstacked or is_time_first or is_packed)


def _is_array(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray) and value.ndim > 0


def _is_ragged_list(value: Any) -> bool:
    """Tell whether these are tensors of one kind that could not be stacked, such as images of different sizes."""
    if not isinstance(value, list | tuple) or not all(map(_is_array, value)):
        return False
    return len({each.ndim for each in value}) == 1 < len({each.shape for each in value})


def _fields(batch: Any) -> Iterable[Any]:
    if isinstance(batch, tuple | list):
        return batch
    if isinstance(batch, Mapping):
        return batch.values()
    if dataclasses.is_dataclass(batch):
        return (getattr(batch, field.name) for field in dataclasses.fields(batch))
    return ()


def _first_array(batch: Any, depth: int = 0) -> tuple[Any, int]:
    """Return the first tensor or array that has a length, or None, and how many containers are around it."""
    if _is_array(batch):
        return batch, depth
    if isinstance(batch, PackedSequence):
        return batch.data[: batch.batch_sizes[0]], depth  # The first element of each sequence.
    if isinstance(batch, list) and set(map(type, batch)) <= {int, float, str}:
        return None, depth  # Such as token ids or a sound, which are too many to search one by one.
    for field in _fields(batch):
        if (found := _first_array(field, depth + 1))[0] is not None:
            return found
    return None, depth
