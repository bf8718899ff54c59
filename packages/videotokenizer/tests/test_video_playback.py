"""Awkward videos are read as a player shows them. A warning that a test does not expect fails it."""

import gc
import warnings
from fractions import Fraction
from types import SimpleNamespace

import av
import numpy as np
import pytest
from av.stream import Disposition
from video_fixtures import RABBIT, encode, numbered, numbers, onsets_s, read_every_way, remux, sound_of, tone_from

from treadle.videotokenizer.video import Video, VideoWriter, add_sound, probe, read_sound

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def recording(path, *, codec="libx264", sound_s=1, **options):
    """A second of numbered frames, with a tone from 0.6 s on."""
    options = {"g": "8", "sc_threshold": "0" if codec == "libx264" else "1000000000"} | options
    return encode(path, numbered(25), codec=codec, options=options, click_s=0.6, sound_s=sound_s)


def join(path, *parts):
    path.write_bytes(b"".join(part.read_bytes() for part in parts))
    return path


def spoil(kind, *indices):
    return lambda packet, index: b"\xff" * packet.size if packet.stream.type == kind and index in indices else None


def rewrite(source, path):
    video = probe(source)
    with VideoWriter(path, rate=video.rate, times_s=video.times_s, sound_from=video) as writer:
        writer.write(video.clip())
    return path


@pytest.mark.parametrize("uncoded", [[10], [3, 4, 5, 20], [23], list(range(2, 22))])
def test_an_uncoded_frame_repeats_the_one_before(tmp_path, uncoded):
    def not_coded(packet, index):  # An MPEG-4 P-frame header with vop_coded = 0.
        return b"\0\0\1\xb6" + int(f"0101{index:05b}1001111", 2).to_bytes(2) if index in uncoded else None

    # No frame is predicted from another, so those after an uncoded one are still right.
    whole = encode(tmp_path / "a.avi", numbered(24), codec="mpeg4", options={"g": "1", "qmax": "2"})
    expected = np.maximum.accumulate([0 if index in uncoded else index for index in range(24)])
    assert numbers(read_every_way(remux(whole, tmp_path / "b.avi", edit=not_coded))) == expected.tolist()


def test_frames_with_each_others_stamps_are_not_taken_for_missing(tmp_path):
    path = encode(tmp_path / "a.mkv", numbered(12), codec="mpeg4", options={"qmax": "2"})

    def swap(packet, index):
        packet.pts += {4: 40, 5: -40}.get(index, 0)
        packet.dts -= 40

    assert numbers(read_every_way(remux(path, tmp_path / "b.mkv", edit=swap))) == list(range(12))


@pytest.mark.parametrize(
    ("name", "codec", "pixels"),
    [("a.mp4", "libx264", "yuv420p"), ("a.mkv", "libvpx-vp9", "yuv420p"), ("a.avi", "mjpeg", "yuvj420p")],
)
def test_a_bad_picture_packet_keeps_the_other_frames_in_place(tmp_path, name, codec, pixels):
    good = encode(tmp_path / name, numbered(40), codec=codec, pixels=pixels, options={"g": "8", "bf": "0"})
    bad = remux(good, tmp_path / f"bad_{name}", edit=spoil("video", 19))
    with pytest.warns(UserWarning, match=f"bad_{name} is damaged at frame 19"):
        frames = read_every_way(bad)
    intact = [*range(19), *range(24, 40)]
    assert np.array_equal(frames[intact], probe(good).clip()[intact])
    assert np.array_equal(frames[19], frames[18])


def test_a_bad_first_packet_moves_the_start_of_picture_and_sound_alike(tmp_path):
    bad = remux(recording(tmp_path / "a.mp4", bf="0"), tmp_path / "b.mp4", edit=spoil("video", 0))
    with pytest.warns(UserWarning, match="damaged at its start"):
        assert numbers(read_every_way(bad)) == list(range(8, 25))
    assert onsets_s(bad) == pytest.approx([0.6 - 8 / 25], abs=0.005)


