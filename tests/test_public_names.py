"""Siblings use each other's public names only. import-linter sees modules; this sees the names."""

import ast
import importlib
from pathlib import Path

import pytest

PACKAGES = sorted(path.parent for path in Path(__file__).parents[1].glob("packages/*/pyproject.toml"))
PUBLIC_SUBMODULES = {"treadle.trainloop.cli", "treadle.trainloop.config", "treadle.videotokenizer.video"}


def sibling_imports(package):
    for path in (package / "src").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                imported = [(node.module or "", alias.name) for alias in node.names]
            elif isinstance(node, ast.Import):
                imported = [tuple(alias.name.rsplit(".", 1)) for alias in node.names if "." in alias.name]
            else:
                continue
            for module, name in imported:
                parts = f"{module}.{name}".split(".")
                if parts[0] == "treadle" and parts[1] != package.name:
                    yield path.name, module, name


def is_public(module, name):
    if f"{module}.{name}" in PUBLIC_SUBMODULES:
        return True
    if module == "treadle.videotokenizer":
        return name == "Tokenizer"
    return (module.count(".") == 1 or module in PUBLIC_SUBMODULES) and name in importlib.import_module(module).__all__


@pytest.mark.parametrize("package", PACKAGES, ids=lambda path: path.name)
def test_siblings_are_imported_by_public_names(package):
    assert [found for found in sibling_imports(package) if not is_public(*found[1:])] == []


@pytest.mark.parametrize("package", PACKAGES, ids=lambda path: path.name)
def test_every_public_name_exists(package):
    module = importlib.import_module(f"treadle.{package.name}")
    assert [name for name in module.__all__ if not hasattr(module, name)] == []
