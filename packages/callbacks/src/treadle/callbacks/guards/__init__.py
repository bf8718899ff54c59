"""Stepping in when a run stops improving, runs out of time, diverges or hangs.

stopping.py        `EarlyStopping` and `TimeLimit`: stop the run before its last step.
spike_rollback.py  `SpikeRollback`: goes back to a checkpoint when the loss diverges.
watchdog.py        `Watchdog`: shows where the run hangs.
"""
