"""Sound as samples, as files and as pictures.

audio.py       `Audio`, and reading, resampling and writing it.
soundtrack.py  puts sound into a video file.
stft.py        the short-time Fourier transform, and Griffin-Lim.
mel.py         `LogMel`: samples to log-mel frames, and back by Griffin-Lim.
bands.py       `BandPowers`: samples to the power in each band, and back with their level and pitch.
pictures.py    draws spectrograms.
"""
