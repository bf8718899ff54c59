"""Passes that do not train: validation and prediction."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import torch

from treadle.trainloop import generators
from treadle.trainloop.batches import batch_size, map_tensors
from treadle.trainloop.feed import Feed
from treadle.trainloop.metrics import Metrics
from treadle.trainloop.run import Run, eval_mode
from treadle.trainloop.step import StepResult, as_result


def validate(
    run: Run,
    feed: Feed,
    step: Callable[[Any], Any],
    limit: int | None,
    give_up: Callable[[], bool] = lambda: False,
) -> dict[str, float] | None:
    """The means over every sample, for the model's weights and each variant. None if any rank gave up part-way."""
    variants: list[str | None] = [None, *run.weight_variants]
    means = {variant: Metrics(run.ranks) for variant in variants}
    with _apart_from_training(run), _collecting(run, means[None]), closing(feed.one_pass()) as draws:
        run.fire("on_validation_start")
        index = -1
        for index, draw in enumerate(itertools.islice(draws, limit)):
            if run.ranks.maximum([give_up()])[0]:
                return None
            if draw.real:
                _seed(run, "batch", index)
                run.fire("on_batch", draw.batch)
            results = {}
            for variant in variants:
                with _collecting(run, means[variant] if draw.real else Metrics(run.ranks)), _weights(run, variant):
                    if draw.real or run._engine.lockstep:
                        _seed(run, "step", index)
                        result = as_result(step(draw.batch))
                        if result is not None:
                            results[variant] = _counted(run, result, draw.batch)
            if draw.real and (plain := results.pop(None, None)) is not None:
                plain.variants = {str(variant): result for variant, result in results.items()}
                run.fire("on_validation_step_end", draw.batch, plain)
    if index < 0:
        raise ValueError("The validation data gave no batches. It is empty, or an iterator that was read before.")
    return {
        f"{'val' if variant is None else f'val_{variant}'}/{name}": value
        for variant in variants
        for name, value in means[variant].compute().items()
    }


def predict(run: Run, feed: Feed, step: Callable[[Any], Any], limit: int | None, weights: str | None) -> list[Any]:
    """What `step` returns for each of this rank's batches, on the CPU."""
    outputs = []
    with _apart_from_training(run), run.evaluating(weights), closing(feed.one_pass()) as draws:
        for index, draw in enumerate(itertools.islice(draws, limit)):
            if draw.real or run._engine.lockstep:
                _seed(run, "step", index)
                output = step(draw.batch)
                if draw.real:
                    outputs.append(map_tensors(lambda item: item.to("cpu"), output))
    return outputs


def _counted(run: Run, result: StepResult, batch: Any) -> StepResult:
    weight = batch_size(batch) if result.weight is None else result.weight
    for name, value in {"loss": result.loss, **(result.metrics or {})}.items():
        run.metrics.add(name, value, weight=weight)
    return result


def _seed(run: Run, purpose: str, index: int) -> None:
    # The step is not part of the seed: the same weights get the same score, and the variants the same noise.
    generators.seed_all(generators.derive(run.seed, "validation", purpose, run.rank, index), run.device)


@contextmanager
def _apart_from_training(run: Run) -> Iterator[None]:
    with generators.forked(run.device), eval_mode(run.model), torch.no_grad():
        yield


@contextmanager
def _weights(run: Run, variant: str | None) -> Iterator[None]:
    with run._holding(variant), run._engine.gathered():
        yield


@contextmanager
def _collecting(run: Run, metrics: Metrics) -> Iterator[None]:
    before, run.metrics = run.metrics, metrics
    try:
        yield
    finally:
        run.metrics = before
