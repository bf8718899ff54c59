"""The video reader and writer, on files that each test encodes for itself."""

import json
import os
import resource
import struct
import subprocess
import sys
import warnings
import zlib
from fractions import Fraction

import av
import numpy as np
import pytest
from video_fixtures import RABBIT, encode, numbered, numbers, picture_packets, sound_span, tone_from

from treadle.videotokenizer.video import (
    Video,
    VideoWriter,
    add_sound,
    check_add_sound,
    find_media,
    probe,
    sample_clips,
    to_frames,
    to_tensor,
)


def test_sample_clips_are_described_truly():
    rabbit, city = probe(RABBIT), probe(sample_clips() / "city.mp4")
    assert (rabbit.frames, rabbit.height, rabbit.width, rabbit.rate, rabbit.has_sound) == (132, 216, 384, 25, True)
    assert (city.frames, city.duration_s, city.has_sound) == (190, 7.6, False)
    assert "CC BY 3.0" in (sample_clips() / "ATTRIBUTION.md").read_text()


def test_importing_needs_no_torch():
    check = "from treadle.videotokenizer.video import VideoWriter, add_sound, probe\n"
    check += "import sys; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], check=False).returncode == 0


def test_tensors_round_trip_every_level():
    frames = np.arange(2 * 8 * 16 * 3).astype(np.uint8).reshape(2, 8, 16, 3)
    tensor = to_tensor(frames)
    assert (tensor.shape, tensor.min(), tensor.max()) == ((3, 2, 8, 16), -1, 1)
    assert np.array_equal(to_frames(tensor), frames)


@pytest.mark.parametrize(
    ("name", "codec", "pixels", "options"),
    [
        ("a.mp4", "libx264", "yuv420p", {"g": "8"}),
        ("a.mp4", "libx264", "yuv444p", {"g": "8", "x264-params": "open-gop=1"}),
        ("a.mkv", "libx264", "yuv420p10le", {"g": "8", "x264-params": "intra-refresh=1"}),
        ("a.ts", "libx264", "yuv420p", {"g": "8"}),
        ("a.avi", "libx264", "yuv420p", {"g": "8"}),
        ("a.h264", "libx264", "yuv420p", {"g": "8"}),
        ("a.mpg", "mpeg2video", "yuv420p", {"g": "8", "bf": "2", "qmax": "1", "qmin": "1"}),
        ("a.webm", "libvpx-vp9", "yuv420p", {"g": "8"}),
        ("a.mkv", "ffv1", "gray16le", {}),
    ],
)
def test_every_clip_equals_that_part_of_the_whole(tmp_path, name, codec, pixels, options):
    video = probe(encode(tmp_path / name, numbered(40), codec=codec, pixels=pixels, options=options))
    whole = np.concatenate(list(video.chunks(7)))
    assert (video.frames, video.rate, video.duration_s) == (40, 25, pytest.approx(1.6))
    assert numbers(whole) == list(range(40))
    restored = Video.from_record(video.path, json.loads(json.dumps(video.to_record())))
    assert restored == video
    for start in range(0, 36, 3):
        assert np.array_equal(restored.clip(start, 5), whole[start : start + 5])
    assert numbers(frame for _, frame in video.sample([(25, (8, 8))])) == list(range(40))


def test_a_clip_does_not_decode_the_frames_long_before_it(tmp_path):
    path = encode(tmp_path / "a.mp4", probe(RABBIT).clip(0, 40, size=(64, 96)), options={"g": "8"})
    video, data, whole = probe(path), path.read_bytes(), probe(path).clip()
    victim = picture_packets(path)[17]
    path.write_bytes(data.replace(victim, b"\xff" * len(victim)))
    with warnings.catch_warnings(action="error"):
        assert np.array_equal(video.clip(33, 4), whole[33:37])
    with pytest.warns(UserWarning, match="damaged"):
        list(video.chunks(8))


def test_a_seek_to_a_false_keyframe_is_noticed(tmp_path):
    frames = probe(RABBIT).clip(0, 12, size=(32, 48))
    honest = encode(tmp_path / "honest.avi", frames, codec="msvideo1", pixels="rgb555le")
    with av.open(str(honest)) as source, av.open(str(tmp_path / "false.avi"), "w") as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        for packet in (packet for packet in source.demux() if packet.size):
            packet.is_keyframe, packet.stream = True, stream
            output.mux(packet)
    assert np.array_equal(probe(tmp_path / "false.avi").clip(7, 3), probe(honest).clip()[7:10])


