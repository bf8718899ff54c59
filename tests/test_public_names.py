"""What is public stays, and siblings use nothing else. import-linter sees modules; this sees the names."""

import ast
import importlib

import pytest
from public_api import broken, public_modules, record_of, surface
from workspace import PACKAGES, ROOT


def sibling_imports(package):
    for path in (ROOT / "packages" / package / "src").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                imported = [(node.module or "", alias.name) for alias in node.names]
            elif isinstance(node, ast.Import):
                imported = [tuple(alias.name.rsplit(".", 1)) for alias in node.names if "." in alias.name]
            else:
                continue
            for module, name in imported:
                parts = f"{module}.{name}".split(".")
                if parts[0] == "treadle" and parts[1] != package:
                    yield path.name, module, name


def is_public(module, name):
    package = f"{module}.{name}".split(".")[1]
    if package == "videotokenizer":  # flowaudio may use these two only.
        return (module, name) in {("treadle.videotokenizer", "Tokenizer"), ("treadle.videotokenizer", "video")} or (
            module == "treadle.videotokenizer.video" and name in importlib.import_module(module).__all__
        )
    modules = public_modules(package)
    return f"{module}.{name}" in modules or (module in modules and name in importlib.import_module(module).__all__)


@pytest.mark.parametrize("package", PACKAGES)
def test_siblings_are_imported_by_public_names(package):
    assert [found for found in sibling_imports(package) if not is_public(*found[1:])] == []


@pytest.mark.parametrize("package", PACKAGES)
def test_the_public_surface_is_the_recorded_one(package):
    recorded, current = record_of(package).read_text().splitlines(), surface(package)
    assert broken(recorded, current) == [], "Released programs rely on these."
    assert set(current) <= set(recorded), (
        "If the additions are meant to stay for good, run `python tests/public_api.py`."
    )


@pytest.mark.parametrize(
    ("now", "holds"),
    [
        ("f(a, b=1, *, c=2)", True),
        ("f(a, b=1, d=0, *, c=2, e=None)", True),
        ("f(a=0, b=1, c=2, **more)", True),
        ("g(a, b=1, *, c=2)", False),
        ("f", False),
        ("f(a, /, b=1, *, c=2)", False),
        ("f(a, b=1)", False),
        ("f(x, b=1, *, c=2)", False),
        ("f(a, *, b=1, c=2)", False),
        ("f(a, d=0, b=1, *, c=2)", False),
        ("f(a, b, *, c=2)", False),
        ("f(a, b=5, *, c=2)", False),
        ("f(a, b=1, *, c=2, e)", False),
    ],
)
def test_a_signature_may_only_grow(now, holds):
    assert (broken(["f(a, b=1, *, c=2)"], [now]) == []) == holds


@pytest.mark.parametrize(("now", "holds"), [("--a --b", True), ("--b", True), ("--a --b --c", False), ("--c", False)])
def test_a_command_may_only_come_to_need_fewer_flags(now, holds):
    assert (broken(["run needs only: --a --b"], [f"run needs only: {now}"]) == []) == holds


@pytest.mark.parametrize(
    ("now", "holds"),
    [
        (["p.Child is a Base", "p.Base.f(a)"], True),
        (["p.Child is a Base", "p.Base.f(b)"], False),
        (["p.Child is a Base", "p.Other.f(a)"], False),
        (["p.Base.f(a)"], False),
    ],
)
def test_a_member_may_move_to_a_public_base_class(now, holds):
    assert (broken(["p.Child.f(a)"], now) == []) == holds
