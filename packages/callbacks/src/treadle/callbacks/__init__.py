"""Everything optional in a training run. Each callback resumes exactly, and works alone, under DDP and FSDP."""

import lazy_loader

# The public names are listed in __init__.pyi. Each is imported on first use, so `--help` does not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
