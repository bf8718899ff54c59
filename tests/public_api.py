"""The public surface as lines of text, and whether a recorded line still holds.

`python tests/public_api.py` adds what is new to the records in tests/stored/api. It never drops a line, so a
signature that has grown is there in each of its forms.
"""

import ast
import dataclasses
import importlib
import inspect
import re
import sys

from workspace import PACKAGES, ROOT

SUBMODULES = {
    "trainloop": ("cli", "config"),
    "videotokenizer": ("export", "training", "video"),
    "flowaudio": ("flow_matching", "training"),
}
_SUBCLASSED = ("Callback", "EveryN", "Logger")  # A further argument would break what users have written.
_LITERAL = r"None|True|False|[-\d.e]+|'.*'|\([-\w.,' ]*\)"
_PROTOCOLS = ("__call__", "__enter__", "__getitem__", "__iter__", "__len__")


def record_of(package):
    return ROOT / "tests/stored/api" / f"{package}.txt"


def public_modules(package):
    return [f"treadle.{package}", *(f"treadle.{package}.{name}" for name in SUBMODULES.get(package, ()))]


def surface(package):
    """A line for each name, member, signature, preset, extra, flag and config key."""
    project = PACKAGES[package]["project"]
    lines = [f"extra {name}" for name in project.get("optional-dependencies", {})]
    for module in map(importlib.import_module, public_modules(package)):
        for name in module.__all__:
            lines += describe(f"{module.__name__.removeprefix('treadle.')}.{name}", getattr(module, name))
    for command in project.get("scripts", {}):
        for parser in parsers(package):
            lines += _flags(parser)
        if "training" in SUBMODULES.get(package, ()):
            config = importlib.import_module(f"treadle.{package}.training.config")
            lines += [f"{command} train {path.stem}" for path in config.READY_CONFIGS.glob("*.yaml")]
            lines += [f"{command} train {line}" for line in _keys(dataclasses.asdict(config.TrainConfig()))]
    return sorted(set(lines))


def parsers(package):
    """A command's parser, and those of its subcommands."""
    top = importlib.import_module(f"treadle.{package}.cli").build_parser()
    return [top, *top._subparsers._group_actions[0].choices.values()]


def describe(name, value):
    if inspect.isfunction(value) or inspect.ismethod(value):
        return [name + _signature(value)]
    if isinstance(value, dict):
        return [f"{name}[{key!r}]" for key in value]
    if not inspect.isclass(value):
        return [name]
    bases = [base for base in value.__mro__[1:] if _is_public_base(base)]
    ours = [base for base in value.__mro__ if base.__module__.startswith("treadle.")]
    built = any({"__init__", "__new__"} & vars(base).keys() for base in ours)
    if built and any(parameter.startswith("_") for parameter in inspect.signature(value).parameters):
        built = False  # Only the package itself builds these.
    lines = [name + (_signature(value) if built else ""), *(f"{name} is a {base.__name__}" for base in bases)]
    if issubclass(value, tuple) and "Read the fields by name" not in value.__doc__:
        lines.append(f"{name} unpacks to {', '.join(value._fields)}")
    inherited = {member for base in bases if base in ours for member in _members(base)}
    for member in {member for base in ours for member in _members(base)} - inherited:
        found = inspect.getattr_static(value, member, None)
        if isinstance(found, classmethod | staticmethod):
            lines += describe(f"{name}.{member}", getattr(value, member))
        else:
            lines += describe(f"{name}.{member}", found.__get__(value) if inspect.isfunction(found) else None)
        if inspect.isfunction(found) and value.__name__ in _SUBCLASSED:
            lines.append(f"{name}.{member} is overridden with: {' '.join(inspect.signature(found).parameters)}")
    return lines


def _members(kind):
    """What a class defines, and the attributes that its docstring lists."""
    listed = inspect.cleandoc(kind.__doc__ or "").partition("Attributes:")[2].partition("\n\n")[0]
    names = {*vars(kind), *inspect.get_annotations(kind), *re.findall(r"^    (\w+):", listed, re.MULTILINE)}
    return {name for name in names if not name.startswith("_") or name in _PROTOCOLS}


