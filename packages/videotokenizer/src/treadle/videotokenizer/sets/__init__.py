"""Training sets of tokens: `videotokenizer encode` makes one from many videos, and `TokenDataset` reads it.

making.py    `make_set`: brings a set up to date, resumably and on any number of ranks.
cutting.py   `Cutting`: how a file is resized, cropped, resampled and cut into clips.
plan.py      finds the files' clips, and groups those that no shard has yet into shards and batches.
encoding.py  encodes one rank's shards.
workers.py   decodes batches of clips in threads.
shards.py    writes and reads a shard: the tokens of some clips.
manifest.py  writes and reads the manifest, which lists the set's clips.
dataset.py   `TokenDataset`.

docs/formats/token-set.md describes the files.
"""
