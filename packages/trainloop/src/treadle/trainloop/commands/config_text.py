"""Reading what people type into a config. Each key's type decides what its text means."""

import dataclasses
import difflib
import re
import types
import typing
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import yaml
from omegaconf import MISSING, BooleanNode, FloatNode, IntegerNode, ValidationError

_MAX_BYTES = 1_000_000
_MAX_VALUES = 100_000  # Aliases let a small file stand for billions.
_MAX_DEPTH = 32
_MAX_DIGITS = 1000  # Reading a number takes quadratic time.
_MAX_MESSAGE = 600
_NODES = {int: (IntegerNode, "a whole number"), float: (FloatNode, "a number"), bool: (BooleanNode, "true or false")}
_STANDARD_TAG = re.compile(r"tag:yaml\.org,2002:(str|int|float|bool|null|timestamp|seq|map|value)")


class ConfigError(ValueError):
    """Raised for a config that cannot be used, such as one with an unknown key. The message is one line."""

    def __str__(self) -> str:
        text, half = super().__str__(), _MAX_MESSAGE // 2  # It may quote a key or a value of any length.
        return text if len(text) <= _MAX_MESSAGE else f"{text[:half]} ... {text[-half:]}"


class _LimitedLoader(yaml.SafeLoader):
    """Refuses a text as soon as it passes a limit. An alias counts as all that it stands for, in a key too."""

    def __init__(self, text: str | bytes, source: str) -> None:
        super().__init__(text)
        self._source = source
        self._depth = self._values = self._characters = 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        is_alias = self.check_event(yaml.AliasEvent)
        self._check_depth(self._depth + 1)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        assert node is not None
        self._count(node, self._depth + 1, with_children=is_alias)
        return node

    def _count(self, node: yaml.Node, depth: int, with_children: bool) -> None:
        self._check_depth(depth)
        self._values += 1
        self._characters += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        if self._values > _MAX_VALUES or self._characters > _MAX_BYTES:
            raise ConfigError(
                f"{self._source} expands to more than {_MAX_VALUES:,} keys and values or {_MAX_BYTES:,} characters, "
                "the limit for a config."
            )
        if with_children and isinstance(node, yaml.CollectionNode):
            if node.end_mark is None:
                raise ConfigError(f"{self._source} has an alias that refers to itself.")
            for child in chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value:
                self._count(child, depth + 1, with_children=True)

    def _check_depth(self, depth: int) -> None:
        if depth > _MAX_DEPTH:
            raise ConfigError(f"{self._source} is nested more than {_MAX_DEPTH} levels deep, the limit for a config.")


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
    if key.count(".") >= _MAX_DEPTH:
        raise ConfigError(f"{key} is nested more than {_MAX_DEPTH} levels deep, the limit for a config.")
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
        if isinstance(value, Mapping | list | tuple) and _without_none(hint) is str:
            raise ConfigError(f"{path[:-1]}: expected text, not {value!r}. Put it in quotes.")
        if _is_sequence(hint) and isinstance(value, Mapping | str):
            raise ConfigError(f"{path[:-1]}: expected a list, as in [a, b], not {value!r}.")
        if typing.get_origin(_without_none(hint)) is dict and not isinstance(value, Mapping | None):
            raise ConfigError(f"{path[:-1]}: expected names with values, as in {{a: 1}}, not {value!r}.")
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
            return re.sub(r"(?<!\\)(\\*)\$\{", r"\1\1\\${", value)
        return value

    return walk(value, schema, "")


def _parse(text: str | bytes, hint: Any, source: str) -> Any:
    def convert(node: yaml.Node, hint: Any) -> Any:
        if not _STANDARD_TAG.fullmatch(node.tag):
            raise yaml.MarkedYAMLError(problem=f"the tag {node.tag} is not allowed", problem_mark=node.start_mark)
        if isinstance(node, yaml.SequenceNode):
            return [convert(item, _child(hint, index)) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            values: dict[str, Any] = {}
            for key, item in node.value:
                if not isinstance(key, yaml.ScalarNode):
                    raise yaml.MarkedYAMLError(problem="a key must be a name", problem_mark=key.start_mark)
                if (name := str(key.value)) in values:
                    raise yaml.MarkedYAMLError(problem=f"the key {name!r} appears twice", problem_mark=key.start_mark)
                values[name] = convert(item, _child(hint, name))
            return values
        # YAML would read 010 as 8 and `no` as False. Where the type is known, OmegaConf converts the text instead.
        as_typed = _without_none(hint) in (str, int, float, bool) and node.value not in (".inf", "-.inf")
        if node.tag.endswith(":null") or not (as_typed or node.tag.endswith((":timestamp", ":value"))):
            return _scalar(node)
        return node.value

    try:
        node = _LimitedLoader(text, source).get_single_node()
        return None if node is None else convert(node, hint)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"{source}{line}: {', '.join(filter(None, [error.context, error.problem]))}.") from None
    except yaml.YAMLError as error:
        raise ConfigError(f"{source} is not UTF-8 text: {str(error).splitlines()[0]}.") from None
    except ConfigError:
        raise
    except (ValueError, OverflowError):  # PyYAML lets these through from a directive, or an escape such as \UFFFFFFFF.
        raise ConfigError(f"{source} has a directive or an escape that is not valid.") from None


def _scalar(node: yaml.Node) -> Any:
    """Return the value that YAML reads in a text whose type the schema leaves open."""
    kind = node.tag.rpartition(":")[2]
    if kind == "str" or len(node.value) <= _MAX_DIGITS:
        with suppress(ValueError, LookupError, OverflowError):
            return yaml.SafeLoader("").construct_object(node, deep=True)
    raise yaml.MarkedYAMLError(problem=f"cannot read {node.value!r} as {kind}", problem_mark=node.start_mark)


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
    name = str(key).lower()[:100]  # Comparing all of a very long one would be slow.

    def likeness(valid: str) -> tuple[float, float]:
        whole = difflib.SequenceMatcher(None, path + name, valid).ratio()
        last = difflib.SequenceMatcher(None, name.rpartition(".")[2], valid.rpartition(".")[2]).ratio()
        return last + 0.5 * whole, whole

    return max(_all_keys(schema), key=likeness)
