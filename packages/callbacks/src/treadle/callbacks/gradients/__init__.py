"""Measuring and clipping gradients.

grad_clip.py     `GradClip`: clips them, and skips an update if they are not finite.
norm_monitor.py  `NormMonitor`: logs the norms of gradients and weights.
norms.py         computes norms, of sharded tensors too.
"""
