"""The examples of release 0.1, unchanged, on today's code."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from releases import LOSS_IN_FLOAT32, SCRIPTS, Stop, beyond, differences, read, upgrade_midway

pytest_plugins = ["releases"]
pytestmark = pytest.mark.promises

TINY_FLOW = "model.width=16 model.heads=2 model.joint_blocks=2 model.fused_blocks=1 model.duration_s=1 global_batch=2"
SHORT_FLOW = f"{TINY_FLOW} steps=6 optimizer.warmup=0 sampling.steps=2 previews.count=0 inference.every=null"
SHORT_TOKENIZER = "steps=2 model.channels=8 model.z_channels=6 clips.crop=16 clips.frames=9 clips.held_out_frames=9"


@pytest.fixture
def examples(release_tree):
    return release_tree / "examples"


def numbers(outcome):
    return [float(number) for number in re.findall(r"\d+\.\d+", outcome.stdout)]


def test_this_file_names_every_example(examples):
    text, scripts = Path(__file__).read_text(), [path.name for path in examples.iterdir() if path.suffix != ".md"]
    assert len(scripts) == 8
    assert [name for name in scripts if f'"{name}"' not in text] == []


@pytest.mark.parametrize(("script", "ranks"), [("classifier.py", 1), ("classifier.py", 2), ("gan.py", 1)])
def test_a_trainer_example_goes_on_from_its_own_run(old, new, examples, tmp_path, script, ranks):
    command = (examples / script, "run", 60)
    runs = upgrade_midway(old, new, tmp_path, *command, stop=Stop(30), resumes_from=30, ranks=ranks)
    assert beyond(LOSS_IN_FLOAT32 if ranks > 1 else {}, runs.checkpoint_differences("run/checkpoints")) == {}
    from_the_start = new.run(tmp_path / "new", *command, ranks=ranks)
    assert numbers(from_the_start) == numbers(runs.printed_upgraded) == numbers(runs.printed_unbroken) != []


def test_a_hand_written_loop_goes_on_from_its_checkpoints(old, new, examples, tmp_path):
    command, stop = (examples / "own_loop_checkpoints.py", "run", 200), Stop(120, "run/step_000000100")
    runs = upgrade_midway(old, new, tmp_path, *command, stop=stop, resumes_from=100)
    assert runs.checkpoint_differences("run") == {}
    assert numbers(runs.printed_upgraded) == numbers(runs.printed_unbroken) != []


def test_a_hand_written_loop_with_callbacks_logs_and_prints_the_same(old, new, examples, tmp_path):
    before, after = (
        code.run(tmp_path / name, examples / "own_loop_callbacks.py", "run")
        for code, name in ((old, "old"), (new, "new"))
    )
    assert after.stdout == before.stdout != ""
    assert differences(*(read(tmp_path / name / "run/metrics.jsonl") for name in ("old", "new"))) == {}


def test_fine_tuning_lowers_the_held_out_loss(new, examples, tmp_path):
    """This downloads DistilGPT2."""
    text = "".join(f"{a} times {b} makes {a * b}.\n" for a in range(2, 12) for b in range(2, 12))
    (tmp_path / "tables.txt").write_text(text)
    before, after = numbers(new.run(tmp_path, examples / "finetune_gpt2.py", "tables.txt", "run", 4))
    assert after < before - 0.1


def test_a_tokenizer_of_the_release_conditions_the_sound(old, new, examples, media, tmp_path):
    from treadle.flowaudio import Audio

    old.run(tmp_path, f"videotokenizer train run_dir=tokenizer data={media}/videos {SHORT_TOKENIZER}")
    command = (
        examples / "tokenizer_condition.py",
        tmp_path / "tokenizer",
        "run",
        f"data={media}/media",
        SHORT_FLOW,
    )
    runs = upgrade_midway(old, new, tmp_path, *command, stop=Stop(3), resumes_from=3)
    assert runs.checkpoint_differences("run/checkpoints") == {}
    assert Audio.load(runs.upgraded / "run/rabbit.mp4").samples.any()


def test_the_demo_leaves_what_it_says(new, examples, media, tmp_path):
    from treadle.videotokenizer.video import probe

    settings = (f"{SHORT_TOKENIZER} data={media}/videos", f"{SHORT_FLOW} data={media}/media")
    printed = new.run(
        tmp_path, SCRIPTS / "with_short_training.py", examples / "demo.py", *map(shlex.quote, settings)
    ).stdout
    assert "PSNR" in printed and "Validation loss" in printed
    reconstruction, with_sound = (probe(path) for path in re.findall(r": +(/.+\.mp4)", printed))
    assert reconstruction.width == 2 * with_sound.width


def test_the_slurm_script_requeues_a_preempted_run_only(examples, tmp_path):
    stand_ins = {
        "srun": 'SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=1 exec "$@"',
        "scontrol": 'if [ "$1" = show ]; then echo localhost; else echo "$@"; fi',
        "python": f'exec "{sys.executable}" "$@"',
    }
    for name, script in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    variables = {**os.environ, "PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}

    def submit(*arguments):
        command = ["bash", examples / "slurm.sbatch", *arguments]
        job = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True, check=False)
        return job.returncode, job.stdout

    assert submit("-c", "from treadle.trainloop import Preempted; raise Preempted(3)") == (75, "requeue 7\n")
    status, printed = submit(examples / "classifier.py", "run", "20")
    assert status == 0 and re.fullmatch(r"accuracy \S+\n", printed)
