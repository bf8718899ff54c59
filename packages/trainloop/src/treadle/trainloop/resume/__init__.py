"""What makes a run go on exactly where it stopped.

names.py       the names under which a checkpoint holds the loop's state. They never change.
state.py       `TrainerState`: the loop's own state, and the list of a checkpoint's entries.
settings.py    compares a resumed run's settings with those in its checkpoint.
generators.py  seeds, forks and saves the global random generators.
saver.py       `CheckpointerProtocol`, and the `Saver` that decides when to save and calls the checkpointer.
best.py        saves when the metric that `keep_best` follows has improved.
frozen.py      leaves frozen weights out of a checkpoint, and checks them on a load.
branch.py      starts a run from a checkpoint of another.
events.py      the log of starts, skips, rollbacks and changed settings.
losses.py      the recent losses, by which a replay knows that it is exact.
preemption.py  turns a signal into a request to save and stop.
"""
