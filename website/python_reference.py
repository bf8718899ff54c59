"""The reference of the public names. griffe reads them from the source, and mkdocstrings draws each entry."""

import json
import logging
import re
from collections.abc import Iterator
from logging.handlers import BufferingHandler
from pathlib import Path

import griffe
import yaml
from public_api import public_modules, record_of
from workspace import PACKAGES, ROOT

SOURCES = [str(ROOT / "packages" / name / "src") for name in PACKAGES]
_SETTINGS = yaml.safe_load(Path(__file__).with_name("site.yml").read_text("utf-8"))
_TREADLE = griffe.load(
    "treadle",
    search_paths=SOURCES,
    allow_inspection=False,
    docstring_parser="google",
    docstring_options=_SETTINGS["plugins"]["mkdocstrings"]["handlers"]["python"]["options"]["docstring_options"],
)


def find(path: str) -> griffe.Object:
    """The definition behind a dotted path, such as `treadle.trainloop.Trainer`."""
    found = _TREADLE.modules_collection[path]
    return found.final_target if found.is_alias else found


def described(kind: griffe.Class) -> dict[str, str]:
    """What the docstrings of a class and of its bases say under `Args:` and `Attributes:`, by name."""
    return {name: text for base in [*reversed(kind.mro()), kind] for name, text in described_here(base).items()}


def described_here(kind: griffe.Class) -> dict[str, str]:
    """The same, without the bases."""
    owners = [owner for owner in (kind, kind.members.get("__init__")) if owner and owner.docstring]
    sections = [section for owner in owners for section in owner.docstring.parsed]
    lists = [section.value for section in sections if section.kind.value in ("parameters", "attributes")]
    return {item.name: item.description for items in lists for item in items}


def docstring_faults() -> list[str]:
    """What griffe objects to in any docstring of the source, such as an argument that does not exist."""

    def parse(owner: griffe.Object) -> None:
        if owner.docstring and not owner.is_module:
            owner.docstring.parsed  # noqa: B018
        for member in owner.members.values():
            if not member.is_alias:
                parse(member)

    warnings = BufferingHandler(capacity=10**6)
    logging.getLogger("griffe").addHandler(warnings)
    parse(_TREADLE)
    return [record.getMessage() for record in warnings.buffer if record.levelno >= logging.WARNING]


def entries(package: str, faults: list[str]) -> str:
    """The Markdown for a package's public modules. It adds the names without a docstring or an entry to `faults`."""
    parts, covered = [], set()
    for module in public_modules(package):
        paths = [f"{module}.{name}" for name in _exported(module)]
        rows = "".join(f"| [`{path.rpartition('.')[2]}`](#{path}) | {_summary(find(path))} |\n" for path in paths)
        parts.append(f"## {module}\n\n| name | summary |\n|---|---|\n{rows}")
        for path in paths:
            found = find(path)
            members = dict(_members(found)) if found.is_class else {}
            # A constructor with a private argument is for the package alone.
            is_built = not found.is_class or not any(each.name.startswith("_") for each in found.parameters)
            options = {"members": list(members), "merge_init_into_class": is_built}
            parts.append(f"::: {path}\n    options: {json.dumps(options)}\n")
            shown = {path: found} | {f"{path}.{name}": member for name, member in members.items()}
            faults += [f"{name} has no docstring." for name, each in shown.items() if not each.docstring]
            elsewhere = {*described(found), *_of_public_bases(found)} if found.is_class else ()
            covered |= {*shown, *(f"{path}.{name}" for name in elsewhere)}
    # The record is made from the imported packages, so it also shows what reading the source has missed.
    recorded = re.findall(rf"^{package}(?:\.[a-zA-Z]\w*)+\b(?!\.)", record_of(package).read_text(), re.MULTILINE)
    expected = {f"treadle.{name}" for name in recorded} - {*public_modules(package)}
    faults += [f"{name} is public, but no docstring describes it." for name in sorted(expected - covered)]
    return "\n".join(parts)


def _exported(path: str) -> list[str]:
    """A module's `__all__`, without its submodules. lazy_loader makes a package's from the imports of its stub."""
    module = find(path)
    names = map(str, module.exports or module.imports.keys() - {"lazy_loader"})
    return sorted((name for name in names if not find(f"{path}.{name}").is_module), key=str.lower)


def _of_public_bases(kind: griffe.Class) -> set[str]:
    """The members that are described with a base, such as a callback's hooks with `Callback`."""
    modules = [module for package in PACKAGES for module in public_modules(package)]
    public = {find(f"{module}.{name}").path for module in modules for name in _exported(module)}
    return {name for base in kind.mro() if base.path in public for name in base.all_members}


def _members(kind: griffe.Class) -> Iterator[tuple[str, griffe.Object]]:
    """The members that have an entry of their own."""
    inherited = _of_public_bases(kind)
    for name, member in kind.all_members.items():
        if name.startswith("__") and name != "__init__":
            wanted = member.docstring
        elif name.startswith("_") or name in inherited:
            wanted = False
        else:  # A plain attribute is usually described in the docstring of its class.
            is_plain = member.is_attribute and "property" not in member.labels
            wanted = member.docstring or not (is_plain or name in described(kind))
        if wanted:
            yield name, member


def _summary(found: griffe.Object) -> str:
    paragraph = " ".join(found.docstring.value.partition("\n\n")[0].split()) if found.docstring else ""
    return re.split(r"(?<=\.) (?=[A-Z`])", paragraph)[0]
