"""Training and fine-tuning: `train(TrainConfig.from_arguments("run_dir=runs/a", "steps=500"))`.

config.py        `TrainConfig`: every key. The ready configs are in configs/.
idle_keys.py     names the keys that do nothing in a run.
recipe.py        `train`: builds the model, the data and the `Trainer`.
corpus.py        divides the files into training and validation.
index.py         finds and probes the files.
data.py          cuts samples from them, and makes batches.
shard_clips.py   divides tar shards, and cuts samples from them.
objective.py     the training and validation steps.
optimizers.py    Muon, SOAP and AdamW.
callbacks.py     widens masks, shows reconstructions, watches the Gram term and counts bad files.
results.py       writes the summary and the final model.
latent_stats.py  measures the latents' statistics on the training data.
exports.py       exports each checkpoint.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)  # The names are in __init__.pyi.
