"""A matrix of files that the ffmpeg command makes, and reads for comparison. `nox -s ffmpeg` runs it."""

import shlex
import subprocess

import numpy as np
import pytest
from video_fixtures import onsets_s, read_every_way, tone_from

from treadle.videotokenizer.video import add_sound, probe

pytestmark = [pytest.mark.ffmpeg, pytest.mark.filterwarnings("error::UserWarning")]

PICTURE = "-f lavfi -i testsrc2=s=96x64:r=25:d=2"
BEEP = "-f lavfi -i \"aevalsrc='0.5*sin(2*PI*1000*t)*between(t,1,1.1)':d=2:s=48000\""
H264 = "-c:v libx264 -g 10 -pix_fmt yuv420p"
HEVC = "-c:v libx265 -x265-params log-level=none:keyint=10:pools=1"
MPEG2 = "-c:v mpeg2video -bf 2 -g 10 -q:v 3"
ALPHA = "-vf \"format=rgba,geq=r='r(X,Y)':g='g(X,Y)':b='b(X,Y)':a='255*lt(X,48)'\" -pix_fmt yuva420p -auto-alt-ref 0"
FILES = {
    **{f"h264.{suffix}": H264 for suffix in ("mp4", "mkv", "ts", "m2ts", "flv", "avi", "mpg")},
    **{f"hevc.{suffix}": HEVC for suffix in ("mp4", "mkv", "ts")},
    **{f"mpeg2.{suffix}": MPEG2 for suffix in ("ts", "mpg")},
    "fragments.mp4": f"{H264} -movflags frag_keyframe+empty_moov",
    "clock_wraps.ts": f"{H264} -output_ts_offset 95441.5",
    "prores.mov": "-c:v prores_ks -profile:v 1",
    "mpeg4.avi": "-c:v mpeg4 -bf 2 -q:v 3",
    "xvid.avi": "-c:v libxvid -bf 2 -q:v 3",
    "mjpeg.avi": "-c:v mjpeg -c:a pcm_s16le",
    "theora.ogv": "",
    "wmv2.wmv": "",
    "vp8.webm": "-c:v libvpx",
    "vp9.webm": "-c:v libvpx-vp9 -cpu-used 8",
    "av1.mp4": "-c:v libaom-av1 -cpu-used 8",
}


def ffmpeg(arguments):
    command = ["ffmpeg", "-v", "error", "-y", "-nostdin", *shlex.split(arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_same_frames(path, decoder=""):
    raw = ffmpeg(f"{decoder} -i {path.name} -fps_mode passthrough -f rawvideo -pix_fmt rgba -")
    rgba = np.frombuffer(raw, np.uint8).reshape(-1, 64, 96, 4).astype(float)
    frames = read_every_way(path)
    assert len(frames) == len(rgba)
    # Versions of FFmpeg round colours differently. Neighbouring frames differ by more than this.
    assert np.abs(frames - rgba[..., :3] * rgba[..., 3:] / 255).mean((1, 2, 3)).max() < 1.5
    return frames


@pytest.mark.parametrize("name", FILES)
def test_a_video_is_read_and_given_new_sound(tmp_path, name, caplog):
    ffmpeg(f"{PICTURE} {BEEP} {FILES[name]} {name}")
    frames = assert_same_frames(tmp_path / name)
    assert onsets_s(name) == pytest.approx([1], abs=0.03)  # AVI cannot note the delay of MP3's encoder.
    add_sound(probe(name), "dubbed.mkv", tone_from(0.5, 2), 16000)
    copy = probe("dubbed.mkv")
    assert copy.times_s == pytest.approx(probe(name).times_s, abs=0.002)
    assert onsets_s("dubbed.mkv") == pytest.approx([0.5], abs=0.002)
    assert ("encoded again" in caplog.text) == (name == "h264.mpg")  # It stamps only some of its frames.
    assert np.array_equal(copy.clip(), frames) or name == "h264.mpg"


@pytest.mark.parametrize("name", [name for name in FILES if name.endswith(("ts", "mpg"))])
def test_joined_recordings(tmp_path, name):
    ffmpeg(f"{PICTURE} {BEEP} {FILES[name]} {name}")
    path = tmp_path / f"joined_{name}"
    path.write_bytes(3 * (tmp_path / name).read_bytes())
    assert_same_frames(path)
    assert probe(path).times_s == pytest.approx(np.arange(150) / 25)
    assert onsets_s(path) == pytest.approx([1, 3, 5], abs=0.002)


@pytest.mark.parametrize("name", ["h264.mp4", "hevc.mp4"])
def test_a_cut_without_encoding(tmp_path, name):
    ffmpeg(f"{PICTURE} {BEEP} {FILES[name]} {name}")
    ffmpeg(f"-ss 0.52 -i {name} -c copy cut.mp4")
    frames = assert_same_frames(tmp_path / "cut.mp4")
    assert onsets_s("cut.mp4") == pytest.approx([0.48], abs=0.002)
    for dubbed in ("dubbed.mp4", "dubbed.mkv"):
        add_sound(probe("cut.mp4"), dubbed, tone_from(0, 2), 16000)
        assert len(assert_same_frames(tmp_path / dubbed)) == len(frames) == 37


@pytest.mark.parametrize("codec", ["libvpx", "libvpx-vp9"])
def test_transparency(tmp_path, codec):
    ffmpeg(f"{PICTURE} {ALPHA} -g 10 -c:v {codec} a.webm")
    assert_same_frames(tmp_path / "a.webm", decoder=f"-c:v {codec}")


@pytest.mark.parametrize("name", ["a.gif", "a.apng", "a.y4m"])
def test_formats_without_sound(tmp_path, name):
    ffmpeg(f"{PICTURE} {name}")
    assert len(assert_same_frames(tmp_path / name)) == 50


def test_vp8_frames_that_are_never_shown_are_not_counted(tmp_path):
    for number in (1, 2):
        ffmpeg(f"{PICTURE} -c:v libvpx -auto-alt-ref 1 -lag-in-frames 16 -b:v 100k -pass {number} a.webm")
    assert len(assert_same_frames(tmp_path / "a.webm")) == 50


def test_theora_stores_an_unchanged_frame_as_an_empty_packet(tmp_path):
    ffmpeg("-f lavfi -i color=red:s=96x64:r=25:d=2 a.ogv")
    assert 1 < len(assert_same_frames(tmp_path / "a.ogv")) < 50
