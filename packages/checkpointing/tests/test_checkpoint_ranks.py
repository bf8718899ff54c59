"""Real gloo ranks. Each launch checks several things, since starting one is the cost."""

import contextlib
import copy
import os
import signal
import warnings

import pytest
import torch
import torch.distributed as dist
from checkpoint_support import (
    Box,
    assert_same,
    flip,
    full_disk,
    gathered,
    load_stamp,
    names,
    network,
    processes,
    slow_disk,
    stamped,
    train,
)
from safetensors.torch import load_file
from torch import nn

from treadle.checkpointing import (
    Checkpointer,
    CheckpointError,
    CheckpointWarning,
    FolderInUseError,
    PerRank,
    load_weights,
    read_checkpoint,
)


def run_rank(function, rank, size, store, folder):
    early = Checkpointer(folder)  # Built before the process group, as under a trainer.
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=size)
    function(early, folder, rank, size)


def launch(function, size, folder):
    store = folder.parent / f"{function.__name__}{size}"
    children = [processes.Process(target=run_rank, args=(function, rank, size, store, folder)) for rank in range(size)]
    try:
        for child in children:
            child.start()
        for child in children:
            child.join(120)
        return [child.exitcode for child in children]
    finally:
        for child in children:
            child.kill()


class Position(Box):
    per_rank = True

    def load_rank_states(self, states):
        self.state = states


def whole(value):
    if isinstance(value, dict):
        return {key: whole(item) for key, item in value.items()}
    return gathered(value) if hasattr(value, "full_tensor") else copy.deepcopy(value)


def sharded_state(seed, rank, size):
    """Seven rows split unevenly, and the last layer's single row leaves some ranks with nothing."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    model, columns = network(seed), torch.arange(15.0).reshape(3, 5) + seed
    if size > 1:
        mesh = init_device_mesh("cpu", (2, 2) if size == 4 else (size,), mesh_dim_names=("a", "b")[: 1 + (size == 4)])
        fully_shard(model, mesh=mesh)
        columns = distribute_tensor(columns, mesh, {2: [Shard(0)], 3: [Shard(1)], 4: [Shard(1), Replicate()]}[size])
    shadow = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    return {
        "model": model,
        "optimizer": torch.optim.AdamW(list(model.parameters())[:: -1 if seed else 1]),
        "ema": Box({"shadow": shadow, "columns": columns}),
        "position": Position((seed, rank)),
        "noise": PerRank(torch.full((2,), seed + rank)),
    }


def shared_values(state):
    """The optimizer's moments go by name, since a fresh one has its parameters in the opposite order."""
    moments = {name: state["optimizer"].state.get(each) for name, each in state["model"].named_parameters()}
    return whole({"model": state["model"].state_dict(), "optimizer": moments, "ema": state["ema"].state})


def save_sharded(checkpoints, folder, rank, size):
    state = sharded_state(0, rank, size)
    train(state["model"], state["optimizer"], 2)
    expected = shared_values(state)
    with slow_disk():
        checkpoints.save(1, state)
        train(state["model"], state["optimizer"])  # Training's collectives run while the write is in flight.
    fresh = sharded_state(5, rank, size)
    assert checkpoints.load(fresh) == 1
    assert (fresh["position"].state, fresh["noise"].value.tolist()) == ((0, rank), [rank, rank])
    train(fresh["model"], fresh["optimizer"])
    assert_same(shared_values(fresh), shared_values(state))
    if rank == 0:
        torch.save(expected, folder.parent / "expected.pt")
    checkpoints.close()


def load_resharded(checkpoints, folder, rank, size):
    expected, state = torch.load(folder.parent / "expected.pt"), sharded_state(5, rank, size)
    before = shared_values(state)
    with pytest.raises(KeyError if rank == size - 1 else CheckpointError, match="refused"):
        refuses = Position(None, refuse=[(0, old) for old in range(3)] if rank == size - 1 else None)
        refuses.load_rank_states = refuses.load_state_dict
        checkpoints.load({name: state[name] for name in before} | {"position": refuses})
    assert_same(shared_values(state), before)
    with pytest.warns(CheckpointWarning, match="'noise' is left as it is"):
        assert checkpoints.load(state) == 1
    assert_same(shared_values(state), expected)
    assert (state["position"].state, state["noise"].value[0]) == ([(0, 0), (0, 1), (0, 2)], 5 + rank)
    assert type(state["ema"].state["columns"]) is type(state["model"][0].weight.data)
    empty, other = Box(), sharded_state(6, rank, size)["model"]
    checkpoints.load({"ema": empty})
    assert_same(empty.state, expected["ema"])
    load_weights(other, folder, strict=True)
    assert_same(whole(other.state_dict()), expected["model"])
    with Checkpointer(folder.parent / f"from{size}") as again:
        again.save(1, state)
    stored = read_checkpoint(again.folder, entries=list(expected)).state
    moments = [each for _, each in sorted(stored["optimizer"]["state"].items(), reverse=True)]
    stored["optimizer"] = dict(zip(expected["optimizer"], moments, strict=True))
    assert_same(whole(stored), expected)
    train(state["model"], state["optimizer"])


