"""Each package as a stranger gets it: alone, outside the checkout, from a release's files, a clone and a git URL."""

import importlib.metadata
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import venv
import zipfile
from pathlib import Path

import pytest
from docs_blocks import PAGES, blocks
from packaging.requirements import Requirement
from uv import find_uv_bin
from workspace import PACKAGES, ROOT, lowest_pins, requirements, tag, with_siblings

# Each package needs all that the one before it does, so one environment that grows has nothing to spare at any point.
CHAINS = [("trainloop", "callbacks", "videotokenizer", "flowaudio"), ("checkpointing",)]
GUIDE = ROOT / "docs/install.md"
COMMANDS = [line for block in blocks(GUIDE) for line in block.commands]
NEEDS_GIT = pytest.mark.skipif(shutil.which("git") is None, reason="Installing from a git URL needs git.")


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def link_distribution(name, folder, site):
    """Link an installed distribution and those that it needs into `folder`, and record them as installed in `site`.

    uv reads no .pth files, so without the record it would download torch. The record owns none of the linked files, so
    an installer that replaces the distribution cannot delete the originals.
    """
    distribution = importlib.metadata.distribution(name)
    tops = {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}
    (info,) = (top for top in tops if top.endswith(".dist-info"))
    if (site / info).exists():
        return
    (site / info).mkdir()
    for file in ("METADATA", "WHEEL"):
        (site / info / file).write_text(distribution.read_text(file), "utf-8")
    (site / info / "RECORD").write_text("".join(f"{info}/{file},,\n" for file in ("METADATA", "WHEEL", "RECORD")))
    for top in tops - {info}:
        if not (folder / top).is_symlink():
            (folder / top).symlink_to(distribution.locate_file(top))
    for need in map(Requirement, distribution.requires or []):
        if need.marker is None or need.marker.evaluate({"extra": ""}):
            link_distribution(need.name, folder, site)


class Environment:
    """A new virtual environment with torch and pip alone. They are linked in, as torch can be gigabytes."""

    def __init__(self, folder):
        self.folder = folder
        venv.create(folder / "venv", symlinks=True)
        (folder / "linked").mkdir()
        self.site = Path(sysconfig.get_path("purelib", "venv", {"base": folder / "venv"}))
        for name in ("torch", "pip"):
            link_distribution(name, folder / "linked", self.site)
        (self.site / "linked.pth").write_text(f"{folder / 'linked'}\n")
        (folder / "constraints.txt").write_text(f"torch=={importlib.metadata.version('torch')}\n")
        self.variables = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"} | {
            "PATH": f"{folder / 'venv/bin'}{os.pathsep}{os.environ['PATH']}",
            "HF_HUB_OFFLINE": "1",
            # uv would otherwise install into the environment that runs the tests.
            "VIRTUAL_ENV": str(folder / "venv"),
            "UV_PYTHON": str(folder / "venv/bin/python"),
            "UV_CONSTRAINT": str(folder / "constraints.txt"),
        }

    def shell(self, line):
        pip = 'pip() { python -m pip --disable-pip-version-check "$@" --no-compile; }'
        script = f'{pip}; uv() {{ {shlex.quote(find_uv_bin())} "$@"; }}; {line}'
        return run("bash", "-ec", script, cwd=self.folder, env=self.variables)

    def ours(self):
        """The packages of ours that are installed, by name."""
        found = importlib.metadata.distributions(path=[str(self.site)])
        return {each.name.removeprefix("treadle-"): each for each in found if each.name.startswith("treadle-")}

    def use(self, name):
        """Run the package's README example and its command, and import every module. Returns what is installed."""
        example = next(
            block.text for block in blocks(ROOT / "packages" / name / "README.md") if block.label == "python"
        )
        shutil.copy(ROOT / "tests/import_everything.py", self.folder)
        listing = "import importlib.metadata as m; print(*(f'{d.name}=={d.version}' for d in m.distributions()))"
        (self.folder / "example.py").write_text(f"{example}\nimport import_everything\n{listing}\n", "utf-8")
        installed = self.shell(f"python example.py treadle.{name}").splitlines()[-1].lower().replace("_", "-").split()
        versions = dict(each.split("==") for each in reversed(installed))  # Of two, the first on the path is imported.
        assert {key.removeprefix("treadle-") for key in versions if key.startswith("treadle-")} == with_siblings(name)
        project = PACKAGES[name]["project"]
        for command in project.get("scripts", {}):
            assert self.shell(f"{command} --version") == f"{project['name']} {project['version']}\n"
        return versions


def build_release(name, folder):
    """As `nox -s build` does: an sdist, and a wheel made from that sdist."""
    output = folder / name
    if not output.exists():
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", output, ROOT / "packages" / name)
    (sdist,), (wheel,) = output.glob("*.tar.gz"), output.glob("*.whl")
    return sdist, wheel


def check_contents(name, sdist, wheel):
    source = ROOT / "packages" / name / "src"
    files = {path.relative_to(source).as_posix() for path in source.rglob("*") if path.is_file()}
    files = {file for file in files if "__pycache__" not in file}
    assert f"treadle/{name}/py.typed" in files
    with zipfile.ZipFile(wheel) as archive:
        assert {file for file in archive.namelist() if file.startswith("treadle/")} == files
        (licence,) = (file for file in archive.namelist() if file.endswith(".dist-info/licenses/LICENSE"))
        assert archive.read(licence) == (ROOT / "LICENSE").read_bytes()
    with tarfile.open(sdist) as archive:
        held = {file.partition("/")[2] for file in archive.getnames()}
    assert held >= {"LICENSE", "README.md", "CHANGELOG.md", *(f"src/{file}" for file in files)}


