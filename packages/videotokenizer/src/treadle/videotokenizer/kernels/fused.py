"""Winograd's transforms as compiled loops, which pass over memory once where eager torch takes a dozen passes.

Each is compiled on its own, for any size, so one loop serves every layer. Tracing them into a network's graph would add
hundreds of operations for each layer.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from treadle.videotokenizer.kernels import transforms
from treadle.videotokenizer.kernels.transforms import Transforms

Sums = Callable[[Any], list[Tensor]]


def _spread_both_ways(patches: Tensor) -> list[Tensor]:
    columns = [transforms.spread([patches[i, j] for i in range(6)]) for j in range(6)]
    return [factor for row in zip(*columns, strict=True) for factor in transforms.spread(row)]


def _collect(products: Sequence[Tensor]) -> list[Tensor]:
    return transforms.collect([product.clone() for product in products])  # The compiler makes no copy, and no write.


def _collect_both_ways(products: Sequence[Tensor]) -> list[Tensor]:
    rows = [_collect(products[start : start + 6]) for start in range(0, 36, 6)]
    return [pixel for column in zip(*rows, strict=True) for pixel in transforms.collect(column)]


@cache
def _compiled(sums: Sums) -> Sums:
    from torch.fx.experimental import _config as shapes  # It is slow to import.

    compiled = torch.compile(sums, dynamic=True, options={"max_fusion_size": 256})
    # Sizes that happen to be equal in the first call must not be taken as always equal.
    compiled = shapes.patch(use_duck_shape=False)(compiled)  # type: ignore[attr-defined,unused-ignore]
    # The network's own backend may need no C++ compiler. Without one, torch then warns and runs `sums` as it is.
    guarded: Sums = torch._dynamo.config.patch(suppress_errors=True)(compiled)
    return guarded


def _run(sums: Sums, tensors: Sequence[Tensor]) -> list[Tensor]:
    flat = _compiled(sums)([tensor.reshape(-1).detach() for tensor in tensors])
    return [result.view(tensors[0].shape) for result in flat]


def _spread_tiles(band: Tensor) -> list[Tensor]:
    return _compiled(_spread_both_ways)(band.unfold(1, 6, 4).unfold(2, 6, 4).movedim((4, 5), (0, 1)).detach())


def _collect_tiles(products: Iterable[Tensor], tiles: Tensor) -> None:
    for place, pixels in enumerate(_run(_collect_both_ways, list(products))):
        tiles[:, :, place % 4, :, place // 4] = pixels


FUSED = Transforms(
    lambda inputs: _run(transforms.spread, inputs),
    lambda products: _run(_collect, products),
    _spread_tiles,
    _collect_tiles,
)
