"""The live objects that a checkpoint saves and restores. Nothing here knows of files.

entry.py     `Entry`: takes one object's state, gives it another, and can undo that.
wrappers.py  keeps the prefixes of `torch.compile` and DDP out of the keys.
shards.py    where a rank's shard of a DTensor lies in the whole.
trees.py     walks the nested containers of a state.
"""