def test_a_file_that_is_mostly_damaged_is_refused(tmp_path):
    good = recording(tmp_path / "a.mp4")
    with (
        pytest.raises(ValueError, match=r"b\.mp4 is damaged: more than half"),
        warnings.catch_warnings(action="ignore"),
    ):
        probe(remux(good, tmp_path / "b.mp4", edit=spoil("video", *range(5, 25)))).clip()
    with pytest.raises(ValueError, match=r"c\.mp4: it is damaged in 12 of"), pytest.warns(UserWarning, match="damaged"):
        sound_of(remux(good, tmp_path / "c.mp4", edit=spoil("audio", *range(3, 15))))


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.avi"])
def test_random_damage_gives_as_many_frames_as_probed_or_names_the_file(tmp_path, name):
    path = encode(tmp_path / name, probe(RABBIT).clip(0, 30, size=(48, 64)), options={"g": "8"})
    data, generator, read = path.read_bytes(), np.random.default_rng(0), 0
    for _ in range(12):
        at = int(generator.uniform(0.3, 0.9) * len(data))
        path.write_bytes(data[:at] + generator.bytes(200) + data[at + 200 :])
        try:
            with warnings.catch_warnings(action="ignore"):
                assert len(probe(path).clip()) == probe(path).frames
            read += 1
        except ValueError as error:
            assert str(path) in str(error)
    assert read >= 4


def test_reading_leaves_no_decoder_for_the_garbage_collector(tmp_path):
    """A forked worker would collect it too, and wait for ever for threads that only its parent has."""

    def streams_alive():
        return sum(issubclass(type(each), av.stream.Stream) for each in gc.get_objects())

    path = recording(tmp_path / "a.ts", codec="mpeg2video")
    gc.collect()
    before = streams_alive()
    gc.disable()
    try:
        video = probe(path)
        video.clip(2, 3), video.clip(17, 3), next(video.chunks(2)), next(read_sound(path))
        list(video.sample_at([([0.1], (8, 8))]))
        assert streams_alive() == before
    finally:
        gc.enable()


def test_an_mpeg_stream_that_ends_in_half_a_frame_is_refused(tmp_path):
    frames = probe(RABBIT).clip(0, 6, size=(64, 96))
    path = encode(tmp_path / "a.m2v", frames, codec="mpeg2video", options={"g": "1"})
    path.write_bytes(path.read_bytes()[:-300])
    with pytest.raises(ValueError, match=r"a\.m2v is cut off"):
        probe(path).clip()


def test_an_avi_that_ends_in_empty_frames_is_not_cut_off(tmp_path):
    whole = encode(tmp_path / "a.avi", numbered(5), codec="mjpeg", pixels="yuvj420p")
    with av.open(str(whole)) as source, av.open(str(tmp_path / "b.avi"), "w") as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        for index, packet in enumerate([*list(source.demux())[:5], *(av.Packet(0) for _ in range(20))]):
            packet.stream, packet.time_base, packet.pts, packet.dts = stream, Fraction(1, 25), index, index
            output.mux(packet)
    assert numbers(read_every_way(tmp_path / "b.avi")) == list(range(5))


def test_an_avi_that_was_written_to_a_pipe_is_not_cut_off(tmp_path):
    whole = encode(tmp_path / "a.avi", numbered(5), codec="mjpeg", pixels="yuvj420p")
    written = bytearray()
    with av.open(str(whole)) as source, av.open(SimpleNamespace(write=written.extend), "w", format="avi") as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        for packet in list(source.demux())[:5]:
            packet.stream = stream
            output.mux(packet)
    (tmp_path / "b.avi").write_bytes(written)
    assert numbers(read_every_way(tmp_path / "b.avi")) == list(range(5))


