"""Reading what people type into a config. Each key's type decides what its text means."""

import dataclasses
import difflib
import re
import types
import typing
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml
from omegaconf import MISSING, BooleanNode, FloatNode, IntegerNode, ValidationError

_MAX_BYTES = 1_000_000
_MAX_VALUES = 100_000  # Aliases let a small file stand for billions.
_NODES = {int: (IntegerNode, "a whole number"), float: (FloatNode, "a number"), bool: (BooleanNode, "true or false")}
_STANDARD_TAG = re.compile(r"tag:yaml\.org,2002:(str|int|float|bool|null|timestamp|seq|map|value)")


class ConfigError(ValueError):
    """A config that cannot be used. The message is one line."""


def parse_file(path: Path, schema: Any) -> dict[str, Any]:
    """Return the nested values in a YAML file."""
    if path.stat().st_size > _MAX_BYTES:
        raise ConfigError(f"{path} is larger than {_MAX_BYTES:,} bytes, the limit for a config.")
    values = _parse(path.read_bytes(), schema, str(path))
    if values is not None and not isinstance(values, dict):
        raise ConfigError(f"{path} must hold lines of the form 'key: value'.")
    return values or {}


def parse_override(argument: str, schema: Any) -> dict[str, Any]:
    """Return the nested values that `a.b=text` stands for."""
    key, _, text = argument.partition("=")
    hint = schema
    for part in key.split("."):
        hint = _child(hint, part)
    value: Any
    if _without_none(hint) is str:
        value = None if text == "null" and hint is not str else text
    elif _is_sequence(hint) and not text.startswith("[") and text != "null":
        value = [item.strip() for item in text.split(",") if item.strip()]
    else:
        value = _parse(text, hint, argument)
    for part in reversed(key.split(".")):
        value = {part: value}
    return typing.cast(dict[str, Any], value)


def checked(value: Any, schema: Any) -> Any:
    """Check that every key is in the schema, and escape text that OmegaConf would read as an interpolation."""

    def walk(value: Any, hint: Any, path: str) -> Any:
        if isinstance(value, Mapping):
            fields = _fields(hint)
            for key in value:
                if fields is not None and key not in fields:
                    raise ConfigError(f"unknown key '{path}{key}'; the nearest is '{_nearest(path, key, schema)}'.")
            return {key: walk(item, _child(hint, key), f"{path}{key}.") for key, item in value.items()}
        if (fields := _fields(hint)) is not None and value is not None:
            raise ConfigError(f"{path[:-1]} is a section, not a value; its keys are {', '.join(fields)}.")
        if isinstance(value, list | tuple):
            return [walk(item, _child(hint, index), f"{path}{index}.") for index, item in enumerate(value)]
        if value is None and hint in (str, int, float, bool):
            raise ConfigError(f"{path[:-1]} has no value. Give it one, or leave the key out.")
        if value == MISSING:
            raise ConfigError(f"{path[:-1]} is {MISSING}; give it a value.")
        if _without_none(hint) in _NODES and value is not None:
            node, kind = _NODES[_without_none(hint)]
            try:
                return node(0).validate_and_convert(value)
            except ValidationError:
                raise ConfigError(f"{path[:-1]}: expected {kind}, not {value!r}.") from None
        if isinstance(value, str):
            return re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
        return value

    return walk(value, schema, "")


def _parse(text: str | bytes, hint: Any, source: str) -> Any:
    budget = iter(range(_MAX_VALUES))

    def convert(node: yaml.Node, hint: Any) -> Any:
        if next(budget, None) is None:
            raise ConfigError(f"{source} expands to more than {_MAX_VALUES:,} values, the limit for a config.")
        if not _STANDARD_TAG.fullmatch(node.tag):
            raise yaml.MarkedYAMLError(problem=f"the tag {node.tag} is not allowed", problem_mark=node.start_mark)
        if isinstance(node, yaml.SequenceNode):
            return [convert(item, _child(hint, index)) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            values: dict[str, Any] = {}
            for key, item in node.value:
                if (name := str(key.value)) in values:
                    raise yaml.MarkedYAMLError(problem=f"the key {name!r} appears twice", problem_mark=key.start_mark)
                values[name] = convert(item, _child(hint, name))
            return values
        # YAML would read 010 as 8 and `no` as False. Where the type is known, OmegaConf converts the text instead.
        as_typed = _without_none(hint) in (str, int, float, bool) and node.value not in (".inf", "-.inf")
        if node.tag.endswith(":null") or not (as_typed or node.tag.endswith((":timestamp", ":value"))):
            return yaml.SafeLoader("").construct_object(node)
        return node.value

    try:
        node = yaml.compose(text, yaml.SafeLoader)
        return None if node is None else convert(node, hint)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"{source}{line}: {error.problem}.") from None
    except yaml.YAMLError as error:
        raise ConfigError(f"{source} is not UTF-8 text: {str(error).splitlines()[0]}.") from None
    except RecursionError:
        raise ConfigError(f"{source} is nested too deeply, or refers to itself.") from None


def _without_none(hint: Any) -> Any:
    """Return `X` for the type `X | None`, and a type that is no union as it is."""
    if typing.get_origin(hint) in (types.UnionType, typing.Union):
        options = [option for option in typing.get_args(hint) if option is not type(None)]
        return options[0] if len(options) == 1 else Any
    return hint


def _is_sequence(hint: Any) -> bool:
    return typing.get_origin(_without_none(hint)) in (list, tuple)


def _fields(hint: Any) -> dict[str, Any] | None:
    if not dataclasses.is_dataclass(schema := _without_none(hint)):
        return None
    hints = typing.get_type_hints(schema)
    return {field.name: hints[field.name] for field in dataclasses.fields(schema)}


def _child(hint: Any, key: str | int) -> Any:
    if (fields := _fields(hint)) is not None:
        return fields.get(str(key), Any)
    arguments = [argument for argument in typing.get_args(_without_none(hint)) if argument is not Ellipsis]
    if typing.get_origin(_without_none(hint)) is dict:
        return arguments[1]
    return arguments[0] if _is_sequence(hint) and len(set(arguments)) == 1 else Any


def _all_keys(hint: Any, path: str = "") -> Iterator[str]:
    for name, child in (_fields(hint) or {}).items():
        yield path + name
        yield from _all_keys(child, f"{path}{name}.")


def _nearest(path: str, key: object, schema: Any) -> str:
    """Return the valid key most like a wrong one, which may be misspelt or in the wrong section."""
    name = str(key).lower()

    def likeness(valid: str) -> tuple[float, float]:
        whole = difflib.SequenceMatcher(None, path + name, valid).ratio()
        last = difflib.SequenceMatcher(None, name.rpartition(".")[2], valid.rpartition(".")[2]).ratio()
        return last + 0.5 * whole, whole

    return max(_all_keys(schema), key=likeness)
