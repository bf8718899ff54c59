"""What the packages declare. The noxfile and the install tests both read it from here."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = {
    path.parent.name: tomllib.loads(path.read_text("utf-8")) for path in sorted(ROOT.glob("packages/*/pyproject.toml"))
}


def requirements(name, *, extras=False):
    project = PACKAGES[name]["project"]
    optional = project.get("optional-dependencies", {}).values() if extras else []
    return [Requirement(line) for lines in (project["dependencies"], *optional) for line in lines]


def with_siblings(*names):
    """The packages, and all of ours that they depend on."""
    needed = {need.name for name in names for need in requirements(name)}
    siblings = [other for other in PACKAGES if f"treadle-{other}" in needed]
    return {*names, *(with_siblings(*siblings) if siblings else ())}


def lowest_pins(name, *, extras=False):
    """`{dependency: "dependency==lowest"}` for a package and its siblings. `extras` adds the package's own."""
    floors = {}
    for package in with_siblings(name):
        for need in requirements(package, extras=extras and package == name):
            (floor,) = (Version(each.version) for each in need.specifier if each.operator == ">=")
            key = canonicalize_name(need.name)
            floors[key] = max(floor, floors.get(key, floor))
    return {key: f"{key}=={floor}" for key, floor in sorted(floors.items()) if not key.startswith("treadle-")}


def tag(name):
    return f"{name}-v{PACKAGES[name]['project']['version']}"
