"""`encode`, `decode` and `reconstruct` on real files, and the token files between them."""

import io
import platform
import shutil
import subprocess
import sys
from contextlib import chdir, redirect_stdout
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tokenizer_fixtures import assert_same_tokens, command, seeded, tiny

from treadle.videotokenizer import Architecture, TokenFile, heap
from treadle.videotokenizer.commands import coding_handlers
from treadle.videotokenizer.tokens.token_file import fingerprint
from treadle.videotokenizer.video import VideoWriter, probe, sample_clips, to_frames, to_tensor

# Every command loads its model anew, which takes time by the layer, so these have as few as can be.
SHALLOW = Architecture(spatial_compression=4, channels=4, channels_mult=(1,), latent_channels=6)
MODELS = {
    "continuous": SHALLOW,
    "other": replace(SHALLOW, z_channels=5),
    "discrete": replace(SHALLOW, bottleneck="fsq"),
    "stages": replace(SHALLOW, bottleneck="residual_fsq"),
    "image": replace(SHALLOW, media="image"),
}

STORED = Path(__file__).parent / "stored/tokens-v1.safetensors"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, config in MODELS.items():
        seeded(config).save_pretrained(folder / name)
    tiny("tiny-DV").save_pretrained(folder / "tiny-DV")
    return folder


@pytest.fixture
def run(models, tmp_path, monkeypatch, capsys):
    """Runs a command in tmp_path. With `fails`, its last line must be an error with those words."""
    monkeypatch.chdir(tmp_path)

    def run(line, model="continuous", fails=None, device="cpu"):
        status = command(*line.split(), "--model", models / model, "--device", device)
        captured = capsys.readouterr()
        assert status == (1 if fails else 0), captured.err
        if fails:
            assert fails in captured.err.splitlines()[-1]
        return captured

    return run


def write_clip(path, frames, height=13, width=22, **options):
    pixels = np.random.default_rng(frames).integers(0, 256, (frames, height, width, 3), dtype=np.uint8)
    with VideoWriter(path, lossless=str(path).endswith(".mkv"), **options) as writer:
        writer.write(pixels)
    return to_tensor(pixels)[None]


def assert_holds(path, pixels):
    found = probe(path).clip().astype(int)
    assert found.shape == to_frames(pixels[0]).shape
    assert np.abs(found - to_frames(pixels[0])).max() <= 1


@pytest.mark.parametrize("frames", [*range(1, 19), 72])
def test_every_length_comes_back_unshifted(frames, run):
    model, clip = seeded(SHALLOW), write_clip("in.mkv", frames)
    assert run("encode in.mkv -o t.safetensors").out == "t.safetensors\n"
    run("decode t.safetensors -o out.mkv --lossless")
    assert_same_tokens(TokenFile.open("t.safetensors").read(), model.encode(clip))
    assert_holds("out.mkv", model(clip).video)


@pytest.mark.parametrize(
    ("name", "options"),
    [("discrete", {}), ("image", {}), ("stages", {}), ("continuous", {"window": 17}), ("continuous", {"tile": 16})],
)
def test_commands_equal_the_library(name, options, run):
    model, clip = seeded(MODELS[name]), write_clip("in.mkv", 20)
    flags = " ".join(f"--{key} {value}" for key, value in options.items()) + " --chunk-frames 3"
    tokens = model.encode(clip, **options)
    run(f"encode in.mkv -o t.safetensors {flags}", name)
    assert_same_tokens(load_file("t.safetensors")["tokens"].movedim(0, -3)[None], tokens)
    run(f"decode t.safetensors -o decoded.mkv --lossless {flags if 'tile' in options else ''}", name)
    run(f"reconstruct in.mkv -o both.mkv --lossless --side-by-side {flags}", name)
    pixels = model.decode(tokens, shape=clip.shape, **options)
    assert_holds("decoded.mkv", pixels)
    assert_holds("both.mkv", torch.cat([clip, pixels], dim=4))


def test_decode_follows_the_context_of_encode(run):
    model, clip = seeded(SHALLOW), write_clip("in.mkv", 25)
    run("encode in.mkv -o t.safetensors --context-frames 1")
    run("decode t.safetensors -o frames")
    tokens = model.encode_stream([clip], context_frames=1)
    assert_holds("frames", torch.cat(list(model.decode_stream(tokens, shape=clip.shape, context_frames=1)), 2))


