"""The examples, each in a process of its own."""

import contextlib
import io
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def numbers_printed_by(script, *arguments):
    sys.argv = [script, *map(str, arguments)]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(ROOT / "examples" / script), run_name="__main__")
    return [float(number) for number in re.findall(r"\d+\.\d+", output.getvalue())]


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_classifier_learns(ranks, launch, tmp_path):
    (accuracy,) = launch(numbers_printed_by, "classifier.py", tmp_path / "run", 80, ranks=ranks).results()[0]
    assert accuracy > 0.9


def test_the_gan_finds_the_circle(launch, tmp_path):
    ((distance,),) = launch(numbers_printed_by, "gan.py", tmp_path / "run", 600).results()
    assert distance < 0.4  # An untrained generator is almost 2 away.


def test_fine_tuning_lowers_the_held_out_loss(launch, tmp_path):
    text = tmp_path / "tables.txt"
    text.write_text("".join(f"{a} times {b} makes {a * b}.\n" for a in range(2, 12) for b in range(2, 12)))
    ((before, after),) = launch(numbers_printed_by, "finetune_gpt2.py", text, tmp_path / "run", 4).results()
    assert after < before - 0.1


def test_the_slurm_script_requeues_an_unfinished_run_only(tmp_path):
    stand_ins = {
        "srun": 'SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=1 exec "$@"',
        "scontrol": 'if [ "$1" = show ]; then echo localhost; else echo "$@"; fi',
        "python": f'exec "{sys.executable}" "$@"',
    }
    for name, script in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    variables = {**os.environ, "PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}

    def submit(code):
        command = ["bash", ROOT / "examples" / "slurm.sbatch", "-c", code]
        job = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
        return job.returncode, job.stdout

    assert submit("from treadle.trainloop import Preempted; raise Preempted(3)") == (75, "requeue 7\n")
    assert submit("import os; print(os.environ['RANK'], os.environ['MASTER_ADDR'])") == (0, "0 localhost\n")
    assert submit("import signal; signal.raise_signal(signal.SIGUSR1)")[1] == "requeue 7\n"
    assert submit("raise KeyError") == (1, "")
