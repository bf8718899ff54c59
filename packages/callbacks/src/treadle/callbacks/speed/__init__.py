"""Measuring and raising a run's speed.

throughput.py  `Throughput`: logs rates, waiting times and peak memory.
profiler.py    `Profiler`: records a few steps with `torch.profiler`.
compile.py     `Compile`: applies `torch.compile` from a chosen step on.
"""
