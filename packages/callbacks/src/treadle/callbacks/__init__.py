"""Resumable callbacks for long PyTorch runs: EMA, clipping, logging and more."""