@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
@pytest.mark.parametrize("mirrored", [False, True])
def test_rotation_is_applied_and_survives_new_sound(tmp_path, degrees, mirrored):
    frames = np.zeros((3, 32, 48, 3), np.uint8)
    frames[:, :8, :24] = 255
    path = encode(tmp_path / "a.mp4", frames, prepare=lambda s: s.set_display_rotation(degrees, hflip=mirrored))
    expected = np.rot90(frames, degrees // 90, axes=(1, 2))[:, :, :: -1 if mirrored else 1]
    add_sound(probe(path), tmp_path / "b.mp4", tone_from(0, 1), 16000)
    for video in (probe(path), probe(tmp_path / "b.mp4")):
        assert (video.height, video.width) == expected.shape[1:3]
        assert np.array_equal(video.clip() > 128, expected > 128)
        assert video.clip(size=(10, 20)).shape == (3, 10, 20, 3)


def test_a_photo_follows_its_exif_orientation(tmp_path):
    frames = np.zeros((1, 32, 48, 3), np.uint8)
    frames[:, :8, :24] = 255
    with VideoWriter(tmp_path / "a.jpg") as writer:
        writer.write(frames)
    exif = b"Exif\0\0MM\0*" + struct.pack(">IHHHIHHI", 8, 1, 0x112, 3, 1, 6, 0, 0)  # 6: turn it clockwise
    data = (tmp_path / "a.jpg").read_bytes()
    (tmp_path / "b.jpg").write_bytes(data[:2] + b"\xff\xe1" + struct.pack(">H", len(exif) + 2) + exif + data[2:])
    assert np.array_equal(probe(tmp_path / "b.jpg").clip() > 128, np.rot90(frames, -1, axes=(1, 2)) > 128)


def test_transparency_is_blended_over_black(tmp_path):
    rgba = np.full((1, 8, 8, 4), (200, 100, 50, 128), np.uint8)
    video = probe(encode(tmp_path / "a.mov", rgba, codec="png", pixels="rgba"))
    assert video.clip()[0, 0, 0].tolist() == [100, 50, 25]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.webm", "a.MOV"])
@pytest.mark.parametrize("size", [(32, 48), (33, 47)])
def test_writing_keeps_size_rate_pixel_shape_and_colour(tmp_path, name, size):
    frames = np.full((7, *size, 3), (200, 40, 60), np.uint8)
    with VideoWriter(tmp_path / name, rate=Fraction(30000, 1001), pixel_aspect=Fraction(2)) as writer:
        writer.write(frames[:3])
        writer.write(frames[3:])
    video = probe(tmp_path / name)
    width, aspect = (2 * size[1], 1) if name == "a.webm" else (size[1], 2)
    assert (video.frames, video.height, video.width, video.pixel_aspect) == (7, size[0], width, aspect)
    assert float(video.rate) == pytest.approx(29.97, abs=1e-3)
    assert video.scaled(size[0]) == (size[0], 2 * size[1])
    assert np.abs(video.clip().astype(int) - frames[0, 0, 0]).max() <= 3


@pytest.mark.parametrize(("name", "count"), [("a.mkv", 11), ("frames", 11), ("100%d.png", 1), ("concat:a.bmp", 1)])
def test_lossless_outputs_are_exact(tmp_path, monkeypatch, name, count):
    monkeypatch.chdir(tmp_path)
    frames = np.random.default_rng(0).integers(0, 256, (count, 9, 11, 3), np.uint8)
    with VideoWriter(name, lossless=count > 1) as writer:
        writer.write(frames)
    assert np.array_equal(probe(name).clip(), frames)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_a_failed_write_leaves_the_old_file(tmp_path):
    (tmp_path / "a.mp4").write_text("old")
    with pytest.raises(ValueError, match="48x32, not 16x16"), VideoWriter(tmp_path / "a.mp4") as writer:
        writer.write(numbered(30))
        writer.write(numbered(1, 16, 16))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_folder_of_frames_is_read_in_natural_order(tmp_path):
    for index, frame in enumerate(numbered(11)):
        with VideoWriter(tmp_path / f"f{index}.PNG") as writer:
            writer.write(frame[None])
    (tmp_path / "._f1.PNG").write_text("Finder's notes")
    assert numbers(probe(tmp_path).clip(1)) == list(range(1, 11))
    with VideoWriter(tmp_path / "f11.png") as writer:
        writer.write(numbered(1, 8, 8))
    with pytest.raises(ValueError, match=r"f11\.png is 8x8"):
        probe(tmp_path).clip()


VARIABLE_MS = [500, 540, 580, 1000, 1100, 1500, 1540, 2400]


def test_sampling_picks_by_time_from_a_late_variable_rate_file(tmp_path):
    video = probe(encode(tmp_path / "a.mkv", numbered(8), stamps_ms=VARIABLE_MS))
    assert (video.start_s, video.duration_s) == pytest.approx((0.5, 1.94))
    picked = list(video.sample([(2, (8, 8)), (5, (4, 6))]))
    assert numbers(frame for view, frame in picked if view == 0) == [0, 3, 5, 7]
    assert numbers(frame for view, frame in picked if view == 1) == [0, 3, 3, 4, 5, 5, 7, 7, 7, 7]
    assert {frame.shape for view, frame in picked if view == 1} == {(4, 6, 3)}
    assert numbers(frame for _, frame in video.sample([(1, (8, 8))], duration_s=3.5)) == [0, 5, 7, 7]
    assert numbers(frame for _, frame in video.sample_at([([0.05, 0.6, 0.6, 9], (8, 8))])) == [2, 4, 4, 7]


@pytest.mark.parametrize("name", ["b.mp4", "b.mkv", "b.webm"])
def test_rewriting_keeps_variable_timing_and_the_sound_in_step(tmp_path, name):
    source = probe(encode(tmp_path / "a.mkv", numbered(8), stamps_ms=VARIABLE_MS, click_s=1.5))
    with VideoWriter(tmp_path / name, rate=source.rate, times_s=source.times_s, sound_from=source) as writer:
        writer.write(source.clip())
    copy = probe(tmp_path / name)
    assert copy.times_s == pytest.approx(source.times_s, abs=2e-3)
    assert sound_span(copy.path)[0] == pytest.approx(sound_span(source.path)[0], abs=0.01)


@pytest.mark.parametrize("name", ["b.mp4", "b.mkv"])
@pytest.mark.parametrize("sound_s", [1.2, 5])
def test_new_sound_starts_and_ends_with_the_copied_picture(tmp_path, name, sound_s):
    source = probe(encode(tmp_path / "a.mkv", numbered(8), stamps_ms=VARIABLE_MS, click_s=0.1))
    add_sound(source, tmp_path / name, tone_from(1, sound_s), 16000)
    assert picture_packets(tmp_path / name) == picture_packets(source.path)
    assert probe(tmp_path / name).times_s == pytest.approx(source.times_s, abs=2e-3)
    onset_s, end_s = sound_span(tmp_path / name)
    assert onset_s == pytest.approx(1, abs=0.005)
    assert end_s == pytest.approx(source.duration_s, abs=0.064)  # One AAC frame.


def test_new_sound_can_cut_the_picture_and_have_six_channels(tmp_path):
    add_sound(probe(RABBIT), tmp_path / "a.mp4", tone_from(0, 3).repeat(6, 0), 16000, duration_s=2)
    assert np.array_equal(probe(tmp_path / "a.mp4").clip(0, 50), probe(RABBIT).clip(0, 50))
    assert probe(tmp_path / "a.mp4").duration_s == pytest.approx(2, abs=0.17)
    with av.open(str(tmp_path / "a.mp4")) as container:
        assert container.streams.audio[0].layout.nb_channels == 6
    with pytest.raises(ValueError, match=r"\.webm file cannot hold the picture"):
        check_add_sound(probe(RABBIT), tmp_path / "a.webm")


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.webm"])
@pytest.mark.parametrize("kept", [0, 0.3, 0.8])
def test_a_cut_off_file_is_refused(tmp_path, name, kept):
    frames = np.random.default_rng(0).integers(0, 256, (30, 32, 48, 3), np.uint8)
    path = encode(tmp_path / name, frames, codec="libvpx" if name == "a.webm" else "mpeg4")
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    with pytest.raises(ValueError, match=rf"{name} is cut off"):
        probe(path)


@pytest.mark.parametrize("name", ["notes.txt", "notes.mp4", "notes.png"])
def test_text_is_not_a_video(tmp_path, name):
    (tmp_path / name).write_text("Nothing to see here.\n" * 500)
    with pytest.raises(ValueError, match=name):
        probe(tmp_path / name)


def test_a_huge_frame_is_refused_by_its_header(tmp_path):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 15000, 15000, 8, 2, 0, 0, 0))
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(bytes(99))))
    (tmp_path / "a.y4m").write_bytes(b"YUV4MPEG2 W12000 H9000 F25:1\nFRAME\n")
    for name in ("a.png", "a.y4m"):
        with pytest.raises(ValueError, match="past the limit"):
            probe(tmp_path / name)


