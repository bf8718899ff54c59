"""The networks, as plain modules with the keys of MMAudio's checkpoints. They know nothing of files or training.

flow.py         `FlowNetwork`, the one that is trained: it predicts how noisy latents should move.
flow_layers.py  its blocks and layers.
flow_shape.py   `NetworkShape`: its sizes.
vae.py          `AudioVAE`: log-mel frames to latents and back.
vocoder.py      `Vocoder`: log-mel frames to samples.
synchformer.py  `Synchformer`: video frames to tokens that say when things happen.
weights.py      builds any of them around a state dict.
"""
