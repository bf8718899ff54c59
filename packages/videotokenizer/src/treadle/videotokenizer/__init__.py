"""Causal video and image tokenizers that load NVIDIA Cosmos checkpoints and stream clips of any length."""