def test_media_is_found_by_folder_glob_and_list(tmp_path):
    files = [tmp_path / name for name in ("b2.MP4", "b10.png", "sub/c é.mkv")]
    for path in [*files, tmp_path / ".hidden/d.mp4", tmp_path / "notes.md"]:
        path.parent.mkdir(exist_ok=True)
        path.touch()
    (tmp_path / "sub/loop").symlink_to(tmp_path)
    (tmp_path / "list.txt").write_bytes('\ufeffb2.MP4\r\n\r\n# a remark\r\n b10.png \r\n"sub/c é.mkv"'.encode())
    assert find_media(tmp_path) == find_media(tmp_path / "list.txt") == files
    assert find_media(tmp_path / "b*") == files[:2]
    with pytest.raises(ValueError, match="no videos or images"):
        find_media(tmp_path / "*.avi")


def test_a_picture_that_cannot_be_copied_is_encoded_again(tmp_path, caplog):
    source = probe(encode(tmp_path / "a.avi", numbered(40), codec="msvideo1", pixels="rgb555le"))
    add_sound(source, tmp_path / "b.mp4", tone_from(1, 2), 16000)
    assert np.abs(probe(tmp_path / "b.mp4").clip().astype(int) - source.clip()).mean() < 2
    assert sound_span(tmp_path / "b.mp4")[0] == pytest.approx(1, abs=0.005)
    assert "encoded again" in caplog.text


