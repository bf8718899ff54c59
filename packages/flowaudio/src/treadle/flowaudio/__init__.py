"""Sound for a video, a prompt or both, by flow matching. Loads MMAudio's checkpoints."""

import lazy_loader

# The public names are listed in __init__.pyi. Each is imported on first use, so `--help` does not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
