"""Weights in folders that are not only checkpoints."""
