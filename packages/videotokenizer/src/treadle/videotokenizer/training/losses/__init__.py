"""The terms of the training loss.

Videos are (batch, 3, frames, height, width) in [-1, 1], and a mask is (batch, 1, frames, height, width) in [0, 1].
Where the mask is 0, a reconstruction has no effect on any term and gets no gradient.
"""
