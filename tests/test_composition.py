"""The examples that join packages without `Trainer`, or join the two models."""

import json
import re
import runpy
import shutil
import signal
import sys
import time

import docs_standins
import pytest
import torch
from workspace import ROOT

from treadle.checkpointing import list_steps, read_checkpoint
from treadle.flowaudio import Audio, FlowAudio
from treadle.videotokenizer import PRESETS, Tokenizer


def example(name, *arguments):
    runpy.run_path(ROOT / "examples" / f"{name}.py")["main"](*map(str, arguments))


def with_checkpointing_alone(folder, halt_at=None):
    sys.modules.update(dict.fromkeys(["treadle.trainloop", "treadle.callbacks"]))
    steps, step = iter(range(10**6)), torch.optim.AdamW.step
    torch.optim.AdamW.step = lambda self: signal.pause() if next(steps) == halt_at else step(self)
    example("own_loop_checkpoints", folder, 200)
    return next(steps)


def test_a_hand_written_loop_that_is_killed_ends_on_the_same_bits(launch, tmp_path):
    killed = launch(with_checkpointing_alone, tmp_path / "killed", 120)
    while 100 not in list_steps(tmp_path / "killed"):
        assert killed.processes[0].is_alive(), killed.stderr()
        time.sleep(0.02)
    killed.kill()
    assert launch(with_checkpointing_alone, tmp_path / "killed").results() == [100]
    assert launch(with_checkpointing_alone, tmp_path / "whole").results() == [200]
    resumed, whole = (read_checkpoint(tmp_path / name, step=200).state["model"] for name in ("killed", "whole"))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


def test_callbacks_clip_average_log_and_stop_a_hand_written_loop(tmp_path, capsys):
    example("own_loop_callbacks", tmp_path)
    step, raw, averaged = map(float, re.findall(r"\d[\d.]*", capsys.readouterr().out))
    assert step < 1000
    assert averaged < 0.28 < raw  # The noise alone costs 0.25.
    lines = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines if "val_ema/loss" in line] == list(range(50, int(step) + 1, 50))
    assert any("grad_norm" in name for line in lines for name in line)


def test_a_frozen_tokenizer_conditions_the_sound(tmp_path):
    torch.manual_seed(0)
    tokenizer = Tokenizer(PRESETS["tiny-CV4"])
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    docs_standins.write_user_files(tmp_path)
    settings = [*docs_standins.short_run("flowaudio", []), f"data={tmp_path / 'media'}", "optimizer.warmup=0"]
    example("tokenizer_condition", tmp_path / "tokenizer", tmp_path / "run", *settings, "steps=6")
    assert Audio.load(tmp_path / "run/rabbit.mp4").samples.any()

    shutil.rmtree(tmp_path / "tokenizer")
    (copy,) = (tmp_path / "run/with_tokenizer").glob("tokenizer-*")
    kept = Tokenizer.from_pretrained(copy, device="cpu")
    torch.testing.assert_close(kept.state_dict(), tokenizer.state_dict(), rtol=0, atol=0)

    def sound():
        model = FlowAudio.from_pretrained(tmp_path / "run/with_tokenizer", device="cpu")
        return model.generate(tmp_path / "clip.mp4", steps=2).samples

    first = sound()
    assert sound().equal(first)
    Tokenizer(kept.config).save_pretrained(copy)  # Other latents for the same video.
    with pytest.warns(UserWarning, match="weights"):
        assert not sound().equal(first)
