"""`Packed`: documents of any length, joined into rows of one."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from treadle.trainloop.checks import check_count
from treadle.trainloop.data.bad_samples import BadSample
from treadle.trainloop.data.lengths import checked_lengths, hash_of
from treadle.trainloop.data.order.mix import Mix
from treadle.trainloop.data.shards.layout import layout_of
from treadle.trainloop.data.together import ReadsTogether
from treadle.trainloop.resume import generators

log = logging.getLogger("treadle.trainloop")

_NO_LABEL = -100  # What `cross_entropy` and transformers leave out of the loss.
_MEASURED_AT_ONCE = 256
_MEASURED_IN_SILENCE = 100_000


class Packed(Dataset[dict[str, Tensor]]):
    """A map-style dataset that joins tokenized documents end to end, and cuts them into rows of `length` tokens.

    Every token is in exactly one row. A row is a dict of four int64 tensors of shape `[length]`:

    - `"input_ids"`: the tokens. The last row is filled up with `pad_id`. For `Shards`, so is each shard's last row.
    - `"position_ids"`: each token's position. Positions start from 0 with each document and each row, which is how
      transformers tells the documents apart.
    - `"document_ids"`: the index of each token's document, or -1 for padding.
    - `"labels"`: the tokens again, not shifted. They are -100 for padding and wherever the position is 0.

    Args:
        documents: A map-style dataset. A document is a sequence of token ids, or a dict with `"input_ids"` and
            optionally its own `"labels"`. No token is added between documents, so end each with your end-of-text token.
        length: The number of tokens in a row.
        lengths: The number of tokens in each document. By default every document is read once to measure it. A document
            that is given the length 0 is left out.
        pad_id: The token id that fills up a short row.

    Attributes:
        lengths: The documents' lengths, as a NumPy array. Save it and pass it as `lengths` to start faster next time.
        fingerprint: A string that changes with `length` or `lengths`. `Trainer` compares it on a resume.
    """

    def __init__(self, documents: Any, length: int, *, lengths: Sequence[int] | None = None, pad_id: int = 0) -> None:
        check_count("length", length)
        check_count("pad_id", pad_id, 0)
        if isinstance(documents, Mix):
            raise TypeError("Packing a Mix would fix its first epoch for good. Mix the sets once each is Packed.")
        if isinstance(documents, IterableDataset) or not hasattr(documents, "__len__"):
            raise TypeError("Packed needs documents that have a length and can be indexed, such as Shards.")
        self.dataset, self._length, self._pad_id = documents, int(length), int(pad_id)

        # No row takes documents of two shards, since a shuffle would not have both at hand.
        layout = layout_of(documents)
        counts = np.array([len(documents)]) if layout is None else layout.counts
        self._by_shard = None if layout is None else layout.by_shard
        self.lengths = self._measure() if lengths is None else checked_lengths(lengths, len(documents), "the documents")
        in_order = self.lengths if self._by_shard is None else self.lengths[self._by_shard]
        # These count tokens from the start of the first document.
        self._document_starts = np.concatenate([[0], in_order.cumsum()])
        self._shard_starts = self._document_starts[np.concatenate([[0], counts.cumsum()])]
        rows = -(-np.diff(self._shard_starts) // self._length)
        self._first_rows = np.concatenate([[0], rows.cumsum()])
        self._layout = None if layout is None else replace(layout, counts=rows, by_shard=None)
        self.fingerprint = f"rows of {self._length} from {hash_of(self.lengths)}"

    def __len__(self) -> int:
        """Return the number of rows."""
        return int(self._first_rows[-1])

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        """Return the row at `index`, reading the documents that it holds."""
        if not -len(self) <= index < len(self):
            raise IndexError(f"There is no row {index}: the documents fill {len(self)}.")
        index %= len(self)
        shard = self._first_rows.searchsorted(index, side="right") - 1
        start = self._shard_starts[shard] + (index - self._first_rows[shard]) * self._length
        stop = min(start + self._length, self._shard_starts[shard + 1])

        input_ids, labels, document_ids = (np.full(self._length, each) for each in (self._pad_id, _NO_LABEL, -1))
        position_ids = np.arange(self._length) - (stop - start)  # That is right for the padding.
        at = start
        while at < stop:
            place = int(self._document_starts.searchsorted(at, side="right")) - 1
            number, count = self._document_at(place), min(stop, self._document_starts[place + 1]) - at
            tokens, targets = self._read(number)
            source, target = slice(at - self._document_starts[place], None), slice(at - start, at - start + count)
            input_ids[target], labels[target] = tokens[source][:count], targets[source][:count]
            position_ids[target], document_ids[target] = np.arange(count), number
            at += count
        labels[position_ids == 0] = _NO_LABEL  # Nothing before it in the row is of its document.
        row = {"input_ids": input_ids, "position_ids": position_ids, "document_ids": document_ids, "labels": labels}
        return {name: torch.from_numpy(values) for name, values in row.items()}

    def _document_at(self, place: int) -> int:
        return place if self._by_shard is None else int(self._by_shard[place])

    def _read(self, number: int) -> tuple[NDArray[Any], NDArray[Any]]:
        tokens, labels = _tokens_and_labels(self.dataset[number], number)
        if len(tokens) != self.lengths[number]:
            raise ValueError(
                f"Document {number} has {len(tokens)} tokens, but was packed as having {self.lengths[number]}. Either "
                "lengths is of other documents, or the document is not the same each time that it is read."
            )
        return tokens, labels

    def _measure(self) -> NDArray[np.int64]:
        lengths, together = np.zeros(len(self.dataset), dtype=np.int64), ReadsTogether.of(self.dataset)
        if len(lengths) > _MEASURED_IN_SILENCE:
            log.warning("Reading %d documents for their lengths. Give Packed lengths= to start at once.", len(lengths))
        with generators.forked(seed=0):
            for first in range(0, len(lengths), _MEASURED_AT_ONCE):
                numbers = [*map(self._document_at, range(first, min(first + _MEASURED_AT_ONCE, len(lengths))))]
                documents = (together and together.read(numbers)) or map(self._read_to_measure, numbers)
                for number, document in zip(numbers, documents, strict=True):
                    lengths[number] = len(_tokens_and_labels(document, number)[0])
        return lengths

    def _read_to_measure(self, number: int) -> Any:
        try:
            return self.dataset[number]
        except BadSample as error:
            raise BadSample(f"{error} To leave it out, give Packed lengths= with 0 for document {number}.") from error


def _tokens_and_labels(document: Any, number: int) -> tuple[NDArray[Any], NDArray[Any]]:
    fields = document if isinstance(document, Mapping) else {"input_ids": document}
    if "input_ids" not in fields:
        raise TypeError(f"Document {number} has no 'input_ids', but {', '.join(map(repr, fields))}. Tokenize it first.")
    tokens = np.asarray(fields["input_ids"])
    labels = tokens if fields.get("labels") is None else np.asarray(fields["labels"])
    if tokens.ndim != 1 or (tokens.size and tokens.dtype.kind not in "iu"):
        raise TypeError(f"Document {number} must be a flat sequence of token ids, but is {fields['input_ids']!r:.60}.")
    if fields.get("attention_mask") is not None and not np.asarray(fields["attention_mask"]).all():
        raise ValueError(f"Document {number} is padded, as its attention_mask shows. Tokenize it without padding.")
    if labels.shape != tokens.shape:
        raise ValueError(f"Document {number} has {tokens.size} tokens, but {labels.size} labels.")
    return tokens, labels
