"""The rules of docs/architecture.md that import-linter cannot see."""

import ast
import graphlib
from collections import Counter

import pytest
from torch import nn
from workspace import ROOT

from treadle.trainloop import Run

FILES = {
    ".".join(path.relative_to(source).with_suffix("").parts).removesuffix(".__init__"): path
    for source in ROOT.glob("packages/*/src")
    for path in source.rglob("*.py")
}


def nodes(path):
    return ast.walk(ast.parse(path.read_text(encoding="utf-8")))


def imported_by(path):
    """Our modules that a file imports anywhere: at its top, in a function or for type checking."""
    for node in nodes(path):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                yield name if (name := f"{node.module}.{alias.name}") in FILES else node.module


def test_no_files_import_each_other_in_a_circle():
    graph = {module: set(imported_by(path)) & FILES.keys() for module, path in FILES.items()}
    for module, path in FILES.items():  # A package's stub lists what it imports lazily.
        for node in nodes(stub) if (stub := path.with_suffix(".pyi")).exists() else ():
            if isinstance(node, ast.ImportFrom):
                graph[module].add(f"{module}.{node.module or node.names[0].name}")
    assert "treadle.trainloop.run" in graph["treadle.trainloop.callback"]
    graphlib.TopologicalSorter(graph).prepare()  # Its error names the circle.


def test_no_folder_has_more_than_16_modules():
    ((folder, modules),) = Counter(path.parent for path in FILES.values()).most_common(1)
    assert modules <= 16, folder


@pytest.mark.parametrize("package", [module for module, path in FILES.items() if path.name == "__init__.py"])
def test_each_folder_opens_with_a_map_of_its_files(package):
    folder = FILES[package].parent
    text = ast.get_docstring(ast.parse(FILES[package].read_text(encoding="utf-8"))) or ""
    files = [path.name for path in folder.glob("[!_]*.py")]
    folders = [f"{path.parent.name}/" for path in folder.glob("*/__init__.py")]
    assert [name for name in files + folders if name not in text] == []


def test_nothing_outside_run_uses_its_private_names():
    private = {name for name in [*vars(Run), *vars(Run(nn.Linear(1, 1)))] if name[0] == "_" and name[1] != "_"}
    assert private
    uses = [
        f"{path}:{node.lineno}"
        for path in FILES.values()
        for node in nodes(path)
        if isinstance(node, ast.Attribute) and node.attr in private and ast.unparse(node.value) != "self"
    ]
    assert uses == []
