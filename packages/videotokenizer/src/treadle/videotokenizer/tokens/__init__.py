"""Turning clips of any length and size into tokens and back, and keeping tokens in files.

options.py       `CodingOptions`: how a clip is cut up on its way through the network.
coding.py        runs a clip through the network, whole or as a stream.
chunks.py        regroups a stream's chunks into the lengths that the network takes.
padding.py       pads a clip to whole tokens, or a window as NVIDIA's tools do.
tiles.py         codes a large picture as blended tiles.
token_file.py    `TokenFile`: the file format, and the fingerprint of the model that wrote it.
latent_stats.py  `LatentStats`: the mean and deviation of a model's latents.
"""
