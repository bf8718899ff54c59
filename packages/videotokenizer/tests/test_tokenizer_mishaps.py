"""Full disks, scarce memory, signals, odd names and outputs in the wrong place: nothing is lost, and all is said."""

import json
import os
import resource
import shutil
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from tokenizer_fixtures import command, run_one_block, seeded
from training_fixtures import SHALLOW, SMALL, PreemptAt, run, stills

from treadle.checkpointing import list_steps
from treadle.trainloop import Preempted
from treadle.videotokenizer import Architecture, TokenFile, Tokenizer
from treadle.videotokenizer.export import BackgroundExporter, background
from treadle.videotokenizer.networks.interface import Network

IMAGE = Architecture(spatial_compression=4, channels=4, channels_mult=(1,), latent_channels=6, media="image")
STORED = Path(__file__).parent / "stored"


@pytest.fixture(autouse=True)
def beside_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    seeded(IMAGE).save_pretrained("model")


def with_model(line, *more):
    return command(*line.split(), *more, "--model", "model", "--device", "cpu")


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@contextmanager
def room_for(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(
    "line",
    [
        "encode media -o out",
        "reconstruct media -o out",
        "decode tokens.safetensors -o out.png",
        "evaluate media --save-with-stats out",
        "export -o out --formats folder",
        "export -o out --formats jit --shape 1,3,8,8",
        "export -o out --formats pt2 --shape 1,3,8,8 --no-strict",
    ],
)
def test_a_full_disk_is_one_line_that_names_the_output(line, capsys, monkeypatch):
    run_one_block(monkeypatch)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # The limit would cut off what a late import caches.
    stills(Path("media"), 2, size=(40, 40))
    with_model("encode media/0.png -o tokens.safetensors")
    before = files()
    with room_for(2000):
        assert with_model(line) == 1
    (message,) = capsys.readouterr().err.splitlines()
    assert "Cannot write out" in message and "File too large" in message
    assert files() == before and not list(Path().rglob(".*"))


@pytest.mark.parametrize(("line", "advice"), [("encode media -o out", "--tile"), ("evaluate media", "--short-side")])
def test_a_file_too_large_for_the_memory_is_named_and_the_others_are_done(line, advice, capsys, monkeypatch):
    to_latents = Network._to_latents

    def greedy(self, video, stream):
        torch.empty(1 << 60 if video.shape[-1] > 16 else 0, dtype=torch.uint8)
        return to_latents(self, video, stream)

    monkeypatch.setattr(Network, "_to_latents", greedy)
    stills(stills(Path("media"), 2), 1, size=(20, 20))
    assert with_model(line) == line.startswith("encode")
    done, _, skipped = capsys.readouterr().out.partition("Skipped 1 file:")
    assert "1.png" in done and "0.png ran out of memory" in skipped and advice in skipped


def test_names_that_are_not_utf8_stop_nothing_and_skipped_files_are_in_each_result(capsys, monkeypatch):
    media, odd = stills(Path("media"), 3), os.fsdecode(b"0caf\xe9")
    try:
        (media / "0.png").rename(media / f"{odd}.png")
    except OSError:
        pytest.skip("This file system takes UTF-8 names only.")
    (media / f"{odd}.mp4").write_text("Not a video.")

    assert command("train", *SMALL, *SHALLOW, "data=media", "run_dir=run", "steps=1") == 0
    assert "Skipped 1 file:\n  0caf\\xe9.mp4: " in capsys.readouterr().out
    summary = json.loads(Path("run/summary.json").read_text())
    assert (list(summary["after"]["files"]), list(summary["skipped"])) == ([r"0caf\xe9.png"], [r"0caf\xe9.mp4"])
    assert with_model("evaluate media --json") == 0
    report = json.loads(capsys.readouterr().out)
    assert r"0caf\xe9.png" in report["files"] and list(report["skipped"]) == [r"0caf\xe9.mp4"]
    json.dumps([summary, report], ensure_ascii=False).encode()  # No lone surrogate is left, which other tools refuse.

    for _ in range(2):
        assert with_model("encode media -o tokens") == 1
        assert "Skipped 1 file:\n  media/0caf\\xe9.mp4: " in capsys.readouterr().out
    assert TokenFile.open(f"tokens/{odd}.png.safetensors").read().shape == (1, 6, 1, 4, 4)
    assert with_model("decode tokens -o back") == 0 and Path(f"back/{odd}.png").is_file()
    run_one_block(monkeypatch)
    assert with_model("export --formats jit --shape 1,3,8,8 -o", odd) == 0


def test_decoding_a_batch_does_not_replace_the_originals(capsys):
    stills(Path("media"), 1)
    with_model("encode media -o tokens")
    before = files()
    assert with_model("decode tokens -o media") == 1
    assert "media/0.png is the original" in capsys.readouterr().out and files() == before
    assert with_model("decode tokens/0.png.safetensors -o media/0.png") == 0  # An output that the user has named.
    assert "is being replaced" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("encode media/0.png -o run/model/model.safetensors --model model", "other tensors than tokens"),
        ("reconstruct media -o media/0.png --model model", "a frame of the input"),
        ("export --formats folder -o run/model --model run/checkpoints/step_000000002 --no-ema", "weights of the run"),
        ("export --formats folder -o run/checkpoints/step_000000003 --model model", "weights of the run"),
        ("evaluate media --save-with-stats run/model --model run --no-ema", "weights of the run"),
        ("evaluate media --save-with-stats run --model run", "weights of the run"),
        ("evaluate media --save-with-stats model --model model --precision bf16", "round the model itself"),
    ],
)
def test_no_output_replaces_a_model_or_an_input(line, message, capsys):
    stills(Path("media"), 1)
    shutil.copytree(STORED / "run-v1", "run")
    before = files()
    assert command(*line.split(), "--device", "cpu") == 1
    assert message in capsys.readouterr().err and files() == before


