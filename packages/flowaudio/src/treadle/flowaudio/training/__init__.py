"""Training and fine-tuning: `train(TrainConfig.from_arguments("run_dir=runs/a", "steps=500"))`.

config.py       `TrainConfig`, the keys of a run. The ready ones are in configs/.
unused_keys.py  finds the keys that are set and do nothing.
recipe.py       `train`: builds the `Trainer` and runs it.
start.py        the network that a run starts from.
data.py         splits and mixes the clips.
augment.py      changes their level, pitch and captions at random.
objective.py    the loss.
callbacks.py    generate previews and scores during a run.
results.py      writes the final model, any adapter, and the summary.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)  # The names are in __init__.pyi.
