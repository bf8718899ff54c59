import itertools
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from treadle.trainloop.data.batch import LoadedBatch, map_tensors
from treadle.trainloop.data.feed import Feed
from treadle.trainloop.distributed.strategy import Strategy
from treadle.trainloop.metrics import Metrics
from treadle.trainloop.model.buffers import Buffers
from treadle.trainloop.model.modes import switched
from treadle.trainloop.resume import generators
from treadle.trainloop.resume.preemption import Preemption
from treadle.trainloop.run import Run
from treadle.trainloop.step import BoundStep, StepResult, add_to_means, as_result


@dataclass(frozen=True)
class EvaluationPass:
    """Runs a step function over one set of data, without training, on at most `limit` batches on each rank."""

    run: Run
    strategy: Strategy
    feed: Feed
    step: BoundStep
    limit: int | None

    def validate(self, preemption: Preemption | None = None) -> dict[str, float] | None:
        """Return the means over every sample, for the model's weights and for each variant of them.

        Returns None if any rank is preempted on the way.
        """
        run = self.run
        variants: list[str | None] = [None, *run.weight_variants]
        means = {variant: Metrics(run.ranks) for variant in variants}
        with (
            generators.forked(run.device),
            switched(run.model, run.model.eval),
            torch.no_grad(),
            _collecting(run, means[None]),
            closing(self.feed.first_epoch()) as batches,
            ExitStack() as on_exit,
        ):
            run.fire("on_validation_start")
            on_exit.enter_context(Buffers(run.model).kept())  # Some modules go on learning in eval mode.
            index = -1
            for index, batch in enumerate(itertools.islice(batches, self.limit)):
                if run.ranks.maximum([preemption is not None and preemption.signalled])[0]:
                    return None
                with _collecting(run, Metrics(run.ranks) if batch.is_padding else means[None]):
                    self._seed("batch", index)
                    run.fire("on_batch", batch.data)  # For padding too, as in training: the step may need its work.
                results = {variant: self._score(batch, index, variant, means[variant]) for variant in variants}
                if not batch.is_padding and (plain := results.pop(None)) is not None:
                    plain.variants = {str(variant): each for variant, each in results.items() if each is not None}
                    run.fire("on_validation_step_end", batch.data, plain)
        if index < 0:
            raise ValueError("The validation data gave no batches. It is empty, or an iterator that was read before.")
        return {
            f"{'val' if variant is None else f'val_{variant}'}/{name}": value
            for variant in variants
            for name, value in means[variant].compute().items()
        }

    def _score(self, batch: LoadedBatch, index: int, variant: str | None, means: Metrics) -> StepResult | None:
        """Run the step on one batch with one variant of the weights, and count its result in `means`."""
        run = self.run
        if batch.is_padding:
            means = Metrics(run.ranks)  # What padding adds is thrown away.
        with _collecting(run, means), run.weight_switch.callable_with(variant, run.weight_variants):
            if batch.is_padding and not self.strategy.model_communicates:
                return None
            self._seed("step", index)
            if (result := as_result(self.step.call(batch.data))) is not None:
                add_to_means(means, result, self.step.count(batch, result))
            return result

    def predict(self, weights: str | None) -> list[Any]:
        """Return what the step gives for each of this rank's batches, on the CPU."""
        outputs = []
        with self.run.evaluating(weights), closing(self.feed.first_epoch()) as batches:
            for index, batch in enumerate(itertools.islice(batches, self.limit)):
                if batch.is_padding and not self.strategy.model_communicates:
                    continue
                self._seed("step", index)
                output = self.step.call(batch.data)
                if not batch.is_padding:
                    outputs.append(map_tensors(lambda item: item.to("cpu"), output))
        return outputs

    def _seed(self, purpose: str, index: int) -> None:
        # The step count is not part of the seed: the same weights get the same score, and the variants the same noise.
        seed = generators.derive_seed(self.run.seed, "validation", purpose, self.run.ranks.data_parallel.rank, index)
        generators.seed_all(seed, self.run.device)


@contextmanager
def _collecting(run: Run, metrics: Metrics) -> Iterator[None]:
    """Send what a step function or a callback adds to `run.metrics` into `metrics` instead."""
    before, run.metrics = run.metrics, metrics
    try:
        yield
    finally:
        run.metrics = before
