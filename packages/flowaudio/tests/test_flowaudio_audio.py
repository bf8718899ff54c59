"""Reading, resampling and writing sound, alone and in a video."""

import gc
import os
import resource
import signal
import tracemalloc
import wave
from contextlib import nullcontext

import av
import numpy as np
import pytest
import torch
from flowaudio_standins import noise, write_steady_video, write_video

from treadle.flowaudio import Audio, save_video
from treadle.flowaudio.sound.audio import stream_audio
from treadle.flowaudio.sound.pictures import spectrogram
from treadle.videotokenizer.video import VideoWriter, probe


def tone(hertz, rate, duration_s=1.0):
    time_s = torch.arange(round(rate * duration_s), dtype=torch.float64) / rate
    return 0.5 * torch.sin(2 * torch.pi * hertz * time_s).float()


def beep_at(time_s, duration_s, rate=16_000):
    samples = torch.zeros(round(duration_s * rate))
    samples[round(time_s * rate) :][: rate // 10] = tone(1000, rate, 0.1)
    return Audio(samples, rate)


def onset_s(audio):
    return (audio.samples.abs() > 0.1).nonzero()[0].item() / audio.sample_rate


def packets(path):
    with av.open(str(path)) as container:
        return [bytes(packet) for packet in container.demux(video=0) if packet.size]


@pytest.mark.parametrize(("source", "target"), [(44_100, 16_000), (16_000, 44_100), (48_000, 44_100), (5_000, 16_000)])
def test_resampling_keeps_a_tone_in_level_and_phase(source, target):
    resampled = Audio(tone(1000, source), source).resample(target)
    assert resampled.samples.shape == (target,)
    torch.testing.assert_close(resampled.samples[500:-500], tone(1000, target)[500:-500], atol=1e-4, rtol=0)


def test_resampling_does_not_alias():
    assert Audio(tone(8500, 44_100), 44_100).resample(16_000).samples[500:-500].abs().max() < 1e-4


@pytest.mark.parametrize("length", [1, 7, 300, 70_000])
def test_resampling_any_length(length):
    resampled = Audio(torch.ones(2, length), 48_000).resample(16_000)
    assert resampled.samples.shape == (2, max(1, round(length / 3)))


@pytest.mark.parametrize("suffix", [".wav", ".FLAC", ".mp3", ".opus"])
@pytest.mark.parametrize("channels", [1, 2])
def test_each_format_reads_back_as_long_and_in_time(tmp_path, suffix, channels):
    beep = beep_at(0.5, 1.2)
    Audio(torch.stack([beep.samples, -beep.samples])[:channels].squeeze(0), 16_000).save(tmp_path / f"a: b%d{suffix}")
    [path] = tmp_path.iterdir()
    back = Audio.load(path, mono=False, sample_rate=16_000)
    assert back.samples.shape == ((19_200,) if channels == 1 else (2, 19_200))
    error = torch.atleast_2d(back.samples)[0] - beep.samples
    assert error.norm() / beep.samples.norm() < (0.1 if suffix in (".mp3", ".opus") else 1e-4)
    with pytest.warns(UserWarning, match="cancel") if channels == 2 else nullcontext():
        assert Audio.load(path).samples.abs().max() < (0.6 if channels == 1 else 0.02)


@pytest.mark.parametrize("suffix", [".wav", ".mp3", ".opus", ".mp4"])
def test_a_loud_sound_is_turned_down_not_clipped(tmp_path, suffix):
    loud, path = (
        Audio(3 * noise("loud", (16_000,)).sign() * torch.linspace(0, 1, 16_000), 16_000),
        tmp_path / f"o{suffix}",
    )
    if suffix == ".mp4":
        save_video(write_steady_video(tmp_path / "v.mp4", 1), loud, path)
    else:
        loud.save(path)
    back = Audio.load(path)
    assert 0.7 < back.samples.abs().max() <= 1
    quarters = back.samples[: back.sample_rate].reshape(4, -1).std(1)
    assert quarters[3] / quarters[1] == pytest.approx(7 / 3, rel=0.1)  # Clipping would level them.


def test_bad_files_are_named(tmp_path):
    (tmp_path / "notes.wav").write_text("not a sound")
    with pytest.raises(ValueError, match=r"Cannot read sound from .*notes\.wav"):
        Audio.load(tmp_path / "notes.wav")
    with pytest.raises(FileNotFoundError, match=r"absent\.wav"):
        Audio.load(tmp_path / "absent.wav")
    with pytest.raises(ValueError, match="has no sound"):
        Audio.load(write_steady_video(tmp_path / "v.mp4", 0.2))
    with pytest.raises(ValueError, match=r"\.wav, \.flac, \.mp3, \.opus"):
        beep_at(0, 1).save(tmp_path / "a.aiff")
    with pytest.raises(ValueError, match="not finite"):
        Audio(torch.full((9,), torch.nan), 16_000).save(tmp_path / "notes.wav")
    assert (tmp_path / "notes.wav").read_text() == "not a sound"


@pytest.mark.parametrize(("sound_start_s", "expected_s"), [(0.0, 0.2), (0.5, 0.7), (0.9, 1.1)])
def test_the_sound_of_a_video_is_timed_from_its_first_frame(tmp_path, sound_start_s, expected_s):
    path = write_video(tmp_path / "v.mkv", 0.5 + np.arange(50) / 25, sound=(sound_start_s, beep_at(0.7, 2)))
    assert onset_s(Audio.load(path)) == pytest.approx(expected_s, abs=0.002)


STEADY = np.arange(50) / 25
VIDEOS = {
    "variable": {"times_s": np.concatenate([np.arange(30) / 60, 0.5 + np.arange(20) / 10])},
    "rotated": {"times_s": STEADY, "rotation": 90},
    "late": {"times_s": STEADY + 1.3},
}


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
@pytest.mark.parametrize("kind", VIDEOS)
def test_the_picture_is_copied_and_stays_in_step(tmp_path, kind, suffix):
    old_sound = (0, Audio(tone(300, 8000, 4), 8000)) if suffix == ".mkv" else None
    source = probe(write_video(tmp_path / f"in{suffix}", lit={35}, sound=old_sound, **VIDEOS[kind]))
    save_video(source.path, beep_at(source.times_s[35], source.duration_s), tmp_path / f"out{suffix}")
    result, sound = probe(tmp_path / f"out{suffix}"), Audio.load(tmp_path / f"out{suffix}")
    assert packets(result.path) == packets(source.path)
    assert (result.height, result.width) == (source.height, source.width)
    flash = result.clip().mean((1, 2, 3)).argmax()
    assert onset_s(sound) == pytest.approx(result.times_s[flash], abs=0.005)
    # AAC is decoded in whole blocks of 1,024 samples.
    assert sound.duration_s == pytest.approx(result.duration_s, abs=0.064 if suffix == ".mp4" else 0.002)


def test_mixing_keeps_the_old_sound_and_its_six_channels(tmp_path):
    old = Audio(torch.stack([tone(200 * (channel + 1), 48_000) / 10 for channel in range(6)]), 48_000)
    new = beep_at(0.5, 1)
    save_video(write_steady_video(tmp_path / "in.mkv", 1, sound=(0, old)), new, tmp_path / "out.mkv", mix=True)
    added = Audio.load(tmp_path / "out.mkv", mono=False).samples - old.samples
    torch.testing.assert_close(added[:2], new.resample(48_000).samples.expand(2, -1), atol=2e-4, rtol=0)
    assert added[2:].abs().max() < 2e-4


def test_a_shorter_sound_ends_the_picture_and_a_still_lasts_as_long_as_its_sound(tmp_path):
    with VideoWriter(tmp_path / "still.png") as writer:
        writer.write(np.full((1, 33, 47, 3), 200, np.uint8))
    for source in (tmp_path / "still.png", write_steady_video(tmp_path / "v.mp4", 4)):
        save_video(source, beep_at(1, 2.4), tmp_path / "out.mkv")
        assert probe(tmp_path / "out.mkv").duration_s == pytest.approx(2.4, abs=0.002)
        assert Audio.load(tmp_path / "out.mkv").duration_s == pytest.approx(2.4, abs=0.002)


def test_the_spectrogram_shows_when_and_how_high():
    brightness = spectrogram(beep_at(1.5, 2)).sum(2)
    row, column = np.unravel_index(brightness.argmax(), brightness.shape)
    assert column / brightness.shape[1] == pytest.approx(1.55 / 2, abs=0.03)
    assert 1 - row / brightness.shape[0] == pytest.approx(15 / 45.25, abs=0.02)  # 1 kHz of 8 on the mel scale.
    assert spectrogram(Audio(torch.zeros(40 * 16_000), 16_000)).shape[1] <= 2048
    assert spectrogram(Audio(torch.zeros(3), 48_000)).size


def write_wav(path, samples, rate):
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes((samples * 32767).short().numpy().tobytes())
    return path


def test_a_tiny_file_that_lasts_long_is_streamed_in_little_memory(tmp_path):
    path = write_wav(tmp_path / "slow.wav", torch.full((600,), 0.5), 1)
    tracemalloc.start()
    lengths = [len(chunk.samples) for chunk in stream_audio(path, sample_rate=16_000)]
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert sum(lengths) == 600 * 16_000
    assert max(lengths) <= 65_536
    assert peak_bytes < 4e6  # The whole sound has 38 MB.


@pytest.mark.parametrize("rate", [0, -16_000, 0.5, 10**9, float("nan")])
def test_a_sample_rate_has_a_range(tmp_path, rate):
    beep = beep_at(0, 0.2)
    path = write_wav(tmp_path / "a.wav", beep.samples, 16_000)
    for attempt in (
        lambda: Audio.load(path, sample_rate=rate),
        lambda: beep.resample(rate),
        lambda: Audio(beep.samples, rate).save(tmp_path / "b.wav"),
    ):
        with pytest.raises(ValueError, match="from 1 to 768,000 Hz"):
            attempt()


def test_a_file_that_claims_an_absurd_rate_is_refused_before_resampling(tmp_path):
    with pytest.raises(ValueError, match=r"sample rate of .*fast\.wav must be"):
        Audio.load(write_wav(tmp_path / "fast.wav", torch.zeros(99), 1_999_999_999), sample_rate=16_000)


@pytest.mark.filterwarnings("error::UserWarning")
def test_only_channels_that_cancel_get_a_warning(tmp_path):
    left, path = tone(440, 16_000), tmp_path / "a.flac"
    hiss = noise("hiss", (8, 16_000), std=0.1)
    for channels in ([left, left], [left, 0 * left], [left, -0.2 * left], [*hiss], [1e-4 * left, -1e-4 * left]):
        Audio(torch.stack(channels), 16_000).save(path)
        torch.testing.assert_close(Audio.load(path).samples, Audio.load(path, mono=False).samples.mean(0))
    Audio(torch.stack([left, -0.8 * left]), 16_000).save(path)
    with pytest.warns(UserWarning, match=r"a\.flac cancel"):
        Audio.load(path)
    with pytest.warns(UserWarning, match=r"a\.flac cancel"):
        next(stream_audio(path, sample_rate=8000))  # Also for a reader that stops early.


def test_joined_mp3_files_are_read_to_the_end(tmp_path):
    beep_at(0.5, 1, 44_100).save(tmp_path / "part.mp3")
    (tmp_path / "joined.mp3").write_bytes(2 * (tmp_path / "part.mp3").read_bytes())
    with pytest.warns(UserWarning, match=r"joined\.mp3 is damaged"):  # The second one's tag lies between frames.
        sound = Audio.load(tmp_path / "joined.mp3")
    assert onset_s(Audio(sound.samples[44_100:], 44_100)) == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize("suffix", [".flac", ".opus"])
def test_damage_that_ffmpeg_passes_over_keeps_the_timing(tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    Audio(beep_at(7, 8).samples + noise("hiss", (8 * 16_000,), std=0.01), 16_000).save(path)
    data = bytearray(path.read_bytes())
    data[len(data) // 3 : len(data) // 3 + 40] = bytes(40)
    path.write_bytes(data)
    with pytest.warns(UserWarning, match="is damaged"):
        assert onset_s(Audio.load(path)) == pytest.approx(7, abs=0.002)


def test_a_worker_that_is_forked_after_sound_was_handled_does_not_hang(tmp_path):
    gc.collect()
    gc.disable()
    try:
        beep_at(0, 1).save(tmp_path / "a.flac")
        Audio.load(tmp_path / "a.flac", sample_rate=8000)
        if not (worker := os.fork()):
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(30)
            gc.collect()
            os._exit(0)
    finally:
        gc.enable()
    assert os.waitpid(worker, 0)[1] == 0


def test_a_cut_off_flac_file_is_refused(tmp_path):
    path = tmp_path / "a.flac"
    Audio(noise("hiss", (48_000,), std=0.1), 16_000).save(path)
    path.write_bytes(path.read_bytes()[:40_000])
    with pytest.raises(ValueError, match=r"a\.flac is cut off"), pytest.warns(UserWarning, match="damaged"):
        Audio.load(path)


@pytest.mark.parametrize("suffix", [".wav", ".flac", ".mp3", ".opus"])
def test_a_full_disk_is_one_error_that_names_the_output_whatever_its_name(tmp_path, suffix):
    sound, path = Audio(noise("hiss", (32_000,), std=0.1), 16_000), tmp_path / os.fsdecode(b"caf\xe9" + suffix.encode())
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError) as caught:
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
        try:
            sound.save(path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert str(caught.value).startswith(f"Cannot write {path}")
    assert list(tmp_path.iterdir()) == []
    sound.save(path)
    assert Audio.load(path).duration_s == pytest.approx(2)
