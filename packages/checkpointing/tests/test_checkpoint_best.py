"""Which checkpoints are the best, what stays, and what it costs to know."""

import math
import random

import pytest
from checkpoint_support import slow_disk

from treadle.checkpointing import Checkpointer


@pytest.mark.parametrize("seed", range(6))
def test_the_best_are_foretold_and_kept_through_ties_restarts_and_rewinds(tmp_path, seed):
    draw = random.Random(seed)
    last, best, sign = draw.choice([1, 2, 5]), draw.choice([1, 2, 5]), draw.choice([1, -1])
    options = {"keep_last": last, "keep_every": 7, "keep_best": best, "mode": "min" if sign == 1 else "max"}
    checkpoints, stored, step = Checkpointer(tmp_path, monitor="loss", **options), {}, 0
    for _ in range(40):
        if draw.random() < 0.1:
            checkpoints.close()
            checkpoints = Checkpointer(tmp_path, monitor="loss", **options)
        if draw.random() < 0.1:
            step = max(0, step - 3)
            checkpoints.rewind(step)
            stored = {each: loss for each, loss in stored.items() if each <= step}
        step += draw.choice([0, 1, 1, 2])
        if step in stored:
            checkpoints.wait()  # The first save of this step may still prune a rival of the second.
        stored[step] = draw.choice([math.nan, math.inf, 1.0, 2.0, 2.0, draw.random()])
        ranked = sorted((sign * loss, each) for each, loss in stored.items() if not math.isnan(loss))
        winners = [each for _, each in ranked[:best]]
        assert checkpoints.is_among_best(step, {"loss": stored[step]}) == (step in winners)
        checkpoints.save(step, {"step": step}, metrics={"loss": stored[step]})
        newest = sorted(stored)[-last:]
        stored = {each: loss for each, loss in stored.items() if each in newest + winners or each % 7 == 0}
    checkpoints.close()
    assert checkpoints.steps() == sorted(stored)


def test_a_save_in_flight_competes_and_is_not_waited_for(tmp_path):
    assert not Checkpointer(tmp_path).is_among_best(1, {"loss": 0.0})
    with Checkpointer(tmp_path, keep_best=1, monitor="loss") as checkpoints, slow_disk():
        assert checkpoints.monitor == "loss"
        checkpoints.save(1, {"step": 1}, metrics={"loss": 2.0})
        assert [checkpoints.is_among_best(2, {"loss": loss}) for loss in (1.0, 2.0, 3.0)] == [True, False, False]
        assert not checkpoints.is_among_best(2, {"other": 0.0})