@pytest.mark.parametrize("chain", CHAINS, ids=lambda chain: chain[-1])
def test_each_wheel_works_alone_with_its_lowest_dependencies(chain, tmp_path):
    environment = Environment(tmp_path)
    for name in chain:
        check_contents(name, *build_release(name, tmp_path))
        wheels = [str(build_release(each, tmp_path)[1]) for each in with_siblings(name)]
        # The lowest versions have no wheels for later Pythons.
        pins = [pin for key, pin in lowest_pins(name).items() if key != "torch" and sys.version_info < (3, 12)]
        environment.shell(f"pip install {' '.join([*wheels, *pins])}")
        versions = environment.use(name)
        assert [pin for pin in map(Requirement, pins) if versions[pin.name] not in pin.specifier] == []


def copy_sources(folder):
    shutil.copytree(ROOT / "packages", folder / "packages", ignore=shutil.ignore_patterns("tests", "__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", folder)  # uv reads it.


def make_repository(folder):
    """Make `folder` a clone that has each package's release tag."""
    copy_sources(folder)
    git = ["git", "-C", folder, "-c", "user.name=Test", "-c", "user.email=test@example.org"]
    for arguments in (["init"], ["add", "packages", "pyproject.toml"], ["commit", "--no-gpg-sign", "-m", "Release"]):
        run(*git, *arguments)
    for name in PACKAGES:
        run(*git, "tag", "--no-sign", tag(name))


@NEEDS_GIT
@pytest.mark.parametrize("chain", CHAINS, ids=lambda chain: chain[-1])
def test_each_package_works_alone_from_a_git_url(chain, tmp_path):
    make_repository(tmp_path)
    environment = Environment(tmp_path)
    template = next(line for line in COMMANDS if line.startswith('uv pip install "git+')).partition("{")[0]
    for name in chain:
        (names,) = re.findall(rf"^\| `{name}` .*`pip install \./packages/(\S+)` \|$", GUIDE.read_text("utf-8"), re.M)
        environment.shell(f"TREADLE={tmp_path.as_uri()}@{tag(name)}; {template}{names}")
        environment.use(name)


@pytest.mark.parametrize("from_git", [pytest.param(False, id="clone"), pytest.param(True, id="git", marks=NEEDS_GIT)])
def test_one_command_installs_everything_with_either_tool_from_either_source(from_git, tmp_path):
    if from_git:
        make_repository(tmp_path)
    else:
        copy_sources(tmp_path)
    environment = Environment(tmp_path)
    commands = [line for line in COMMANDS[:4] if ("git+" in line) == from_git]
    assert [line.split()[0] for line in commands] == ["pip", "uv"]
    for line in reversed(commands):  # uv goes first, as it is much the quicker at installing the dependencies.
        environment.shell(f"TREADLE={tmp_path.as_uri()}; {line}")
        installed = environment.ours()
        assert installed.keys() == PACKAGES.keys(), line
        for name, distribution in installed.items():
            assert distribution.version == PACKAGES[name]["project"]["version"]
            assert distribution.read_text("INSTALLER").strip() == line.split()[0]
            assert ("vcs_info" in json.loads(distribution.read_text("direct_url.json"))) == from_git
            assert (environment.site / "treadle" / name / "__init__.py").is_file()
        environment.shell(f"uv pip uninstall {' '.join(each.name for each in installed.values())}")
    assert not (environment.site / "torch").exists()


def test_the_table_of_extras_is_what_the_packages_declare():
    rows = re.findall(r"^\| `(\w+)` \| `(\w+)` \| (.+?) \|", GUIDE.read_text("utf-8"), re.MULTILINE)
    declared = [
        (name, extra, ", ".join(f"`{Requirement(line).name}`" for line in lines))
        for name, package in PACKAGES.items()
        for extra, lines in package["project"].get("optional-dependencies", {}).items()
    ]
    assert sorted(rows) == sorted(declared)


def test_the_chains_hold_every_package_and_only_grow():
    assert sorted(name for chain in CHAINS for name in chain) == list(PACKAGES)
    assert all(
        with_siblings(*chain[: index + 1]) == with_siblings(name)
        for chain in CHAINS
        for index, name in enumerate(chain)
    )


def test_every_install_command_in_the_manual_names_all_the_siblings():
    """pip would look for one that is left out on PyPI, where anyone may have taken the name."""
    lines = [line for page in PAGES for line in re.findall(r"pip install ([^`\n]*packages/[^`\n]*)", page.read_text())]
    assert len(lines) >= 2 * len(PACKAGES)
    for line in lines:
        named = re.findall(r"packages/(\w+)(?:\[([\w,]+)\])?", run("bash", "-c", f"echo {line}", cwd=ROOT))
        assert {name for name, _ in named} == with_siblings(*(name for name, _ in named)) != set(), line
        for name, extras in named:
            assert set(re.findall(r"\w+", extras)) <= set(PACKAGES[name]["project"]["optional-dependencies"]), line


@pytest.mark.parametrize("name", PACKAGES)
def test_the_changelog_and_the_siblings_know_the_version(name):
    version = PACKAGES[name]["project"]["version"]
    headings = re.findall(r"^## (.+)", (ROOT / "packages" / name / "CHANGELOG.md").read_text("utf-8"), re.MULTILINE)
    assert next(heading for heading in headings if heading != "Unreleased") == version
    ranges = [need.specifier for other in PACKAGES for need in requirements(other) if need.name == f"treadle-{name}"]
    assert [allowed for allowed in ranges if version not in allowed] == []
