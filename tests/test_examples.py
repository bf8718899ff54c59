"""The examples, each in a process of its own."""

import contextlib
import io
import re
import runpy
import sys
import time
from pathlib import Path

import pytest

from treadle.checkpointing import list_steps

ROOT = Path(__file__).parents[1]


def printed_by(script, *arguments):
    sys.argv = [script, *map(str, arguments)]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(ROOT / "examples" / script), run_name="__main__")
    return output.getvalue()


def numbers_printed_by(script, *arguments):
    return [float(number) for number in re.findall(r"\d+\.\d+", printed_by(script, *arguments))]


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_classifier_learns(ranks, launch, tmp_path):
    (accuracy,) = launch(numbers_printed_by, "classifier.py", tmp_path / "run", 80, ranks=ranks).results()[0]
    assert accuracy > 0.9


def test_the_gan_finds_the_circle(launch, tmp_path):
    ((distance,),) = launch(numbers_printed_by, "gan.py", tmp_path / "run", 600).results()
    assert distance < 0.4  # An untrained generator is almost 2 away.


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "tables.txt"
    path.write_text("".join(f"{a} times {b} makes {a * b}.\n" for a in range(2, 12) for b in range(2, 12)))
    return path


def test_fine_tuning_lowers_the_held_out_loss(text, launch, tmp_path):
    ((before, after),) = launch(numbers_printed_by, "finetune_gpt2.py", text, tmp_path / "run", 4).results()
    assert after < before - 0.1


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_best_classifier_by_auroc_tests_better_than_the_last(ranks, launch, tmp_path):
    best, last = launch(numbers_printed_by, "best_by_auroc.py", tmp_path / "run", ranks=ranks).results()[0]
    assert best > last > 0.7


def test_a_lora_run_is_small_survives_a_kill_and_branches_into_a_cooldown(text, launch, tmp_path):
    def start(name):
        return launch(numbers_printed_by, "lora_cooldown.py", text, tmp_path / name, 5)

    killed = start("killed")
    while 2 not in list_steps(tmp_path / "killed/constant"):
        assert killed.processes[0].is_alive(), killed.stderr()
        time.sleep(0.01)
    killed.kill()
    assert max(list_steps(tmp_path / "killed/constant")) < 5
    ((before, constant, cooled),) = start("killed").results()
    assert cooled < constant < before - 0.1

    start("unbroken").results()
    adapters = [tmp_path / name / "adapter/adapter_model.safetensors" for name in ("killed", "unbroken")]
    assert adapters[0].read_bytes() == adapters[1].read_bytes()
    assert list_steps(tmp_path / "killed/cooldown") == [5, 6, 7]
    size = sum(file.stat().st_size for file in (tmp_path / "killed/cooldown/step_000000007").iterdir())
    assert 3 < size / adapters[0].stat().st_size < 3.3  # The adapter, and AdamW's two moments.


@pytest.mark.parametrize("index", [7, 3000])
def test_the_bad_sample_is_found(index, tmp_path, launch):
    (output,) = launch(printed_by, "find_bad_sample.py", tmp_path / "run", index).results()
    logged, _, replayed = re.findall(r"\d+\.\d+", output)
    assert (replayed, output.split()[-1]) == (logged, str(index))
