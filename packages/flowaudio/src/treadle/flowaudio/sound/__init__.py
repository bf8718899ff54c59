"""Sound as samples, as files and as pictures.

audio.py       `Audio`, and reading, resampling and writing it.
soundtrack.py  puts sound into a video file.
mel.py         `LogMel`: samples to log-mel frames, and back by Griffin-Lim; `spectrogram` makes a picture of them.
"""
