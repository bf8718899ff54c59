"""Turning a folder of media and captions into stored features, and reading those as a dataset.

media.py      lists a folder's videos and sounds, each with its captions.
shards.py     lists those of tar shards.
recording.py  reads stretches of a sound file in bounded memory.
decoding.py   cuts one file into clips.
workers.py    does that in threads, for several files at once.
encoding.py   runs the codec and the encoders on batches of clips.
extract.py    brings a feature store up to date, resumably and on any number of ranks.
plan.py       works out which files of a store stay, which are copied, and which are encoded.
groups.py     reads and writes a group: the shards and the index of a few files.
store.py      a whole store, ours or MMAudio's, for reading.
locks.py      keeps a second writer from a store, and any writer from one that is being read.
dataset.py    `FeatureDataset`, and opening one from a store or a media folder.
"""