def test_a_name_that_is_not_utf8_is_written_listed_and_read(tmp_path):
    folder = tmp_path / os.fsdecode(b"caf\xe9")
    mute, dubbed = (folder / os.fsdecode(name) for name in (b"a\xe9.mp4", b"b\xe9.mkv"))
    with VideoWriter(mute) as writer:
        writer.write(numbered(5))
    add_sound(probe(mute), dubbed, tone_from(0, 1), 16000)
    (tmp_path / "list.txt").write_bytes(b"caf\xe9/a\xe9.mp4\ncaf\xe9/b\xe9.mkv\n")
    assert find_media(tmp_path) == find_media(tmp_path / "list.txt") == [mute, dubbed]
    assert numbers(probe(dubbed).clip()) == list(range(5))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_a_list_in_another_encoding_than_the_names_is_refused(tmp_path, encoding):
    (tmp_path / "é.mp4").touch()
    (tmp_path / "list.txt").write_text("é.mp4\n", encoding=encoding)
    with pytest.raises(ValueError, match=r"list\.txt is not UTF-8"):
        find_media(tmp_path / "list.txt")


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.png", "frames", "dubbed.mp4"])
def test_a_full_disk_is_one_error_that_names_the_output(tmp_path, name):
    video, limits = probe(RABBIT), resource.getrlimit(resource.RLIMIT_FSIZE)
    frames = video.clip(0, 1)
    with pytest.raises(OSError, match=f"^Cannot write {tmp_path / name}"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
        try:
            if name == "dubbed.mp4":
                add_sound(video, tmp_path / name, tone_from(0, 1), 16000)
            else:
                with VideoWriter(tmp_path / name, sound_from=video) as writer:
                    writer.write(frames)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("number", [-1, 0, 1e-9, 1e12, float("inf"), float("nan")])
def test_numbers_have_ranges(tmp_path, number):
    video, output = probe(RABBIT), tmp_path / "a.mp4"
    attempts = [
        ("frame rate must be", lambda: probe(tmp_path, folder_rate=number)),
        ("frame rate must be", lambda: VideoWriter(output, rate=number)),
        ("pixel_aspect must be", lambda: VideoWriter(output, pixel_aspect=number)),
        ("positive rate", lambda: video.sample([(number, (8, 8))])),
        ("sample_rate must be", lambda: add_sound(video, output, tone_from(0, 1), number)),
    ]
    if not number >= 0:
        attempts += [
            ("duration_s must be", lambda: video.sample([(1, (8, 8))], duration_s=number)),
            ("duration_s must be", lambda: add_sound(video, output, tone_from(0, 1), 16000, duration_s=number)),
            ("short side must be", lambda: video.scaled(number)),
        ]
    for message, attempt in attempts:
        with pytest.raises(ValueError, match=message):
            attempt()


def test_lossless_video_says_that_it_loses_the_pixel_shape(tmp_path):
    with pytest.warns(UserWarning, match=r"a\.mkv plays with square"):
        VideoWriter(tmp_path / "a.mkv", lossless=True, pixel_aspect=2)
