"""The three transforms of Winograd's F(4, 3): of the kernel, of the inputs, and of the products back to outputs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from torch import Tensor

KERNEL_TRANSFORM: list[list[float]] = [
    [1 / 4, 0, 0],
    [-1 / 6, -1 / 6, -1 / 6],
    [-1 / 6, 1 / 6, -1 / 6],
    [1 / 24, 1 / 12, 1 / 6],
    [1 / 24, -1 / 12, 1 / 6],
    [0, 0, 1],
]


def spread(d: Sequence[Tensor]) -> list[Tensor]:
    """Transform six neighbouring inputs into six factors, or five into five when only three outputs are wanted."""
    a, b = d[4].sub(d[2], alpha=4), d[3].sub(d[1], alpha=4)
    c, e = d[4] - d[2], d[3] - d[1]
    last = [(d[5] - d[3]).sub_(e, alpha=4)] if len(d) == 6 else []
    return [c.add(d[0] - d[2], alpha=4), a + b, a.sub_(b), c.add(e, alpha=2), c.sub_(e, alpha=2), *last]


def collect(m: Sequence[Tensor]) -> list[Tensor]:
    """Transform six products into four outputs, or five into three, in place. A bias added to m[1] reaches all."""
    near_sum, near_gap = m[1] + m[2], m[1].sub_(m[2])
    far_sum, far_gap = m[3] + m[4], m[3].sub_(m[4])
    last = [m[5].add_(near_gap).add_(far_gap, alpha=8)] if len(m) == 6 else []
    return [m[0].add_(near_sum).add_(far_sum), near_gap.add_(far_gap, alpha=2), near_sum.add_(far_sum, alpha=4), *last]


def spread_tiles(band: Tensor) -> Iterator[Tensor]:
    """Yield the 36 factors (frames, down, across, channels) of a band (frames, 4 down + 2, 4 across + 2, channels)."""
    for row in spread(band.unfold(1, 6, 4).unbind(4)):
        yield from spread(row.unfold(2, 6, 4).unbind(4))


def collect_tiles(products: Iterable[Tensor], tiles: Tensor) -> None:
    """Fill `tiles` (frames, down, 4, across, 4, channels) from 36 products. A bias in product 7 reaches every pixel."""
    products = iter(products)
    rows = [collect(list(islice(products, 6))) for _ in range(6)]
    for j, column in enumerate(zip(*rows, strict=True)):
        for i, pixels in enumerate(collect(column)):
            tiles[:, :, i, :, j] = pixels


class Transforms(NamedTuple):
    """The four functions above, or `fused.py`'s forms of them."""

    spread: Callable[[Sequence[Tensor]], list[Tensor]]
    collect: Callable[[Sequence[Tensor]], list[Tensor]]
    spread_tiles: Callable[[Tensor], Iterable[Tensor]]
    collect_tiles: Callable[[Iterable[Tensor], Tensor], None]


EAGER = Transforms(spread, collect, spread_tiles, collect_tiles)
