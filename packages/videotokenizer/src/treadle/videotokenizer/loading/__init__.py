"""Finding a model's files, and reading them into weights with the published keys. Nothing in a file is ever run.

sources.py           finds a model's files, on disk or on the hub, and hands them to one of the three readers below.
model_folder.py      reads and writes Treadle's model folders, and reads its runs.
nvidia.py            reads NVIDIA's archives and checkpoints, and plain state dicts.
diffusers.py         reads and writes diffusers' folders.
diffusers_cosmos.py  diffusers' names for a Cosmos network's keys and settings.
diffusers_wan.py     the same for Wan.
wan.py               the architecture and the statistics that go with one of Wan's own files.
weights.py           `FoundWeights`: what a reader returns, and which network that fits.
cards.py             what a model card says of a tokenizer, and of the published licences.
encoder_sample.py    tells whether an encoder is still the one that its latent statistics were loaded with.
"""
