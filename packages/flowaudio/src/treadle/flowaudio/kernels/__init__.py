"""Faster ways for a CPU to compute some layers. They give what plain torch gives, to rounding.

switch.py    `use_tuned_kernels`, the one place that decides whether a kernel runs.
prepared.py  swaps the flow network's wide layers for faster ones, while it samples.
winograd.py  the flow network's wide convolutions, with half the multiplications.
snake.py     the vocoder's activation, in chunks that fit the CPU's cache.
"""