def test_timing_and_pixel_shape_survive(run):
    times = [0, 0.1, 0.15, 0.5, 0.6]
    write_clip("in.mp4", 5, 16, 24, rate=Fraction(50, 7), times_s=times, pixel_aspect=Fraction(4, 3))
    run("encode in.mp4 -o t.safetensors")
    run("decode t.safetensors -o out.mp4")
    video = probe("out.mp4")
    assert (video.height, video.width, video.pixel_aspect) == (16, 24, Fraction(4, 3))
    assert video.times_s == pytest.approx(times, abs=1e-3)


def test_stills_and_folders_of_frames(run):
    still, clip = write_clip("in.png", 1), write_clip("frames", 3)
    run("reconstruct in.png -o out.png")
    assert_holds("out.png", seeded(SHALLOW)(still).video)
    run("encode frames -o t.safetensors --rate 30000/1001")
    tokens = TokenFile.open("t.safetensors")
    assert (tokens.frames, tokens.height, tokens.width, tokens.rate) == (3, 13, 22, Fraction(30000, 1001))
    assert_same_tokens(tokens.read(), seeded(SHALLOW).encode(clip))


def test_reconstruct_keeps_the_sound(run):
    rabbit = probe(sample_clips() / "rabbit.mp4")
    with VideoWriter("in.mp4", rate=rabbit.rate, sound_from=rabbit) as writer:
        writer.write(rabbit.clip(size=(10, 16)))
    run("reconstruct in.mp4 -o out.mp4 --chunk-frames 64")

    def sound(path):
        with av.open(path) as file:
            return [bytes(packet) for packet in file.demux(audio=0)]

    assert len(sound("in.mp4")) > 100
    assert sound("out.mp4") == sound("in.mp4")
    assert (probe("out.mp4").frames, probe("out.mp4").rate) == (rabbit.frames, rabbit.rate)


def test_another_model_is_refused_but_another_precision_is_not(run, tmp_path, device):
    write_clip("in.mkv", 3)
    run("encode in.mkv -o t.safetensors --precision bf16", device=device)
    run("decode t.safetensors -o out.mp4", "other", fails="encoded by another model")
    run("decode t.safetensors -o out.mp4 --allow-other-model", "discrete", fails="holds tokens of shape")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.mkv", "t.safetensors"]
    run("decode t.safetensors -o out.mp4", device=device)
    run("decode t.safetensors -o other.mp4 --allow-other-model", "other")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": "2"}, "token file version 2; this release reads up to 1"),
        ({"format": "pt"}, "not a token file"),
        ({"height": "100000", "width": "100000"}, "past the limit"),
        ({"frames": "40"}, "holds tokens of shape"),
        ({"rate": "1/0"}, "damaged header"),
        ({"window": "0"}, "window is 0"),
    ],
)
def test_a_bad_header_is_refused(change, message, run, tmp_path):
    with safe_open(STORED, "pt") as file:
        save_file({"tokens": file.get_tensor("tokens")}, "t.safetensors", file.metadata() | change)
    run("decode t.safetensors -o out.mp4", "tiny-DV", fails=message)
    assert not (tmp_path / "out.mp4").exists()


def test_a_stored_version_1_file_still_opens(run):
    shutil.copy(STORED, "t.safetensors")
    tokens = TokenFile.open("t.safetensors")
    assert (tokens.fingerprint, tokens.shape) == (fingerprint(tiny("tiny-DV").network), (1, 3, 2, 2))
    run("decode t.safetensors -o out.mp4", "tiny-DV")
    video = probe("out.mp4")
    assert (video.frames, video.height, video.width, video.rate) == (10, 18, 32, 25)