def test_a_bad_sound_packet_becomes_silence_of_its_length(tmp_path):
    good = recording(tmp_path / "a.mp4")
    for name, kinds in {"b.mp4": ("video", "audio"), "b.m4a": ("audio",)}.items():
        bad = remux(good, tmp_path / name, edit=spoil("audio", 4), kinds=kinds)
        with pytest.warns(UserWarning, match=f"sound of .*{name} is damaged"):
            assert onsets_s(bad) == pytest.approx([0.6], abs=0.002)
    with pytest.warns(UserWarning, match="damaged"):
        kept = rewrite(tmp_path / "b.mp4", tmp_path / "kept.mkv")
    assert onsets_s(kept) == pytest.approx([0.6], abs=0.002)


@pytest.mark.parametrize("starts_s", [(1, 1, 1), (1, 5000, 1), (5000, 1, 90_000), (1, 1.5, 2)])
@pytest.mark.parametrize("codec", ["libx264", "mpeg2video"])
def test_joined_recordings_play_one_after_another_with_their_sound(tmp_path, starts_s, codec):
    first = recording(tmp_path / "a.ts", codec=codec, qmax="2", qmin="1")
    parts = [remux(first, tmp_path / f"{n}.ts", shift_s=start_s) for n, start_s in enumerate(starts_s)]
    path = join(tmp_path / "joined.ts", *parts)
    assert numbers(read_every_way(path)) == [*range(25)] * 3
    assert probe(path).times_s == pytest.approx(np.arange(75) / 25)
    assert onsets_s(path) == pytest.approx([0.6, 1.6, 2.6], abs=0.002)


def test_joined_recordings_stay_in_step_when_written_again(tmp_path):
    part = recording(tmp_path / "a.ts")
    path = join(tmp_path / "joined.ts", part, part, part)
    assert onsets_s(rewrite(path, tmp_path / "kept.mkv")) == pytest.approx([0.6, 1.6, 2.6], abs=0.002)
    add_sound(probe(path), tmp_path / "dubbed.mp4", tone_from(2.5, 3), 16000)
    assert np.array_equal(read_every_way(tmp_path / "dubbed.mp4"), probe(path).clip())
    assert probe(tmp_path / "dubbed.mp4").times_s == pytest.approx(np.arange(75) / 25)


def test_joined_recordings_may_have_no_sound_or_more_sound_than_picture(tmp_path):
    usual, long = recording(tmp_path / "a.ts"), recording(tmp_path / "b.ts", sound_s=2)
    mute = remux(usual, tmp_path / "c.ts", kinds=["video"])
    assert onsets_s(join(tmp_path / "d.ts", usual, mute, usual)) == pytest.approx([0.6, 2.6], abs=0.002)
    path = join(tmp_path / "e.ts", long, usual)
    second_s = probe(path).times_s[25]
    assert 2 <= second_s < 2.2
    assert onsets_s(path) == pytest.approx([0.6, second_s + 0.6], abs=0.002)


def test_a_long_pause_of_the_picture_alone_is_no_jump_of_the_clock(tmp_path):
    stamps_ms = [0, 40, 80, 12_000, 12_040, 12_080]
    path = encode(tmp_path / "a.mkv", numbered(6), stamps_ms=stamps_ms, options={"bf": "0"}, click_s=12, sound_s=13)
    path = remux(path, tmp_path / "b.ts")
    assert probe(path).times_s == pytest.approx(np.array(stamps_ms) / 1000)
    assert onsets_s(path) == pytest.approx([12], abs=0.002)


def test_slides_that_are_each_shown_for_long_are_no_jumps_of_the_clock(tmp_path):
    stamps_ms = [0, 15_000, 30_000, 45_000]
    path = encode(tmp_path / "a.ts", numbered(4), stamps_ms=stamps_ms, options={"bf": "0"})
    assert probe(path).times_s == pytest.approx(np.array(stamps_ms) / 1000)


