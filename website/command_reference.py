"""The reference of the commands and of `train`'s config keys. Neither the parsers nor the configs import torch."""

import argparse
import dataclasses
import importlib
import os
import re
import sys
import textwrap
import typing
from collections.abc import Iterator
from typing import Any

import yaml
from public_api import parsers
from python_reference import described, described_here, find
from workspace import PACKAGES

from treadle.trainloop.config import RunConfig

_TRAINED = ("videotokenizer", "flowaudio")


def commands(faults: list[str]) -> str:
    """The Markdown for every command. It adds the flags without a `help=` to `faults`."""
    os.environ.update(COLUMNS="100", NO_COLOR="1")  # Otherwise argparse would format for this terminal.
    parts = []
    for package in (*_TRAINED, *(name for name in PACKAGES if name not in _TRAINED)):
        if "scripts" in PACKAGES[package]["project"]:
            top, *subcommands = parsers(package)
            parts += [f"## {top.prog}", *_command(top, faults)]
            for parser in subcommands:
                parts += [f"### {parser.prog}", *_command(parser, faults)]
    return "\n\n".join(parts) + "\n"


def _command(parser: argparse.ArgumentParser, faults: list[str]) -> Iterator[str]:
    formatter = parser._get_formatter()
    yield _from_plain_text(parser.description or "")
    if example := textwrap.dedent((parser.epilog or "").partition("\n")[2]):
        yield f'```sh title="Example"\n{example}\n```'
    yield f"```text\n{parser.format_usage()}```"
    for group in parser._action_groups:
        actions = [action for action in group._group_actions if action.dest not in ("help", "version")]
        actions = [action for action in actions if action.help != argparse.SUPPRESS]
        if actions and isinstance(actions[0], argparse._SubParsersAction):
            for each in actions[0]._choices_actions:
                name = f"{parser.prog} {each.dest}"
                yield _definition(f"[`{name}`](#{name.replace(' ', '-')})", _from_plain_text(each.help))
        elif actions:
            yield f"**{group.title.capitalize()}**"
            yield _from_plain_text(group.description or "")
            for action in actions:
                flag = formatter._format_action_invocation(action)
                if not action.help:
                    faults.append(f"`{parser.prog} {flag}` has no help.")
                term = f"`{flag}`" + " *required*" * bool(action.required and action.option_strings)
                yield _definition(term, _from_plain_text(formatter._expand_help(action) if action.help else ""))


def _from_plain_text(text: str) -> str:
    """Help is written for a terminal: set its flags as code, escape the rest, and keep lines such as `main keys: `."""
    text = re.sub(r"`[^`]*`|(--\w[\w-]*)|([*_<\[])", _marked_up, text)
    return re.sub(r"(?<=.)\n(?=[a-z ]+: )", "\n\n", re.sub(r"\n +", " ", text))


def _marked_up(match: re.Match[str]) -> str:
    return f"`{match[1]}`" if match[1] else f"&#{ord(match[2])};" if match[2] else match[0]


def config_keys(faults: list[str]) -> str:
    """The Markdown for the keys of both `train` commands. It adds the keys without a description to `faults`."""
    modules = {name: importlib.import_module(f"treadle.{name}.training.config") for name in _TRAINED}
    configs = {name: module.TrainConfig() for name, module in modules.items()}
    shared = _fields(RunConfig)
    parts = ["## Keys of both commands"]
    for key in shared:
        values = {name: _as_yaml(getattr(config, key)) for name, config in configs.items()}
        each = " and ".join(f"{value} in {name}" for name, value in values.items())
        default = each if len(set(values.values())) > 1 else values[_TRAINED[0]]
        parts.append(_key(RunConfig, key, "", default, faults))
    for name, config in configs.items():
        # A command may say more about a shared key, such as what its `data` can be.
        skipped = shared.keys() - described_here(_source_of(type(config))).keys()
        parts += [f"## {name} train", *_section(type(config), config, "", faults, skipped)]
        parts.append(f"## Ready configs of {name}")
        for path in sorted(modules[name].READY_CONFIGS.glob("*.yaml"), key=lambda path: path.stem):
            parts.append(f"### {path.stem}\n\n```yaml\n{path.read_text('utf-8')}```")
    return "\n\n".join(parts) + "\n"


def _section(kind: type, defaults: Any, prefix: str, faults: list[str], skipped: Any = ()) -> Iterator[str]:
    """The plain keys of a dataclass, and then those of each dataclass within it."""
    within = {key: _dataclass_in(hint) for key, hint in _fields(kind).items() if key not in skipped}
    alike = [inner for inner in within.values() if inner and [*within.values()].count(inner) > 1]
    for key, inner in within.items():
        if not inner or inner in alike:
            yield _key(kind, key, prefix, _as_yaml(getattr(defaults, key)) if hasattr(defaults, key) else None, faults)
    for inner in dict.fromkeys(alike):  # Such as the nine losses, whose keys are given once.
        names = ", ".join(f"`{key}`" for key in within if within[key] is inner)
        yield f"In the keys below, `NAME` is one of {names}."
        yield from (_key(inner, key, f"{prefix}NAME.", None, faults) for key in _fields(inner))
    for key, inner in within.items():
        if inner and inner not in alike:
            value, name = getattr(defaults, key), f"{prefix}{key}"
            yield f"### {name}"
            yield described(_source_of(kind)).get(key) or _source_of(inner).docstring.value.partition("\n\n")[0]
            if not isinstance(value, inner):
                yield f"The default is {_as_yaml(value)}."
                value = _defaults_of(inner)
            yield from _section(
                inner, value, name + ("[]." if typing.get_origin(_fields(kind)[key]) is list else "."), faults
            )


def _key(kind: type, key: str, prefix: str, default: str | None, faults: list[str]) -> str:
    if not (text := described(_source_of(kind)).get(key, "")):
        faults.append(f"The config key {prefix}{key} is not described in {kind.__module__}.{kind.__name__}.")
    hint = _fields(kind)[key]
    name = re.sub(r"\w+\.", "", hint.__name__ if isinstance(hint, type) else str(hint)).replace("None", "null")
    details = [] if dataclasses.is_dataclass(hint) else [f"`{name}`"]
    details += [f"default {default}"] if default else []
    return _definition(f"`{prefix}{key}` *{', '.join(details)}*", text)


def _definition(term: str, text: str) -> str:
    return f"{term}\n:   {textwrap.indent(text, '    ').strip()}"


def _fields(kind: type) -> dict[str, Any]:
    hints = typing.get_type_hints(kind)
    return {field.name: hints[field.name] for field in dataclasses.fields(kind)}


def _defaults_of(kind: type) -> argparse.Namespace:
    """The fields that have a default. A class with a required field cannot be built to find them."""
    fields, missing = dataclasses.fields(kind), dataclasses.MISSING
    values = {each.name: each.default if each.default_factory is missing else each.default_factory() for each in fields}
    return argparse.Namespace(**{name: value for name, value in values.items() if value is not missing})


def _dataclass_in(hint: Any) -> type | None:
    """The dataclass of a hint such as `X`, `X | None` or `list[X]`."""
    return next((each for each in (hint, *typing.get_args(hint)) if dataclasses.is_dataclass(each)), None)


def _source_of(kind: type) -> Any:
    return find(f"{kind.__module__}.{kind.__qualname__}")


def _as_yaml(value: Any) -> str:
    value = dataclasses.asdict(value) if dataclasses.is_dataclass(value) else value
    text = yaml.safe_dump([value], default_flow_style=True, sort_keys=False, width=sys.maxsize)
    return f"`{text.strip()[1:-1]}`"
