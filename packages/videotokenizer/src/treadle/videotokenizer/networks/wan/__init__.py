"""The VAEs of Wan 2.1 and 2.2, with the parameter names and shapes of Wan's own checkpoints.

architecture.py  `WanArchitecture`: the settings of one network.
network.py       `WanNetwork`, which implements the interface.
halves.py        the encoder and the decoder.
blocks.py        their residual blocks and attention.
resampling.py    their stages that halve or double the resolution, and Wan 2.2's shortcuts around those.
layers.py        their convolutions and norm.

Inside them every activation is (batch, frames, height, width, channels). Only convolutions look back in time, by two
frames at most, so a stream is exact at any length.
"""
