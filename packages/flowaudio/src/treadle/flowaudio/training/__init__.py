"""Training and fine-tuning: `train(TrainConfig.from_arguments("run_dir=runs/a", "steps=500"))`."""

import lazy_loader

# The public names are listed in __init__.pyi. Each is imported on first use, so `--help` does not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