def test_a_joined_recording_with_tracks_of_its_own_is_not_dropped_in_silence(tmp_path):
    frames = np.random.default_rng(0).integers(0, 256, (25, 64, 64, 3), np.uint8)
    first = encode(tmp_path / "a.ts", frames, options={"qp": "10"})
    second = encode(tmp_path / "b.ts", frames, options={"qp": "10"}, prepare=lambda s: setattr(s, "id", 600))
    with pytest.warns(UserWarning, match=r"Only the first \d+% of .*c\.ts is read"):
        probe(join(tmp_path / "c.ts", first, second))


def test_a_released_record_of_joined_recordings_gives_the_frames_that_it_gave(tmp_path):
    part = recording(tmp_path / "a.ts")
    record = probe(part).to_record()
    del record["decoder"]
    record |= {"stamps": sorted([*range(*record["stamps"]["range"])] * 2), "flags": [True, True, False]}
    video = Video.from_record(join(tmp_path / "joined.ts", part, part), record)
    assert numbers(video.clip()) == [*range(25)] * 2


def test_a_recording_whose_first_keyframe_comes_late_is_read(tmp_path):
    frames = np.concatenate([numbered(1).repeat(250, axis=0), numbered(10)])
    whole = encode(tmp_path / "a.ts", frames, options={"g": "250", "sc_threshold": "0"}).read_bytes()
    (tmp_path / "b.ts").write_bytes(whole[30 * 188 :])  # Nearly ten seconds before the second keyframe.
    assert numbers(read_every_way(tmp_path / "b.ts")) == list(range(10))


def test_a_recording_that_starts_between_keyframes_has_its_sound_in_step(tmp_path):
    def drop(packet, index):
        return b"" if packet.stream.type == "video" and index < 3 else None

    path = remux(recording(tmp_path / "a.ts"), tmp_path / "b.ts", edit=drop)
    assert numbers(read_every_way(path)) == list(range(8, 25))
    assert onsets_s(path) == pytest.approx([0.6 - 8 / 25], abs=0.002)


@pytest.mark.parametrize(("gap_s", "expected_s"), [(0.2, 0.8), (10**6, 0.6)])
def test_a_gap_in_the_sound_is_silence_unless_it_leads_far_past_the_picture(tmp_path, gap_s, expected_s):
    def delay(packet, index):
        if packet.stream.type == "audio" and index > 4:
            packet.pts = packet.dts = packet.pts + round(gap_s / packet.time_base)

    path = remux(recording(tmp_path / "a.mkv"), tmp_path / "b.mkv", edit=delay)
    blocks = [samples for (samples, _), _ in zip(read_sound(path), range(99), strict=False)]
    assert sum(block.shape[1] for block in blocks) < 2 * 16000
    assert onsets_s(path) == pytest.approx([expected_s], abs=0.003)
    if gap_s < 1:
        assert onsets_s(rewrite(path, tmp_path / "kept.mp4")) == pytest.approx([expected_s], abs=0.003)


@pytest.mark.parametrize("codec", ["libvpx", "libvpx-vp9"])
def test_webm_transparency_is_blended_over_black_and_survives_new_sound(tmp_path, codec):
    rgba = np.full((20, 32, 48, 4), (200, 100, 50, 255), np.uint8)
    rgba[:, :, 24:, 3] = 0
    path = encode(tmp_path / "a.webm", rgba, codec=codec, pixels="yuva420p", options={"g": "6", "auto-alt-ref": "0"})
    frames = read_every_way(path)
    assert frames[:, :, 28:].max() < 8
    assert np.abs(frames[:, :, :20] - np.array([200, 100, 50])).max() < 8
    add_sound(probe(path), tmp_path / "b.webm", tone_from(0, 1), 16000)
    assert np.array_equal(probe(tmp_path / "b.webm").clip(), frames)
    with pytest.raises(ValueError, match="cannot hold the picture"):
        add_sound(probe(path), tmp_path / "b.mp4", tone_from(0, 1), 16000)


