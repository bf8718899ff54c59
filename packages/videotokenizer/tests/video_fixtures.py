"""Small media files, made with PyAV alone, and ways to look into them."""

import json
from fractions import Fraction

import av
import numpy as np

from treadle.videotokenizer.video import Video, probe, read_sound, sample_clips

RABBIT = sample_clips() / "rabbit.mp4"


def numbered(count, height=32, width=48):
    """Frames whose grey level gives their index."""
    return np.broadcast_to(
        (np.arange(count, dtype=np.uint8) * 5)[:, None, None, None], (count, height, width, 3)
    ).copy()


def numbers(frames):
    return [round(frame.mean() / 5) for frame in frames]


def encode(
    path,
    frames,
    *,
    codec="libx264",
    pixels="yuv420p",
    stamps_ms=None,
    options=None,
    prepare=None,
    click_s=None,
    sound_s=3,
):
    """Write a file with PyAV alone. `click_s` adds `sound_s` of sound that is silent up to that time."""
    with av.open(str(path), "w") as output:
        stream = output.add_stream(codec, rate=25, options=options or {})
        stream.height, stream.width, stream.pix_fmt = *frames.shape[1:3], pixels
        if stamps_ms is not None:
            stream.codec_context.time_base = Fraction(1, 1000)
        if prepare:
            prepare(stream)
        sound = None if click_s is None else output.add_stream("aac", rate=16000, layout="mono")
        for index, picture in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(picture, format="rgb24" if picture.shape[2] == 3 else "rgba")
            frame.pts = index if stamps_ms is None else stamps_ms[index]
            frame.time_base = Fraction(1, 25 if stamps_ms is None else 1000)
            output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
        if sound:
            frame = av.AudioFrame.from_ndarray(tone_from(click_s, sound_s), format="flt", layout="mono")
            frame.sample_rate, frame.pts, frame.time_base = 16000, 0, Fraction(1, 16000)
            output.mux(sound.encode(frame) + sound.encode(None))
    return path


def tone_from(start_s, length_s):
    time = np.arange(round(length_s * 16000)) / 16000
    return (0.5 * np.sin(2 * np.pi * 1000 * time) * (time >= start_s)).astype(np.float32)[None]


def sound_span(path):
    """When the tone starts and the sound ends, counted from the first picture."""
    with av.open(str(path)) as container:
        frames = list(container.decode(audio=0))
    wave = np.abs(np.concatenate([frame.to_ndarray()[0] for frame in frames]).astype(float))
    start_s = frames[0].time - probe(path).start_s
    return start_s + np.argmax(wave > wave.max() / 2) / frames[0].rate, start_s + len(wave) / frames[0].rate


def picture_packets(path):
    with av.open(str(path)) as container:
        return [bytes(packet) for packet in container.demux(video=0) if packet.size]


def remux(source, path, *, shift_s=0, edit=None, kinds=("video", "audio")):
    """Copy a file's packets, later by `shift_s`. `edit(packet, index in its stream)` may return other bytes."""
    with av.open(str(source)) as old, av.open(str(path), "w") as output:
        streams = {s.index: output.add_stream_from_template(s, opaque=True) for s in old.streams if s.type in kinds}
        counts = dict.fromkeys(streams, 0)
        for packet in old.demux():
            index = packet.stream.index
            if packet.size and index in streams:
                data = edit(packet, counts[index]) if edit else None
                counts[index] += 1
                if data != b"":
                    copy = av.Packet(data or bytes(packet))
                    ticks = round(shift_s / packet.time_base)
                    copy.pts, copy.dts = (None if t is None else t + ticks for t in (packet.pts, packet.dts))
                    copy.time_base, copy.duration = packet.time_base, packet.duration
                    copy.is_keyframe, copy.stream = packet.is_keyframe, streams[index]
                    output.mux(copy)
    return path


def sound_of(path):
    """The first channel of a file's sound, and its rate."""
    blocks = list(read_sound(path))
    return np.concatenate([samples[0] for samples, _ in blocks]), blocks[0][1]


def onsets_s(path):
    """When the sound gets loud after a quarter of a second of quiet."""
    samples, rate = sound_of(path)
    loud = np.flatnonzero(np.abs(samples) > 0.25)
    return (loud[np.diff(loud, prepend=-rate) > rate / 4] / rate).tolist()


def read_every_way(path):
    """Return all frames, having checked that every way to read gives the same."""
    video = Video.from_record(path, json.loads(json.dumps(probe(path).to_record())))
    whole = np.concatenate(list(video.chunks(7)))
    assert len(whole) == video.frames
    assert np.array_equal([frame for _, frame in video.sample_at([(video.times_s, whole.shape[1:3])])], whole)
    for start in range(0, video.frames, 1 + video.frames // 8):
        clip = whole[start : start + 3]
        assert np.array_equal(video.clip(start, len(clip)), clip)
    return whole
