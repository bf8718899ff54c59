"""Which shards each batch needs, which to fetch ahead of it, and whether the cache can hold them."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

import numpy as np

from treadle.trainloop.data.nesting import parts
from treadle.trainloop.data.order.batches import PlannedBatch
from treadle.trainloop.data.order.mix import SHUFFLED_TOGETHER
from treadle.trainloop.data.order.samples import SampleOrder
from treadle.trainloop.data.shards.cache import GB
from treadle.trainloop.data.shards.layout import layout_of
from treadle.trainloop.data.shards.reading import OpenShards


class ShardPlan:
    """The plan for all `Shards` in an order.

    It refuses data that would have to be fetched again and again, because the cache cannot hold what is in use.

    Args:
        span: How many positions are in use for one step.
        span_with_lag: How many are if the workers and ranks that are a few batches apart count too.

    Attributes:
        shards: Those that are read a few at a time.
    """

    def __init__(self, order: SampleOrder, span: int, span_with_lag: int) -> None:
        self._order = order
        if order.is_mix and order.shuffle:  # A batch keeps the shards of every run of positions that it touches.
            span_with_lag += 2 * SHUFFLED_TOGETHER
        self.shards = list(dict.fromkeys(layout.shards for layout in order.layouts.values()))
        others = [each for which, each in enumerate(order.sets) if order.counts[which] and which not in order.layouts]
        self._at_random = dict.fromkeys(
            layout.shards for each in others for part in parts(each).values() if (layout := layout_of(part))
        )
        by_cache = defaultdict(list)
        for shards in dict.fromkeys(self.shards) | self._at_random:
            if any(shards.cached_sizes):
                by_cache[shards.cache.folder].append(shards)

        self._ahead = dict.fromkeys(self.shards, 0)  # How many more of each there is room for.
        for sharing in by_cache.values():
            limit = min(shards.cache.limit for shards in sharing)
            if (needed := self._room(sharing, span, math.floor)) > limit:
                raise _too_small(sharing, needed, limit, is_random=any(each in self._at_random for each in sharing))
            free = max(0, limit - self._room(sharing, span_with_lag, math.ceil))
            ahead = free // sum(max(shards.cached_sizes) for shards in sharing)
            all_fit = sum(sum(shards.cached_sizes) for shards in sharing) <= limit
            self._ahead |= {shards: len(shards.files) if all_fit else ahead for shards in sharing}

    def _room(self, sharing: list[OpenShards], span: int, rounded: Callable[[float], int]) -> int:
        """Return the room that the shards in use may take, for a span of positions."""
        order, in_use = self._order, Counter({shards: len(shards.files) for shards in self._at_random})
        for which, layout in order.layouts.items():
            samples_per_shard = order.set_sizes[which] / np.count_nonzero(layout.counts)
            slides = span * order.counts[which] / order.length / samples_per_shard
            in_use[layout.shards] += (layout.window if order.shuffle else 1) + rounded(slides)
        return sum(sum(heapq.nlargest(in_use[shards], shards.cached_sizes)) for shards in sharing)

    def expected(self, batch: PlannedBatch, seed: int, last_epoch: float) -> list[list[int]]:
        """Return, for each of `shards`, the numbers of those that are in use at a batch, and then of the next few."""
        if not self.shards:
            return []
        order, numbers = self._order, {shards: list[int]() for shards in self.shards}
        places = order.read_between(batch.epoch, batch.span.start, batch.span.stop)
        for which, layout in order.layouts.items():
            length, end = order.set_sizes[which], (last_epoch + 1) * order.counts[which]
            first = int(min(places[which].start, end - 1))
            last = max(first, min(places[which].stop - 1, first + 2 * length))  # That has a whole pass in it.
            numbers[layout.shards] += self._in_use(seed, which, first, last)
            numbers[layout.shards] += self._coming(seed, which, last, end)
        return [list(dict.fromkeys(each)) for each in numbers.values()]

    def _in_use(self, seed: int, which: int, first: int, last: int) -> Iterator[int]:
        """Yield the shards that a set's places from `first` to `last` are read from. Places count on over passes."""
        length = self._order.set_sizes[which]
        for turn in range(first // length, last // length + 1):
            windows = self._order.windows(seed, which, turn)
            in_use = windows.in_use(max(first - turn * length, 0), min(last - turn * length, length - 1))
            yield from windows.shards[in_use].tolist()

    def _coming(self, seed: int, which: int, last: int, end: float) -> list[int]:
        """Return the shards to fetch ahead of a set's place `last`. The run reads no place from `end` on."""
        order, layout = self._order, self._order.layouts[which]
        turn, place = divmod(last, order.set_sizes[which])
        windows, ahead = order.windows(seed, which, turn), min(self._ahead[layout.shards], layout.window)
        coming: list[int] = windows.shards[windows.in_use(place, place).stop :][:ahead].tolist()
        if len(coming) < ahead and (turn + 1) * order.set_sizes[which] < end:
            coming += order.windows(seed, which, turn + 1).shards[: ahead - len(coming)].tolist()
        return coming


def _too_small(sharing: list[OpenShards], needed: int, limit: int, is_random: bool) -> ValueError:
    cause, advice = "The shards that are in use at a time", "Raise cache_gb, or lower window."
    if is_random:
        cause = "The samples are read from all shards at once, and those"
        advice = (
            "Raise cache_gb, or give the Loader the Shards themselves, Packed, a Mix of such, or a Subset that is "
            "shuffled or sorted, and no weights."
        )
    return ValueError(
        f"{cause} take {needed / GB:.3g} GB unpacked, but the cache in {sharing[0].cache.folder} holds "
        f"{limit / GB:.3g} GB. {advice}"
    )
