"""Turning a folder of media and captions into stored features, and reading those as a dataset.

media.py     lists a folder's videos and sounds, each with its caption.
tables.py    reads CSV, TSV and JSON Lines. It imports nothing of this package.
encoding.py  cuts one file into clips, and encodes them.
extract.py   writes a feature store, resumably and on any number of ranks.
store.py     the store's format, and reading ours and MMAudio's.
dataset.py   `FeatureDataset`, and opening one from a store or a media folder.
"""
