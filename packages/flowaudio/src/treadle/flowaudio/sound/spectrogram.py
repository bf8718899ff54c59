"""Making a picture of a sound."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from treadle.flowaudio.chunks import in_chunks
from treadle.flowaudio.sound.audio import Audio
from treadle.flowaudio.sound.mel import LogMel

_MAX_WIDTH = 2048
_COLOURS = np.array([(0, 0, 5), (70, 15, 110), (185, 55, 120), (250, 140, 95), (252, 250, 195)])


def spectrogram(audio: Audio) -> NDArray[np.uint8]:
    """Return the log-mel as an RGB (height, width, 3) picture, with time to the right and pitch upwards.

    Colours span a fixed 90 dB, so that two pictures compare. Past 2,048 frames, a column is the loudest of several.
    """
    rate = 16_000 if audio.sample_rate <= 16_000 else 44_100
    wave = Audio(torch.atleast_2d(audio.samples).mean(0).cpu(), audio.sample_rate).resample(rate).samples
    front_end = LogMel(rate)
    wave = F.pad(wave, (0, max(-len(wave) % front_end.hop, front_end.fft_size - len(wave))))
    mel = in_chunks(front_end, wave[None], size=1024 * front_end.hop, margin=2 * front_end.hop)
    mel = F.max_pool1d(mel, math.ceil(mel.shape[2] / _MAX_WIDTH), ceil_mode=True)[0]
    decibels = mel.flip(0).numpy() * (20 * front_end.log_base / math.log(10))
    stops = np.linspace(-80, 10, len(_COLOURS))
    picture = np.stack([np.interp(decibels, stops, channel) for channel in _COLOURS.T], axis=-1).astype(np.uint8)
    return picture.repeat(2, axis=0).repeat(2 if picture.shape[1] <= _MAX_WIDTH // 2 else 1, axis=1)
