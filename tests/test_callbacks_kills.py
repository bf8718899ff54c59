"""Every callback at once, in real processes that are killed: alone, under DDP and under FSDP."""

import json
import os
import signal

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import TensorDataset

from treadle import callbacks as c
from treadle.checkpointing import Checkpointer, list_steps, read_checkpoint
from treadle.trainloop import Callback, Loader, Media, Preempted, Trainer

STRATEGIES = {"alone": (1, {}), "ddp": (2, {}), "fsdp": (2, {"strategy": "fsdp", "shard": nn.Linear})}
STEPS, POISONED = 20, 10


class Kill(Callback):
    """SIGKILL in a hook at a (rollbacks, step), with all that was saved so far durable."""

    def __init__(self, checkpointer, hook=None, when=None):
        def die(run, *arguments):
            if (run.rollbacks, run.step) == when:
                checkpointer.wait()
                run.ranks.barrier()
                os.kill(os.getpid(), signal.SIGKILL)

        if hook:
            setattr(self, hook, die)


def step(model, batch, run):
    inputs, targets, index = batch
    loss = (model(inputs + 0.01 * torch.randn_like(inputs)) - targets).square().mean()
    if model.training and index[0] // 16 + 1 == POISONED:
        loss = loss * torch.nan if run.is_main else loss
    return loss + 100.0 * (model.training and POISONED < index[0] // 16 + 1 <= POISONED + 2)


def sample(run, batch, result):
    outputs = run.model(torch.randn(4, 3))
    run.log({"sample": outputs.sum()})
    run.log_media("picture", Media("image", outputs[None]))


def train(folder, options, kill=(), seconds=3600):
    torch.compiler.reset()
    torch.manual_seed(0)
    inputs = torch.randn(512, 3)
    data = TensorDataset(inputs, inputs.sum(1, keepdim=True).sin(), torch.arange(512))
    model = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Dropout(0.1), nn.Linear(5, 1))
    checkpointer, ranks = Checkpointer(folder / "checkpoints"), int(os.environ["WORLD_SIZE"])
    callbacks = [
        c.NormMonitor(2),
        c.GradClip(0.5),
        # This backend changes the result, as a real one changes the rounding.
        c.Compile("3", start=9, backend=lambda graph, _: lambda *inputs: [1.01 * each for each in graph(*inputs)]),
        c.EMA(0.99),
        c.PostHocEMA(folder / "post_hoc", update_every=2, snapshot_every=3),
        c.EveryN(3, sample, at_start=True, weights="ema"),
        c.EveryN(function=sample, every_s=3600),
        c.TensorBoard(folder / "board", strict=True),
        c.JSONLines(folder / "log.jsonl"),
        c.Progress(),
        c.Throughput(),
        c.EarlyStopping("val_ema/loss", patience=10),
        c.TimeLimit(seconds=seconds if os.environ["RANK"] == str(ranks - 1) else 3600),
        c.Profiler(folder / "profile", start=1, steps=1),
        c.Watchdog(300),
        c.SpikeRollback(window=5, patience=3, threshold=30),
        Kill(checkpointer, *kill),
    ]
    options = {"checkpoint_every": 4, "validate_every": 4, "log_every": 2, "device": "cpu", **options}
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    trainer = Trainer(model, optimizer, step, callbacks=callbacks, checkpointer=checkpointer, **options)
    run = trainer.fit(Loader(data, 16 // ranks), Loader(TensorDataset(*data[:8]), 4), steps=STEPS)
    return run.full_weights("ema")


def left_behind(folder):
    """The tensors of the last checkpoint, and everything else that does not depend on a clock."""
    state = read_checkpoint(folder / "checkpoints", entries=["model", "optimizer", "ema", "post_hoc_ema"]).state
    state["optimizer"] = state["optimizer"]["state"]
    board = EventAccumulator(str(folder / "board"), {"images": 0}, purge_orphaned_data=False).Reload()
    curves = {tag: [(each.step, each.value) for each in board.Scalars(tag)] for tag in board.Tags()["scalars"]}
    lines = [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]
    plain = read_checkpoint(folder / "checkpoints", entries=["run", "early_stopping", "spike_rollback"]).state
    logged = plain["run"].pop("logged")
    return state, {
        "state": plain,
        # As text, because a skipped step's gradient norm is NaN.
        "logged": {name: repr(value) for name, value in logged.items() if not name.startswith("throughput")},
        "curves": {tag: repr(points) for tag, points in curves.items() if not tag.startswith("throughput")},
        "pictures": [(each.step, each.encoded_image_string) for each in board.Images("picture")],
        "lines": [{**line, "time": None} for line in lines if "throughput/steps_per_s" not in line],
        "snapshots": {path.name: path.read_bytes() for path in (folder / "post_hoc").glob("*.safetensors")},
    }


def whole_run_then_one_out_of_time_and_killed(folder, options):
    train(folder / "whole", options)
    with pytest.raises(Preempted):  # Only the last rank's time is up.
        train(folder / "broken", options, seconds=1e-6)
    assert list_steps(folder / "broken" / "checkpoints") == [0, 1]
    train(folder / "broken", options, ("on_step_end", (0, 11)))  # In the middle of the spike.


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_killed_again_and_again_it_ends_as_the_unbroken_run(launch, tmp_path, strategy):
    (ranks, options), folder = STRATEGIES[strategy], tmp_path / "broken"
    job = launch(whole_run_then_one_out_of_time_and_killed, tmp_path, options, ranks=ranks)
    assert -signal.SIGKILL in job.wait(), job.stderr()
    # Just after the rollback; and past the compile step, between a validation and its checkpoint.
    kills = [("on_step_start", (1, 8)), ("on_checkpoint_start", (1, 16))]
    for kill in kills if ranks == 1 else kills[1:]:
        job = launch(train, folder, options, kill, ranks=ranks)
        assert -signal.SIGKILL in job.wait(), job.stderr()
    averages = launch(train, folder, options, ranks=ranks).results()

    (tensors, rest), (expected_tensors, expected_rest) = left_behind(folder), left_behind(tmp_path / "whole")
    torch.testing.assert_close(tensors, expected_tensors, rtol=0, atol=0)
    assert rest == expected_rest
    assert (rest["state"]["run"]["step"], rest["state"]["run"]["rollbacks"]) == (STEPS, 1)
    assert [step for step, _ in rest["pictures"]] == [1, 3, 6, 9, 12, 15, 18]
    if strategy == "fsdp":  # The sharded averages also load into one process.
        averages += launch(train, folder, {}).results()
    for average in averages:
        torch.testing.assert_close(average, {**tensors["model"], **tensors["ema"]["weights"]}, rtol=0, atol=0)