def test_a_model_takes_new_statistics_in_place_and_a_project_is_no_run():
    stills(Path("media"), 1)
    shutil.copytree(STORED / "run-v1", "run")
    old = Tokenizer.from_pretrained("run/model").latent_stats
    assert command("evaluate", "media", "--model", "run", "--save-with-stats", "run/model") == 0
    assert Tokenizer.from_pretrained("run/model").latent_stats not in (old, None)
    Path("checkpoints").mkdir()
    Path("config.yaml").write_text("project: mine\n")
    assert with_model("export --formats folder -o checkpoints/tokenizer") == 0


def child_runs(monkeypatch, code):
    """Make the exporter's process run this, which is quick to start, in place of an export."""
    monkeypatch.setattr(background, "_CHILD", code)


def test_a_preempted_run_leaves_its_export_and_the_next_job_makes_up_for_it(monkeypatch):
    arguments = (stills(Path("media"), 1), "run", *SHALLOW, "export.formats=folder", "checkpoint_every=1")
    with monkeypatch.context() as patch, pytest.raises(Preempted):
        child_runs(patch, "import signal; signal.pause()")
        run(*arguments, "steps=9", callbacks=[PreemptAt(2)])
    assert list_steps("run/checkpoints") == [1, 2] and not list(Path("run").glob("exports/*"))

    Path("run/exports/.step_000000000.0123abcd.partial/new").mkdir(parents=True)
    with pytest.warns(UserWarning, match="callbacks"):
        run(*arguments, "steps=2")
    assert sorted(path.name for path in Path("run/exports").iterdir()) == ["step_000000001", "step_000000002"]
    for path in Path("run/exports").iterdir():
        exported, saved = Tokenizer.from_pretrained(path), Tokenizer.from_pretrained(f"run/checkpoints/{path.name}")
        torch.testing.assert_close(exported.state_dict(), saved.state_dict(), rtol=0, atol=0)


def test_a_failed_export_costs_no_checkpoint(monkeypatch):
    child_runs(monkeypatch, "raise SystemExit('No room.')")
    with pytest.raises(OSError, match="step_000000001 failed: No room"):
        run(stills(Path("media"), 1), "run", *SHALLOW, "export.formats=folder", "checkpoint_every=1", "steps=9")
    assert list_steps("run/checkpoints") == [1, 2]


def test_an_export_outlasts_a_signal_to_the_job_and_a_cancelled_one_leaves_nothing(monkeypatch):
    exporter, weights = BackgroundExporter(), seeded(IMAGE).state_dict()
    child_runs(monkeypatch, "import os, signal; [os.kill(os.getpid(), n) for n in (signal.SIGTERM, signal.SIGUSR1)]")
    exporter.submit(IMAGE, weights, "out")
    exporter.wait()

    writing = "with atomic_output('out'): open('started', 'w'); signal.pause()"
    child_runs(monkeypatch, f"import signal; from treadle.checkpointing import atomic_output\n{writing}")
    exporter.submit(IMAGE, weights, "out")
    while not Path("started").exists():
        time.sleep(0.01)
    exporter.cancel()
    assert sorted(path.name for path in Path().iterdir()) == ["model", "started"]
