"""Finding a model's files, and reading them into weights with the published keys. Nothing in a file is ever run.

sources.py       tells what kind of source a user named, and hands it to one of the readers below.
layouts.py       which files make a model, in a folder or a hub repo.
hub.py           fetches those files from the hub.
model_folder.py  reads and writes Treadle's model folders, and reads its runs.
nvidia.py        reads NVIDIA's archives and checkpoints, and plain state dicts.
diffusers.py     reads diffusers' folders.
weights.py       `FoundWeights`: what a reader returns, and which architecture that is.
keys.py          the spellings of keys, and how a set of weights differs from a model's.
registry.py      which network each kind of config builds.
"""
