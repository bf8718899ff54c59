"""Checkpoints for PyTorch that are atomic, checksummed and written in the background."""