def test_what_three_ranks_saved_loads_on_any_number(tmp_path):
    folder = tmp_path / "run"
    assert launch(save_sharded, 3, folder) == [0] * 3
    stored = [load_file(path) for path in folder.glob("*/model.*.safetensors")]
    assert len(stored) == 3
    assert sum(t.numel() for file in stored for t in file.values()) == sum(
        t.numel() for t in network().state_dict().values()
    )
    assert launch(load_resharded, 2, folder) == [0] * 2
    assert launch(load_resharded, 4, folder) == [0] * 4
    load_resharded(Checkpointer(folder), folder, 0, 1)


class Gathered(Box):
    def state_dict(self):
        dist.barrier()


def replicated_and_failing(checkpoints, folder, rank, size):
    def state(stamp, length=64):
        return stamped(stamp) | {"own": PerRank(torch.full((length,), stamp))}

    wrapped = torch.compile(nn.parallel.DistributedDataParallel(network(0)), backend="eager")
    with Checkpointer(folder.parent / "ddp") as other:
        other.save(1, {"model": wrapped})
        plain, again = network(1), nn.parallel.DistributedDataParallel(network(2))
        for model in (plain, again):
            other.load({"model": model})
        assert_same(plain.state_dict(), network(0).state_dict())
        assert_same(again.module.state_dict(), network(0).state_dict())
    assert names(folder.parent / "ddp/step_000000001") == ["manifest.json", "model.json", "model.safetensors"]

    for step in (1, 2):
        checkpoints.save(step, state(step))
    checkpoints.wait()
    with pytest.raises(FolderInUseError):
        Checkpointer(folder).claim()
    with pytest.raises(FolderInUseError):
        Checkpointer(folder).save(3, {"gathered": Gathered()})
    with pytest.raises(CheckpointError, match="does not see the same folder"):
        Checkpointer(folder if rank == 0 else folder.parent / "own disk").load(state(0))
    with full_disk() if rank == 1 else contextlib.nullcontext():
        checkpoints.save(3, state(3, 10_000))
        with pytest.raises(CheckpointError, match="File too large"):
            checkpoints.wait()
    for call in (lambda: checkpoints.save(3, state(3)), lambda: checkpoints.load({}), lambda: checkpoints.rewind(2)):
        with full_disk():
            checkpoints.save(3, state(3, 10_000))
            if rank == 0:  # It alone hears of the failure, and carries on.
                with contextlib.suppress(CheckpointError):
                    checkpoints.close()
            with pytest.raises(CheckpointError, match="File too large"):
                call()
    with pytest.raises(ValueError, match=r"state\['own'\]"):
        checkpoints.save(3, {"own": PerRank(object() if rank == 1 else 0)})
    with pytest.raises(CheckpointError, match="rank 1 saves"):
        checkpoints.save(3 + rank, state(3))
    with pytest.raises(CheckpointError, match="Wrap it in PerRank"):
        checkpoints.save(3, {"model": nn.Linear(1, 1 + rank)})
    checkpoints.check(state(3))
    with pytest.raises(ValueError, match=r"state\['own'\]"):
        checkpoints.check({"own": PerRank(object() if rank == 1 else 0)})
    with pytest.raises(CheckpointError, match="Wrap it in PerRank"):
        checkpoints.check({"model": nn.Linear(1, 1 + rank)})
    assert checkpoints.steps() == [1, 2]

    if rank == 1:
        flip(folder / "step_000000002/own.rank1.safetensors")
        with Checkpointer(folder.parent / "alone", collective=False) as alone:
            alone.save(1, stamped(1))
    with warnings.catch_warnings(record=True) as caught:
        assert checkpoints.load(state(0)) == 1
    assert "own.rank1.safetensors" in str(caught[0].message)
    checkpoints.rewind(1)
    assert checkpoints.steps() == [1]

    with slow_disk():
        checkpoints.save(4, state(4))
        dist.destroy_process_group()
    if rank == 0:  # The other rank never closes.
        checkpoints.close()


def test_ranks_write_replicated_state_once_and_fail_together(tmp_path):
    assert launch(replicated_and_failing, 2, tmp_path / "run") == [0, 0]
    assert load_stamp(tmp_path / "run") == (4, 4)
    assert load_stamp(tmp_path / "alone") == (1, 1)


def one_rank_dies(checkpoints, folder, rank, size):
    victim = int(folder.name)
    checkpoints.save(1, stamped(1))
    checkpoints.wait()
    survivors = dist.new_group([other for other in range(size) if other != victim])
    with slow_disk():
        checkpoints.save(2, stamped(2) | {"own": PerRank(rank)})
        dist.barrier()
        if rank == victim:
            os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(CheckpointError, match=f"rank {victim} has died"):
        checkpoints.close()
    dist.barrier(survivors)  # Neither needed the other to exit.


@pytest.mark.parametrize("victim", [0, 2])
def test_close_returns_when_a_rank_dies(tmp_path, victim):
    codes = launch(one_rank_dies, 3, tmp_path / str(victim))
    assert codes == [-signal.SIGKILL if rank == victim else 0 for rank in range(3)]
    assert load_stamp(tmp_path / str(victim)) == (1, 1)
