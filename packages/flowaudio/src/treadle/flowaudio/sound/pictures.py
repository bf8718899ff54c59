"""Pictures of sounds."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from treadle.flowaudio.chunks import in_chunks
from treadle.flowaudio.sound.audio import Audio
from treadle.flowaudio.sound.mel import LogMel

_MAX_COLUMNS = 2048
_COLOURS = np.array([(0, 0, 5), (70, 15, 110), (185, 55, 120), (250, 140, 95), (252, 250, 195)])
_QUIETEST_DB, _LOUDEST_DB = -80, 10
_WIDTH, _HEIGHT = 480, 200  # Of the plot, in pixels.
_LEFT, _TOP, _RIGHT, _BOTTOM = 60, 28, 70, 40  # The margins around it.
_MARKED_HZ = (250, 500, 1000, 2000, 4000, 7000, 16_000)


def spectrogram(audio: Audio) -> NDArray[np.uint8]:
    """Return a sound's log-mel as an RGB (height, width, 3) picture, with time to the right and pitch upwards.

    Colours span a fixed 90 dB, so that two pictures compare. Past 2,048 frames, a column is the loudest of several.
    """
    rate = _analysis_rate(audio)
    wave, front_end = audio.mono().resample(rate).samples.cpu(), LogMel(rate)
    wave = F.pad(wave, (0, max(-len(wave) % front_end.hop, front_end.fft_size - len(wave))))
    mel = in_chunks(front_end, wave[None], size=1024 * front_end.hop, margin=2 * front_end.hop)
    mel = F.max_pool1d(mel, math.ceil(mel.shape[2] / _MAX_COLUMNS), ceil_mode=True)[0]
    picture = _coloured(mel.flip(0).numpy() * (20 * front_end.log_base / math.log(10)))
    return picture.repeat(2, axis=0).repeat(2 if picture.shape[1] <= _MAX_COLUMNS // 2 else 1, axis=1)


def draw_spectrogram(audio: Audio, title: str = "") -> Image.Image:
    """Return a Pillow image of a sound's log-mel spectrogram, with axes in seconds and hertz.

    The colours span a fixed 90 dB, so that two pictures can be compared.

    Args:
        audio: The sound. Its channels are averaged.
        title: Text to write above the plot.
    """
    image = Image.new("RGB", (_LEFT + _WIDTH + _RIGHT, _TOP + _HEIGHT + _BOTTOM), "white")
    image.paste(Image.fromarray(spectrogram(audio)).resize((_WIDTH, _HEIGHT)), (_LEFT, _TOP))
    pen, font, bottom = ImageDraw.Draw(image), ImageFont.load_default(12), _TOP + _HEIGHT

    def write(x: float, y: float, text: str, anchor: str) -> None:
        pen.text((x, y), text, "black", font, anchor)

    pen.text((_LEFT, _TOP - 8), " ".join(title.split())[:200], "black", ImageFont.load_default(15), "ls")
    for time_s in _marked_times_s(audio.duration_s):
        x = _LEFT + _WIDTH * time_s / audio.duration_s
        pen.line([(x, bottom), (x, bottom + 4)], "black")
        write(x, bottom + 6, f"{time_s:g}", "mt")
    write(_LEFT + _WIDTH / 2, bottom + 22, "time (s)", "mt")

    rate = _analysis_rate(audio)
    filters = LogMel(rate).filters
    centres_hz = filters @ torch.linspace(0, rate / 2, filters.shape[1]) / filters.sum(1)
    for hertz in (each for each in _MARKED_HZ if each < rate / 2):
        y = bottom - _HEIGHT * (float(np.interp(hertz, centres_hz, np.arange(len(filters)))) + 0.5) / len(filters)
        pen.line([(_LEFT - 4, y), (_LEFT, y)], "black")
        write(_LEFT - 6, y, f"{hertz} Hz", "rm")

    scale = np.linspace(_LOUDEST_DB, _QUIETEST_DB, _HEIGHT)[:, None].repeat(10, axis=1)
    image.paste(Image.fromarray(_coloured(scale)), (_LEFT + _WIDTH + 10, _TOP))
    for decibels in range(_QUIETEST_DB, _LOUDEST_DB, 20):
        y = bottom - _HEIGHT * (decibels - _QUIETEST_DB) / (_LOUDEST_DB - _QUIETEST_DB)
        write(_LEFT + _WIDTH + 24, y, f"{decibels} dB", "lm")
    return image


def _analysis_rate(audio: Audio) -> int:
    return 16_000 if audio.sample_rate <= 16_000 else 44_100


def _coloured(decibels: NDArray[np.floating]) -> NDArray[np.uint8]:
    stops = np.linspace(_QUIETEST_DB, _LOUDEST_DB, len(_COLOURS))
    return np.stack([np.interp(decibels, stops, channel) for channel in _COLOURS.T], axis=-1).astype(np.uint8)


def _marked_times_s(duration_s: float) -> list[float]:
    """Return round times, 1, 2 or 5 times a power of ten apart, that cut the sound into eight parts at most."""
    if not duration_s:
        return []
    unit = 10.0 ** math.floor(math.log10(duration_s / 8))
    step = next(unit * factor for factor in (1, 2, 5, 10) if 8 * unit * factor >= duration_s)
    return [index * step for index in range(int(duration_s / step + 1e-9) + 1)]