@pytest.mark.parametrize("suffix", [".mkv", ".mp4"])
def test_the_default_tracks_are_the_ones_read(tmp_path, suffix):
    other = encode(tmp_path / "other.mp4", numbered(9, 16, 16), click_s=0.1, sound_s=1)
    wanted, path = recording(tmp_path / "wanted.mp4"), tmp_path / f"both{suffix}"
    with av.open(str(other)) as first, av.open(str(wanted)) as second, av.open(str(path), "w") as output:
        copies = {old: output.add_stream_from_template(old) for old in (*first.streams, *second.streams)}
        for old in second.streams:
            copies[old].disposition = Disposition.default
        for packet in (packet for source in (first, second) for packet in source.demux() if packet.size):
            packet.stream = copies[packet.stream]
            output.mux(packet)
    assert numbers(read_every_way(path)) == list(range(25))
    for each in (path, rewrite(path, tmp_path / "kept.mp4"), rewrite(path, tmp_path / "kept.mkv")):
        assert onsets_s(each) == pytest.approx([0.6], abs=0.003)


@pytest.mark.parametrize("name", ["b.mp4", "b.mkv", "b.webm"])
def test_a_hidden_lead_in_stays_hidden(tmp_path, name, caplog):
    cut = remux(recording(tmp_path / "a.mp4", g="99"), tmp_path / "cut.mp4", shift_s=-0.4)
    assert numbers(read_every_way(cut)) == list(range(10, 25))
    assert onsets_s(cut) == pytest.approx([0.2], abs=0.002)
    add_sound(probe(cut), tmp_path / name, tone_from(0.2, 1), 16000)
    assert numbers(read_every_way(tmp_path / name)) == list(range(10, 25))
    assert onsets_s(tmp_path / name) == pytest.approx([0.2], abs=0.01)
    assert ("encoded again" in caplog.text) == (name != "b.mp4")


@pytest.mark.parametrize(
    ("codec", "pixels", "options", "tag", "name"),
    [
        ("libx265", "yuv420p10le", {"x265-params": "log-level=none:pools=1"}, "hvc1", "b.mp4"),
        ("prores_ks", "yuva444p10le", {"profile": "4"}, "ap4h", "b.mov"),
        ("prores_ks", "yuv422p10le", {"profile": "1"}, "apcs", "b.mkv"),
    ],
)
def test_a_copied_picture_keeps_its_tag_colours_and_rotation(tmp_path, codec, pixels, options, tag, name):
    def prepare(stream):
        stream.codec_tag, stream.colorspace, stream.color_primaries, stream.color_trc = tag, 9, 9, 18  # HLG.
        stream.set_display_rotation(90)

    frames = numbered(3, 64, 128)  # Given pictures smaller than its blocks, x265 writes past a buffer.
    source = encode(tmp_path / "a.mov", frames, codec=codec, pixels=pixels, options=options, prepare=prepare)
    add_sound(probe(source), tmp_path / name, tone_from(0, 1), 16000)
    with av.open(str(tmp_path / name)) as container:
        copy = container.streams.video[0]
        assert (copy.codec_tag, copy.colorspace, copy.color_primaries, copy.color_trc) == (tag, 9, 9, 18)
    assert np.array_equal(probe(tmp_path / name).clip(), probe(source).clip())


@pytest.mark.parametrize(("source", "codec", "name"), [("a.y4m", "rawvideo", "b.mov"), ("a.h264", "libx264", "b.mp4")])
def test_a_picture_whose_copy_would_not_play_is_encoded_again(tmp_path, source, codec, name):
    add_sound(probe(encode(tmp_path / source, numbered(9), codec=codec)), tmp_path / name, tone_from(0, 1), 16000)
    assert numbers(probe(tmp_path / name).clip()) == list(range(9))


def test_a_pixel_shape_that_only_the_container_notes_survives_new_sound(tmp_path):
    def prepare(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    source = probe(encode(tmp_path / "a.mp4", numbered(5), codec="libvpx-vp9", prepare=prepare))
    for name in ("b.mp4", "b.mkv"):
        add_sound(source, tmp_path / name, tone_from(0, 1), 16000)
        assert probe(tmp_path / name).pixel_aspect == 2
