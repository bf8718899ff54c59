"""Read, write and mux video. Frames are upright 8-bit RGB arrays, shaped (frames, height, width, 3).

files.py      which files count as media, as their masks or as shards, and where the sample clips are.
shards.py     `MediaShards`: gives the members of tar shards as files.
captions/     reads captions from tables and text files.
probing.py    `probe`: finds out what a file holds.
reader.py     `Video`: reads frames in order, by index or by time.
playing.py    gives one frame for each time stamp, in spite of uncoded frames and damage.
seeking.py    seeks, and checks where the decoder arrived.
decoding.py   decodes a picture's packets, and converts its frames.
images.py     reads the images that FFmpeg cannot, with Pillow.
listening.py  `read_sound`: reads sound, in step with the picture.
clock.py      makes the time stamps of joined recordings steady.
opening.py    opens a file, and chooses its tracks.
tensors.py    converts frames to tensors and back.
writer.py     `VideoWriter`: writes frames as they come.
muxing.py     `add_sound`: gives a video new sound.
sound.py      encodes or copies the sound of an output.

This package imports no model code, and only tensors.py and the opening of shards import torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)  # The names are in __init__.pyi.
