"""NVIDIA's Cosmos networks for video and images, with the parameter names and shapes of the published checkpoints.

architecture.py  `Architecture`: the settings of one network.
network.py       `CosmosNetwork`, which implements the interface.
halves.py        the encoder and the decoder.
blocks.py        their residual blocks and resampling stages.
attention.py     their attention over space and over time.
layers.py        their convolutions and norms.
wavelets.py      the Haar transform between pixels and channels.
linear_start.py  fits the first weights of a new network to a few clips.

Inside them every activation is (batch, frames, height, width, channels), and an image is a clip of one frame. In that
layout frames fold into the batch, and pointwise layers become matrix products, without a copy.
"""
