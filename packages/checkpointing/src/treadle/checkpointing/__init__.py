"""Checkpoints for PyTorch that are atomic, checksummed and written in the background."""

import lazy_loader

# The public names are listed in __init__.pyi. Each is imported on first use, so `--help` does not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
