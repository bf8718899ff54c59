"""Turning a dataset into batches on the device, each with the position that a resume goes on from.

batch.py      `LoadedBatch` and `Position`, and `map_tensors`.
counting.py   how many samples a batch holds.
order.py      which samples make up each batch of a map-style dataset, and `Mix`.
loader.py     `Loader`: reads and collates those samples.
iterables.py  reads data that has an order of its own: an iterable dataset, a list of batches, a `DataLoader`.
sharing.py    keeps ranks with shares of their own in step, and warns if those shares are the same.
nesting.py    finds the datasets and samplers inside one another, for `set_epoch` and for fingerprints.
workers.py    does the reading in other processes, and reports their failures.
feed.py       `Feed`: what the trainer reads any of these through, epoch after epoch, on all ranks together.
device.py     moves the batches to the device.
"""
