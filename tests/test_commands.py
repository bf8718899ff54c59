"""What every command has, and what the two model packages' commands have in common."""

import importlib
import shlex
import subprocess
import sys

import pytest
import yaml
from public_api import parsers
from workspace import PACKAGES

from treadle.trainloop.config import to_yaml

COMMANDS = [name for name in PACKAGES if "scripts" in PACKAGES[name]["project"]]
MODELS = ["videotokenizer", "flowaudio"]


def main(package, *arguments):
    try:
        return importlib.import_module(f"treadle.{package}.cli").main(arguments)
    except SystemExit as stop:
        return stop.code


@pytest.mark.parametrize("package", COMMANDS)
def test_every_command_has_a_version_and_help_whose_examples_parse(package, capsys):
    top, *_ = every = parsers(package)
    for parser in every:
        words = parser.prog.split()[1:]
        assert main(package, *words, "--version") == 0
        assert capsys.readouterr().out == f"treadle-{package} {PACKAGES[package]['project']['version']}\n"
        assert main(package, *words, "--help") == 0
        examples = capsys.readouterr().out.partition("\nexample:\n")[2].splitlines()
        assert examples
        for line in examples:
            arguments = shlex.split(line.partition(f"{top.prog} ")[2])
            assert arguments[: len(words)] == words
            top.parse_args(arguments)


@pytest.mark.parametrize("package", COMMANDS)
def test_help_waits_for_no_heavy_import(package):
    code = f"import sys, treadle.{package}.cli as cli; cli.build_parser().format_help(); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert {"torch", "numpy", "av", "huggingface_hub", "omegaconf"}.isdisjoint(loaded)


@pytest.mark.parametrize("package", COMMANDS)
def test_a_wrong_option_is_one_line(package, capsys):
    assert main(package, parsers(package)[1].prog.split()[1], "--no-such-option") == 2
    assert capsys.readouterr().err.count("\n") == 1


def test_a_model_is_named_the_same_way_everywhere():
    for parser in (each for package in MODELS for each in parsers(package)):
        flags = parser._option_string_actions
        if "--model" in flags and flags["--model"].required:
            assert "--no-ema" in flags, parser.prog
            if not parser.prog.endswith(" export"):
                assert (flags["--device"].default, flags["--precision"].default) == ("auto", "fp32"), parser.prog


@pytest.mark.parametrize("package", MODELS)
def test_the_config_that_is_shown_loads_as_it_is(package, tmp_path, capsys):
    shared = [
        "optimizer.clip_norm=0",
        "optimizer.decay=Step",
        "optimizer.milestones=5,9",
        "compile=eager",
        "init=random",
    ]
    assert main(package, "train", "laptop", *shared, "--show-config") == 0
    shown = capsys.readouterr().out
    assert yaml.safe_load(shown)["optimizer"]["milestones"] == [5, 9]
    (tmp_path / "shown.yaml").write_text(shown)
    schema = importlib.import_module(f"treadle.{package}.training").TrainConfig
    assert to_yaml(schema.from_arguments(str(tmp_path / "shown.yaml"))) == shown


@pytest.mark.parametrize("package", MODELS)
@pytest.mark.parametrize(
    "setting",
    [
        "optimizer.lr=-1",
        "optimizer.betas=0.9,1",
        "optimizer.betas=0.9",
        "optimizer.decay=step",
        "compile=true",
        "steps=null",
    ],
)
def test_a_shared_key_is_checked_in_both(package, setting, capsys):
    assert main(package, "train", setting, "--show-config") == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert setting.partition("=")[0] in line
