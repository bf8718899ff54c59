"""Sound as samples, as files and as pictures.

audio.py        `Audio`, and reading, resampling and writing it.
soundtrack.py   puts sound into a video file.
mel.py          `LogMel`: samples to log-mel frames, and back by Griffin-Lim.
spectrogram.py  makes a picture of a sound.
"""
