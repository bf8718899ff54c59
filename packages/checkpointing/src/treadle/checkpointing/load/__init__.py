"""The load path: from a folder of checkpoints back to live objects.

search.py    finds the newest checkpoint in which no rank meets damage.
assemble.py  allocates an entry's tensors, or this rank's shards, and works out which bytes fill them.
verify.py    reads those bytes from storage and checks them against their checksums.
apply.py     loads the states into the live objects: all of them on all ranks, or none.
partial.py   `read_checkpoint` and `load_weights`, which use the same steps without a `Checkpointer`.
"""
