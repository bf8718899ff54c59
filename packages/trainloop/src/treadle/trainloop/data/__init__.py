"""Turning a dataset into batches on the device, each with the position that a resume goes on from.

batch.py      `LoadedBatch` and `Position`, and functions that look inside a user's batch.
order.py      which samples make up each batch of a map-style dataset, and `Mix`.
loader.py     `Loader`: reads and collates those samples.
iterables.py  reads data that has an order of its own: an iterable dataset, a list of batches, a `DataLoader`.
nesting.py    finds the datasets and samplers inside one another.
workers.py    does the reading in other processes.
feed.py       `Feed`: what the trainer reads any of these through, epoch after epoch, on all ranks together.
device.py     moves the batches to the device.
"""
