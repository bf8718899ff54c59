"""Weights outside a folder of checkpoints: finished models, run folders, and other tools' files.

model_folder.py       a finished model, as `config.json` and `model.safetensors`.
model_card.py         `ModelCard`: where its weights came from, as its `README.md`.
run_folder.py         finds the weights in the folder that a `train` command leaves.
hub.py                downloads from the Hugging Face hub, trying its cache first.
weights.py            `read_weights`, for any single file of weights, and the writer of safetensors files.
torch_file.py         reads a `torch.save` file without running its code.
dcp_files.py          does the same for a folder of `torch.distributed.checkpoint`.
adapters.py           the keys of peft's adapters, live and saved.
convert.py            converts between other tools' files, checkpoints and single files.
source.py             what `convert` has read, and how a plain dict is sorted into entries.
from_lightning.py     sorts what a Lightning file has beyond that.
from_transformers.py  sorts a folder of the Hugging Face Trainer.
from_dcp.py           sorts a folder of `torch.distributed.checkpoint`.
export.py             lays the average over the model, or cuts the model down to its peft adapter.
"""
