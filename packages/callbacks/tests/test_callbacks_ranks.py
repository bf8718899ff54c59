"""Two real ranks against one process that sees all their samples."""

import json
import math
import os
import time
from contextlib import nullcontext

import pytest
import torch
from callbacks_parts import Clock, fit, hooks, network, pairs, same_bits, trainer_for
from torch import nn

from treadle.callbacks import (
    EMA,
    Compile,
    EveryN,
    GradClip,
    JSONLines,
    NormMonitor,
    PostHocEMA,
    Progress,
    SpikeRollback,
    TensorBoard,
    Throughput,
    every_n,
)
from treadle.trainloop import Loader, Media, StepResult

# The last layer has one row, so under FSDP rank 1's shard of it is empty.
ENGINES = {"ddp": {}, "fsdp": {"strategy": "fsdp"}, "fsdp-blocks": {"strategy": "fsdp", "shard": nn.Linear}}
CLIPS = [{"max_norm": 0.05}, {"max_norm": 0.05, "norm_type": math.inf}, {"max_value": 0.02}]


def numbers(folder, batch_size, options):
    """What must not depend on the number of ranks."""
    found = {}
    for index, clip in enumerate(CLIPS):
        outputs = []

        def sample(run, batch, result, outputs=outputs):
            outputs.append(run.model(pairs(2)[:][0]))
            with run.evaluating("ema"):
                outputs.append(run.model(pairs(2)[:][0]))
            outputs.append(run.model(pairs(2)[:][0]))

        post_hoc = PostHocEMA(folder / str(index), snapshot_every=2)
        callbacks = [NormMonitor(5), GradClip(**clip), EMA(0.8), post_hoc, EveryN(2, sample)]
        if index == 0:
            callbacks.append(Compile(["0", "2"], start=2, backend="eager"))
        run = fit(callbacks, 5, batch_size=batch_size, validate_every=2, **options)
        logged = {name: torch.tensor(value) for name, value in run.logged.items()}
        found[index] = run.full_weights(), run.full_weights("ema"), post_hoc.synthesize(0.08), outputs, logged
    return found


def a_fault_in_one_shard_is_named_on_every_rank(folder, options):
    def poison(run, optimizer):
        gradient = run.model[0].weight.grad
        if not options:
            gradient[-1] = math.nan
        elif run.rank == 1:
            gradient.to_local()[-1] = math.nan

    for clip in CLIPS:
        with pytest.raises(FloatingPointError, match=r"not finite in 0\.weight\.$"):
            run = trainer_for([hooks(before_update=poison), GradClip(**clip, non_finite="raise")], **options).run
            run.model[0].weight.grad = torch.zeros_like(run.model[0].weight)
            run.model[2].weight.grad = torch.zeros_like(run.model[2].weight)
            run.approve_update(torch.zeros(()))


def the_swap_is_undone_on_an_error(folder, options):
    run = fit([EMA()], 3, **options)
    before = run.full_weights()
    with pytest.raises(ZeroDivisionError), run.evaluating("ema"):
        raise ZeroDivisionError
    same_bits(run.full_weights(), before)


def one_ranks_clock_fires_all(folder, options):
    clock, fired = Clock(), []
    every_n.time = clock
    ticking = clock.ticking(lambda step: int(os.environ["RANK"]))
    fit([ticking, EveryN(function=lambda run, *_: fired.append(run.ranks.gather(run.step)), every_s=3)], 7, **options)
    every_n.time = time
    assert fired == [[3, 3], [6, 6]]


def the_barrier_waits_for_rank_zero(folder, options):
    def slow_work(run, batch, result):
        if run.is_main:
            time.sleep(0.1)
            (folder / "sample").touch()

    seen = []
    look = hooks(on_step_end=lambda *_: seen.append((folder / "sample").exists()))
    fit([EveryN(1, slow_work, barrier=True), look], 1, **options)
    assert seen == [True]


def rank_zero_reports_for_all(folder, options):
    slow_data = hooks(on_step_start=lambda run: setattr(run, "checkpoint_stall_s", 7.0 * run.rank))
    callbacks = [slow_data, TensorBoard(folder / "board"), JSONLines(folder / "log"), Progress(), Throughput()]
    run = trainer_for(callbacks, network(), **options).fit(Loader(pairs(), 4), steps=2)
    assert run.logged["throughput/samples_per_s"] == pytest.approx(8 * run.logged["throughput/steps_per_s"])
    assert run.logged["throughput/checkpoint_stall_s"] == 7


def sharded_media_say_how_to_gather_them(folder, options):
    def show(run, batch, result):
        run.log_media("weights", Media("histogram", run.model[0].weight))

    with pytest.warns(UserWarning, match="full_tensor") if options and os.environ["RANK"] == "0" else nullcontext():
        fit([hooks(on_step_end=show), TensorBoard(folder / "histograms")], 1, **options)


def one_ranks_empty_batches_are_no_spike_but_its_nan_is(folder, options):
    def step(model, batch, run):
        loss = model(batch[0]).sum()
        if run.step < 3:
            return StepResult(loss, weight=0) if options else None if run.rank else loss
        return loss * math.nan if run.rank else loss

    requests = []
    pretend = hooks(setup=lambda run: setattr(run, "can_checkpoint", True))
    watch = hooks(on_step_end=lambda run, *_: requests.append(run.take_requests().rollback))
    fit([pretend, SpikeRollback(patience=2), watch], 5, step=step, **options)
    assert requests == [0, 0, 0, 0, 3]


def on_each_rank(folder, options):
    for scenario in (
        a_fault_in_one_shard_is_named_on_every_rank,
        the_swap_is_undone_on_an_error,
        one_ranks_clock_fires_all,
        the_barrier_waits_for_rank_zero,
        rank_zero_reports_for_all,
        sharded_media_say_how_to_gather_them,
        one_ranks_empty_batches_are_no_spike_but_its_nan_is,
    ):
        scenario(folder, options)
    return numbers(folder, 4, options)


@pytest.mark.parametrize("engine", ENGINES)
def test_two_ranks(launch, tmp_path, engine):
    job = launch(on_each_rank, tmp_path, ENGINES[engine], ranks=2)
    expected = numbers(tmp_path / "alone", 8, {})
    for found in job.results():
        torch.testing.assert_close(found, expected)
    assert len(list((tmp_path / "board").iterdir())) == 1
    assert sum("train/loss" in json.loads(line) for line in (tmp_path / "log").read_text().splitlines()) == 1
    assert ("step 2/2" in job.stderr(0), "step 2/2" in job.stderr(1)) == (True, False)
