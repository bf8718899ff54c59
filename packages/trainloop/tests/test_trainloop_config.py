import warnings
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from treadle.trainloop.cli import CommandParser, run_command
from treadle.trainloop.config import ConfigError, RunConfig, from_mapping, load_config, read_config, save_config


@dataclass(frozen=True)
class Network:
    widths: tuple[int, ...] = (1, 2)
    learning_rate: float = 0.1
    name: str = "small"


@dataclass
class Config(RunConfig):
    model: Network = field(default_factory=Network)


TEXT = "steps: 010\nrun_dir: 007\ndata: no\n\nmodel:\n  learning_rate: 3e-4\n  name: café\n"


@pytest.mark.parametrize(
    "content", [TEXT.encode(), TEXT.replace("\n", "\r\n").encode("utf-8-sig"), f"---\n# mine\n{TEXT}".encode("utf-16")]
)
def test_a_file_as_people_save_it_with_overrides_on_top(content, tmp_path):
    (tmp_path / "a=b.yaml").write_bytes(content)
    config = load_config(Config, ["seed=3", "steps=12", str(tmp_path / "a=b.yaml"), "model.widths=4,8", "debug=True"])
    model = Network((4, 8), 3e-4, "café")
    assert config == Config(steps=12, run_dir="007", data="no", seed=3, debug=True, model=model)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(text=st.lists(st.sampled_from([*"\\${}:#'\" =[,é1", "${oc.env:HOME}", "null"])).map("".join))
def test_text_stays_text_through_saving(text, tmp_path_factory):
    path = tmp_path_factory.getbasetemp() / "saved.yaml"
    config = load_config(Config, [f"run_dir={text}", "keep_last=null"])
    assert config.run_dir == text
    save_config(config, path)
    assert load_config(Config, [str(path)]) == config == from_mapping(Config, read_config(path))


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("stpes=3", "unknown key 'stpes'; the nearest is 'steps'"),
        ("Steps=3", "the nearest is 'steps'"),
        ("learning_rate=3", "the nearest is 'model.learning_rate'"),
        ("model.width=3", "the nearest is 'model.widths'"),
        ("steps=many", "steps: .*'many'"),
        ("steps=1.5", "steps: .*'1.5'"),
        ("steps=true", "steps: "),
        ("run_dir=???", "give it a value"),
        ("steps=", "steps has no value"),
        ("steps=-1", "at least 0"),
        ("model=big", "model is a section"),
        ("model.widths=a,b", "model.widths"),
        ("precision=half", "choose one of fp32"),
        ("missing.yaml", "neither a config file"),
    ],
)
def test_a_wrong_argument_is_one_line(argument, message):
    with pytest.raises(ConfigError, match=message) as caught:
        load_config(Config, [argument])
    assert "\n" not in str(caught.value)


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"steps: 1\nsteps: 2", "line 2: the key 'steps' appears twice"),
        (b"model:\n\tname: x", "line 2"),
        (b"steps=3", "key: value"),
        (b"config_version: 2", "config_version 2"),
        (b"data: !!python/object/apply:os.getcwd []", "tag .* is not allowed"),
        ("data: café".encode("cp1252"), "not UTF-8"),
        (b"data: &a [*a]", "refers to itself"),
        pytest.param(BOMB.encode(), "expands to more than", id="aliases"),
        pytest.param(b"#" * 2_000_000, "larger than", id="size"),
    ],
)
def test_a_wrong_file_is_named(content, message, tmp_path):
    (tmp_path / "bad.yaml").write_bytes(content)
    with pytest.raises(ConfigError, match=f"bad.yaml.*{message}"):
        load_config(Config, [str(tmp_path / "bad.yaml")])


def test_presets_and_the_global_batch(tmp_path, monkeypatch):
    (tmp_path / "large.yaml").write_text("global_batch: 12\naccumulate: 2")
    config = load_config(Config, ["large"], ready=tmp_path)
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert config.batch_size() == 2
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(ConfigError, match="multiple of 8"):
        config.batch_size()


def test_a_command_gives_one_line_and_a_status(capsys, tmp_path):
    def handler(arguments):
        warnings.warn("mind\nthis", stacklevel=1)
        Path(arguments.words[0]).read_text()

    parser = CommandParser(prog="tool", distribution="pytest", example="tool read FILE")
    command = parser.add_commands().add_parser("read", example="tool read FILE")
    command.add_argument("words", nargs="+")
    command.set_defaults(handler=handler)

    assert run_command(parser, ["read", str(tmp_path / "x")]) == 1
    assert capsys.readouterr().err == f"warning: mind this\ntool: error: {tmp_path / 'x'}: No such file or directory\n"
    with pytest.raises(FileNotFoundError), pytest.warns(UserWarning, match="mind"):
        run_command(parser, ["read", str(tmp_path / "x"), "debug=true"])
    with pytest.raises(SystemExit, match="2"):
        run_command(parser, ["read"])
    assert capsys.readouterr().err.count("\n") == 1
    with pytest.raises(SystemExit, match="0"):
        run_command(parser, ["read", "--version"])
    assert capsys.readouterr().out == f"pytest {pytest.__version__}\n"
