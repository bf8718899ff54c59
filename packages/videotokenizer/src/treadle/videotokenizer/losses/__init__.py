"""The terms of the training loss.

masks.py        the mean and the root mean square under a loss mask, and that mask at any resolution.
perceptual.py   distances between the features of an image network.
flow.py         the distance between optical flows.
consistency.py  the disagreement between overlapping windows of a clip.
adversarial.py  the discriminator and its losses.

Videos are (batch, 3, frames, height, width) in [-1, 1], and a mask is (batch, 1, frames, height, width) in [0, 1].
Where the mask is 0, a reconstruction has no effect on any term and gets no gradient.
"""
