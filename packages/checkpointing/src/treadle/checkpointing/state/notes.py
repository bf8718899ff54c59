"""What a checkpoint notes beside an entry's state, so that a load can fit that state to a newly built object."""

from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from treadle.checkpointing.state.buffers import buffer_notes
from treadle.checkpointing.state.entry import Stored, target_of
from treadle.checkpointing.state.history import first_sight
from treadle.checkpointing.state.parameters import ParameterNames, optimizer_notes
from treadle.checkpointing.state.schedulers import scheduler_notes


def take_notes(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return the notes of each entry that has any. Call this after `state_dict`, on which FSDP puts its shards back."""
    targets = {name: target_of(given) for name, given in state.items()}
    names = ParameterNames(targets if any(isinstance(each, Optimizer) for each in targets.values()) else {})
    notes: dict[str, Any] = {}
    for name, target in targets.items():
        if isinstance(state[name], Stored):
            notes[name] = state[name].notes
        elif isinstance(target, nn.Module):
            notes[name] = buffer_notes(target)
        elif isinstance(target, Optimizer):
            notes[name] = optimizer_notes(target, names)
        elif isinstance(target, LRScheduler):
            notes[name] = scheduler_notes(target)
    return notes


def note_start(state: Mapping[str, Any]) -> None:
    """Remember the modules' buffers and the optimizers' groups as the script built them, before a load."""
    for target in map(target_of, state.values()):
        if isinstance(target, nn.Module):
            buffer_notes(target, loading=True)
        elif isinstance(target, Optimizer):
            first_sight(target, len(target.param_groups), loading=True)