def _is_public_base(base):
    top, *rest = base.__module__.split(".")
    if top == "treadle":
        modules = map(importlib.import_module, public_modules(rest[0]))
        return any(base.__name__ in module.__all__ for module in modules)
    return top != "typing" and not base.__name__.startswith("_") and base is not object


def _signature(function):
    """Without types. A default that has no literal is `...`, or for a dtype or a float its name."""

    def plain(parameter):
        default = parameter.default
        if re.fullmatch(r"torch\.\w+|inf", repr(default)):
            default = repr(default)
        elif default is not parameter.empty and not re.fullmatch(_LITERAL, repr(default)):
            default = ...
        return parameter.replace(annotation=parameter.empty, default=default)

    parameters = map(plain, inspect.signature(function).parameters.values())
    return str(inspect.Signature(list(parameters))).replace("=Ellipsis", "=...")


def _flags(parser):
    for action in parser._actions:
        for flag in action.option_strings:
            default = "" if action.nargs == 0 or action.default is None else f", by default {action.default}."
            yield f"{parser.prog} {flag}{default}"
            yield from (f"{parser.prog} {flag} {choice}" for choice in action.choices or ())
    needed = (action.option_strings[-1:] or ["ARGUMENT"] for action in parser._actions if action.required)
    yield f"{parser.prog} needs only: {' '.join(sorted(name for (name,) in needed))}".strip()


def _keys(values, prefix=""):
    for key, value in values.items():
        if isinstance(value, dict) and value:
            yield from _keys(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}, by default {value}."


def broken(recorded, current):
    """The recorded lines that a program could no longer rely on."""
    signatures = dict(line.split("(", 1) for line in current if line.endswith(")"))

    needs = dict(line.split(" needs only:") for line in current if " needs only:" in line)

    def holds(line):
        command, says_needs, flags = line.partition(" needs only:")
        if says_needs:  # A command may come to need fewer.
            return command in needs and set(needs[command].split()) <= set(flags.split())
        name, bracket, old = line.partition("(")
        owner, _, member = name.rpartition(".")
        for base in (each.rpartition(" ")[2] for each in current if each.startswith(f"{owner} is a ")):
            if holds(f"{owner.rpartition('.')[0]}.{base}.{member}{bracket}{old}"):  # It is listed under a public base.
                return True
        return line in current or bool(bracket and name in signatures and _accepts(signatures[name], old))

    return [line for line in recorded if not holds(line)]


def _accepts(new, old):
    """Whether every call that fits the old signature fits the new one, and means the same."""
    (old_order, old_defaults, old_rest), (order, defaults, rest) = _parsed(old), _parsed(new)
    return (
        (order == old_order if "*" in old_rest else order[: len(old_order)] == old_order)
        and old_rest <= rest
        and all(name in defaults and value in (None, defaults[name]) for name, value in old_defaults.items())
        and all(value is not None for name, value in defaults.items() if name not in old_defaults)
    )


def _parsed(signature):
    """The positional names in order; each name's default as text, or None; and which of * and ** it takes."""
    arguments = ast.parse(f"def f({signature}: pass").body[0].args
    order = [*(f"/{each.arg}" for each in arguments.posonlyargs), *(each.arg for each in arguments.args)]
    names = [*order, *(each.arg for each in arguments.kwonlyargs)]
    values = [*[None] * (len(order) - len(arguments.defaults)), *arguments.defaults, *arguments.kw_defaults]
    rest = {star for star, taken in (("*", arguments.vararg), ("**", arguments.kwarg)) if taken}
    return order, {name: value and ast.unparse(value) for name, value in zip(names, values, strict=True)}, rest


if __name__ == "__main__":
    for package in PACKAGES:
        record, lines = record_of(package), surface(package)
        recorded = record.read_text().splitlines() if record.exists() else []
        if lost := broken(recorded, lines):
            sys.exit("Released programs rely on these:\n" + "\n".join(lost))
        record.write_text("".join(f"{line}\n" for line in sorted({*recorded, *lines})))
