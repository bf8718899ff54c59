"""Everything optional in a training run. Each callback resumes exactly, and works alone, under DDP and FSDP.

every_n.py    `EveryN`: periodic work, and the simplest callback to read first.
gradients/    measuring and clipping gradients.
averaging/    averaging the weights.
logs/         showing progress, and recording numbers and media.
guards/       stopping a run, rolling it back, and showing where it hangs.
speed/        measuring and raising its speed.
checks.py     checks the callbacks' arguments, and tells the user what is wrong.
sharding.py   treats whole and sharded tensors alike.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)  # The names are in __init__.pyi.
