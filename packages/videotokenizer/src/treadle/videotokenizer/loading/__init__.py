"""Finding a model's files, and reading them into weights with the published keys. Nothing in a file is ever run.

sources.py         finds a model's files, on disk or on the hub, and hands them to one of the three readers below.
model_folder.py    reads and writes Treadle's model folders, and reads its runs.
nvidia.py          reads NVIDIA's archives and checkpoints, and plain state dicts.
diffusers.py       reads and writes diffusers' folders.
weights.py         `FoundWeights`: what a reader returns, and which network that fits.
encoder_sample.py  tells whether an encoder is still the one that its latent statistics were loaded with.
"""