def test_mistakes_take_one_line_and_leave_nothing(run, tmp_path):
    write_clip("in.mp4", 30, 32, 32)
    data = (tmp_path / "in.mp4").read_bytes()
    (tmp_path / "cut.mp4").write_bytes(data[: len(data) // 2])
    (tmp_path / "cut.safetensors").write_bytes((STORED).read_bytes()[:-4])
    before = set(tmp_path.iterdir())
    cases = {
        "encode cut.mp4 -o t.safetensors": "cut.mp4",
        "encode missing.mp4 -o t.safetensors": "does not exist",
        "encode in.mp4 -o t.pt": "must end in .safetensors",
        "encode in.mp4 cut.mp4 -o t.safetensors": "Name a folder",
        "encode in.mp4 -o t.safetensors --tile 9": "multiple of 4",
        "decode cut.safetensors -o out.mp4": "cut off",
        "decode in.mp4 -o out.mp4": "not a token file",
        "reconstruct in.mp4 -o in.mp4": "is the input itself",
        "reconstruct in.mp4 -o out.png": "one frame only",
        "reconstruct in.mp4 -o out.xyz": "out.xyz",
    }
    for line, message in cases.items():
        captured = run(line, fails=message)
        assert (captured.out, captured.err.count("\n")) == ("", 1)
        assert set(tmp_path.iterdir()) == before


def test_a_batch_skips_what_is_done_and_names_what_is_bad(run, tmp_path):
    write_clip("media/a.mkv", 3)
    write_clip("media/deep/a.png", 1)
    (tmp_path / "media/bad[red].mp4").write_text("not a video")
    assert "bad[red].mp4" in run("encode media -o tokens", fails="1 of 3 files failed").err
    (tmp_path / "media/bad[red].mp4").unlink()
    files = [tmp_path / "tokens/a.mkv.safetensors", tmp_path / "tokens/deep/a.png.safetensors"]
    assert sorted(tmp_path.glob("tokens/**/*.safetensors")) == files

    kept = files[1].stat().st_ino
    write_clip("media/a.mkv", 5)
    run("encode media -o tokens")
    assert (TokenFile.open(files[0]).frames, files[1].stat().st_ino) == (5, kept)
    assert "another model or options" in run("encode media -o tokens", "other", fails="2 of 2").err
    assert "another model or options" in run("encode media -o tokens --window 17", fails="2 of 2").err
    run("encode media -o tokens --overwrite", "other")

    assert run("decode tokens -o back", "other").out.split() == ["back/a.mkv.mp4", "back/deep/a.png"]
    assert run("reconstruct media -o media/out").out.split() == ["media/out/a.mkv.mp4", "media/out/deep/a.png"]
    # Those two could as well be the user's own files, so a second run does not replace them.
    assert run("reconstruct media -o media/out", fails="would replace the input media/out/a.mkv.mp4").out == ""
    assert "input itself" in run("reconstruct media/deep -o media/deep", fails="input itself").err


def test_no_output_replaces_another_input_or_the_model(run, tmp_path):
    write_clip("media/a.mp4", 1)
    write_clip("media/deep/a.mp4", 2)
    seeded(SHALLOW).save_pretrained("own")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    run("reconstruct media/a.mp4 media/deep/a.mp4 -o media/deep", fails="would replace the input media/deep/a.mp4")
    run("encode media/a.mp4 -o own/model.safetensors", tmp_path / "own", fails="the model itself")
    run("export -o own --formats folder --precision bf16", tmp_path / "own", fails="the model itself")
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == before


def test_running_out_of_memory_says_what_to_lower(run, tmp_path, monkeypatch):
    def exhaust(*unused):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    write_clip("in.mkv", 1)
    monkeypatch.setattr("treadle.videotokenizer.networks.interface.Network._to_latents", exhaust)
    run("encode in.mkv -o t.safetensors", fails="in.mkv ran out of memory. Lower --chunk-frames")
    assert [path.name for path in tmp_path.iterdir()] == ["in.mkv"]


FREED_BELOW_A_LIVE_BLOCK = """
import os, runpy, sys
def resident():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
runpy.run_path(sys.argv[1])["return_large_blocks"]()
size = 16 << 20
b"x" * size  # Freeing one is what makes glibc put the next on its heap.
activation, past = b"x" * size, b"x" * size
before = resident()
del activation
print((before - resident()) / size)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="The setting is glibc's.")
def test_a_freed_activation_goes_back_to_the_system(run, monkeypatch):
    # A new process, as a used heap has holes that would take the blocks.
    assert float(subprocess.check_output([sys.executable, "-c", FREED_BELOW_A_LIVE_BLOCK, heap.__file__])) > 0.9
    calls = []
    monkeypatch.setattr(coding_handlers, "return_large_blocks", lambda: calls.append(1))
    write_clip("in.mkv", 1)
    run("encode in.mkv -o t.safetensors")
    assert calls


def encode_in(folder, model):
    with chdir(folder), redirect_stdout(io.StringIO()) as printed:
        return command("encode", "media", "-o", "tokens", "--model", model, "--device", "cpu"), printed.getvalue()


def test_two_ranks_share_a_folder(models, tmp_path, launch):
    clips = {frames: write_clip(tmp_path / f"media/{frames}.mkv", frames) for frames in (2, 3, 4)}
    job = launch(encode_in, tmp_path, models / "continuous", ranks=2)
    statuses, printed = zip(*job.results(), strict=True)
    assert statuses == (0, 0), job.stderr()
    assert all(printed)
    assert sorted("".join(printed).split()) == [f"tokens/{frames}.mkv.safetensors" for frames in clips]
    assert "already encoded" not in job.stderr()
    for frames, clip in clips.items():
        found = TokenFile.open(tmp_path / f"tokens/{frames}.mkv.safetensors").read()
        assert_same_tokens(found, seeded(SHALLOW).encode(clip))
