"""The tokenizer's networks: plain modules that know nothing of files or training.

Inside them every activation is (batch, frames, height, width, channels), and an image is a clip of one frame. In that
layout frames fold into the batch, and pointwise layers become matrix products, without a copy. Parameters have the
names and shapes of the published Cosmos checkpoints.
"""
