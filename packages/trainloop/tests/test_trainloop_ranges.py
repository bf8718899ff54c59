import math

import numpy as np
import pytest
import torch
from trainloop_parts import network, pairs, regress, sgd

from treadle.trainloop import Binned, Loader, Mix, Phase, Ranks, Run, StepResult, Trainer, parameter_groups, schedule


class NoCheckpoints:
    keep_steps, keep_last = (), None


def trainer(step=regress, **options):
    model = network()
    return Trainer(model, sgd(model), step, device="cpu", **options)


ARGUMENTS = [
    (trainer, "accumulate validate_every validation_batches log_every max_skips timeout_s"),
    (lambda **options: trainer(checkpointer=NoCheckpoints(), **options), "checkpoint_every checkpoint_every_s"),
    (lambda **options: trainer().fit([pairs(2)[:]], **options), "steps epochs"),
    (lambda **options: trainer().validate([pairs(2)[:]], **options), "batches"),
    (lambda **options: Run(network(), **options), "steps log_every"),
    (lambda **options: Run(network()).request_rollback(**options), "bad_steps"),
    (lambda **options: Loader(range(4), **options), "batch_size workers"),
    (lambda **options: Mix([range(4)], [1], **options), "length"),
    (lambda **options: Phase("a", network(), None, regress, **options), "start"),
    (lambda **options: schedule(sgd(network()), **options), "warmup steps floor power gamma"),
    (lambda milestones: schedule(sgd(network()), milestones=[milestones]), "milestones"),
    (lambda **options: parameter_groups(network(), **options), "weight_decay"),
    (lambda rate: parameter_groups(network(), weight_decay=0, rates={"0": rate}), "rate"),
    (lambda **options: Binned(torch.ones(1), torch.ones(1), **options), "bins"),
]
CALLS = {f"{index}-{name}": (call, name) for index, (call, names) in enumerate(ARGUMENTS) for name in names.split()}


@pytest.mark.parametrize("case", CALLS)
def test_a_number_that_can_mean_nothing_is_refused_by_name(case):
    call, name = CALLS[case]
    for value in (math.nan, -math.inf, -1, True):
        with pytest.raises(ValueError, match=name):
            call(**{name: value})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Loader(range(4), workers=10**6), "workers is 1000000; .* from 0 to 1024"),
        (lambda: Loader(range(4), 2.5), "batch_size is 2.5; it must be a whole number"),
        (lambda: Loader(range(4), seed=math.nan), "seed is nan"),
        (lambda: Loader(range(2), weights=[1e308, 1e308]), "too large"),
        (lambda: Mix([range(4)], [1], length=10**30), "length is"),
        (lambda: Ranks("cpu", timeout_s=math.inf), "timeout_s is inf"),
        (lambda: schedule(sgd(network()), warmup=math.inf), "warmup is inf"),
        (lambda: Binned(torch.ones(1), torch.ones(1), low=1.0), "must be finite, and differ"),
        (lambda: trainer(lambda *pair: StepResult(regress(*pair), weight=-1)).fit([pairs(2)[:]], steps=1), "weight -1"),
    ],
)
def test_other_numbers_out_of_range(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_numbers_as_scripts_write_them_are_taken():
    schedule(sgd(network()), "cosine", warmup=0.1 * 25, steps=1e5)
    options = {"log_every": 1e1, "max_skips": math.inf, "seed": np.int64(-1)}
    assert trainer(**options).fit(Loader(pairs(4), np.int64(2)), steps=math.inf, epochs=2.0).step == 4
