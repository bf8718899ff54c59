"""What makes a run go on exactly where it stopped.

names.py       the names under which a checkpoint holds the loop's state. They never change.
state.py       `TrainerState`: the loop's own state, and the list of a checkpoint's entries.
settings.py    compares a resumed run's settings with those in its checkpoint.
generators.py  seeds, forks and saves the global random generators.
saver.py       decides when to save, and calls the checkpointer.
best.py        saves when the metric that `keep_best` follows has improved.
preemption.py  turns a signal into a request to save and stop.
"""
