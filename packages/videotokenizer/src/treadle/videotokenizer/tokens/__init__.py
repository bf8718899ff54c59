"""Turning clips of any length and size into tokens and back, and keeping tokens in files.

coding.py        runs a clip through the network, whole or as a stream, as `CodingOptions` say.
checks.py        refuses pixels, tokens and shapes that a model cannot take.
chunks.py        regroups a stream's chunks into the lengths that the network takes.
padding.py       pads a clip to whole tokens, or a window as NVIDIA's tools do.
tiles.py         codes a large picture as blended tiles.
tensor_files.py  writes safetensors files piece by piece.
token_file.py    `TokenFile`: the file format, and the fingerprint of the model that wrote it.
"""
