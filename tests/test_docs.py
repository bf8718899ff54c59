"""Every page of the manual, followed from top to bottom in a new folder. docs/contributing.md has the rules."""

import ast
import importlib.metadata
import multiprocessing
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import types
from pathlib import Path

import docs_standins
import pytest
import yaml
from docs_blocks import PAGES, blocks, prose
from torch.distributed.run import get_args_parser
from workspace import PACKAGES, ROOT

OURS = {
    point.name: point
    for point in importlib.metadata.entry_points(group="console_scripts")
    if point.module.startswith("treadle.")
}
NOX = r"(?:python3 bootstrap\.py|nox)"
# test_installs.py runs the first kind. The second would run this test again, so only its sessions are checked.
ELSEWHERE = re.compile(rf"pip install |uv |{NOX}( |$)")


def name_of(page):
    return str(page.relative_to(ROOT))


def has_code(page):
    return any(
        block.label == "python" or any(not ELSEWHERE.match(line) for line in block.commands) for block in blocks(page)
    )


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("home")
    docs_standins.write_user_files(folder / "files")
    docs_standins.write_hub_cache(folder / "hub")
    return folder


def run_program(words):
    """One of our commands, `python -m MODULE` or `python SCRIPT`, without the seconds that a new interpreter takes."""
    program, *arguments = words
    module = arguments[1] if words[:2] == ["python", "-m"] else None
    if program == "python":
        program, *arguments = arguments[1:] if module else arguments
    if (
        (command := program.removeprefix("treadle.")) in OURS
        and arguments[:1] == ["train"]
        and "--show-config" not in arguments
    ):
        # argparse takes the settings in one run, before any flag.
        end = next((index for index, word in enumerate(arguments) if word.startswith("-")), len(arguments))
        arguments[end:end] = docs_standins.short_run(command, arguments)
    if command == "flowaudio" and arguments[:1] == ["extract"]:  # A store suits one model.
        arguments += ["--config"] * ("--config" not in arguments) + docs_standins.short_run(command, arguments)
    sys.argv = [program, *docs_standins.SHORT_ARGUMENTS.get(program, arguments)]
    try:
        if module:
            runpy.run_module(module, run_name="__main__")
        elif program in OURS:
            sys.exit(OURS[program].load()())
        else:
            runpy.run_path(program, run_name="__main__")
    except SystemExit as stop:
        assert not stop.code, f"{shlex.join(words)} ended with {stop.code}"


def run_line(line):
    words = shlex.split(line, comments=True)
    needs_a_shell = any(
        word in ("|", ">", ">>", "&&", ";") or word.startswith(("*", "$")) or "/*" in word for word in words
    )
    if words[0] in (*OURS, "python") and words[1:2] != ["-c"] and not needs_a_shell:
        run_program(words)
    else:
        subprocess.run(["bash", "-eo", "pipefail", "-c", line], check=True)


def be_the_reader(pipe, folder, cache):
    """Run the Python blocks and the commands that arrive, in one namespace."""
    docs_standins.enter(folder, cache)
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
        del os.environ[name]
    script = sys.modules["__main__"] = types.ModuleType("__main__")
    for task in iter(pipe.recv, None):
        if isinstance(task, Path):
            exec(compile(task.read_text("utf-8"), task, "exec"), vars(script))
        else:
            run_line(task)
        pipe.send("done")


def be_a_rank(words, folder, cache):
    docs_standins.enter(folder, cache)
    run_program(words)


def program_of_torchrun(line):
    """What torchrun would start, as its own parser reads the line."""
    options = get_args_parser().parse_args(shlex.split(line, comments=True)[1:])
    interpreter = [] if options.no_python else ["python", "-m"] if options.module else ["python"]
    return [*interpreter, options.training_script, *options.training_script_args]


@pytest.mark.parametrize("page", [page for page in PAGES if has_code(page)], ids=name_of)
def test_the_code_on_a_page_runs(page, home, launch, tmp_path):
    folder = shutil.copytree(home / "files", tmp_path / "work")
    pipe, other_end = multiprocessing.Pipe()
    reader = launch(be_the_reader, other_end, folder, home / "hub")
    other_end.close()

    def ask(task):
        pipe.send(task)
        try:
            pipe.recv()
        except EOFError:
            pytest.fail(f"{task} failed:\n{reader.stderr()}", pytrace=False)

    for number, block in enumerate(blocks(page), 1):
        if block.file or block.label == "python":
            file = folder / block.file if block.file else tmp_path / f"block_{number}.py"
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(block.text, "utf-8")
            if not block.file:
                ask(file)
        for line in block.commands:
            if line.startswith("torchrun "):
                launch(be_a_rank, program_of_torchrun(line), folder, home / "hub", ranks=2).results()
            elif not ELSEWHERE.match(line):
                ask(line)
    pipe.send(None)
    reader.results()


def test_no_block_escapes_by_its_label():
    labels = {(name_of(page), block.label) for page in PAGES for block in blocks(page) if not block.file}
    assert {found for found in labels if found[1] not in ("python", "sh", "text")} == set()


def test_the_nox_sessions_and_benchmarks_that_pages_name_exist():
    sessions = set(re.findall(r"^@nox\.session.*?^def (\w+)", (ROOT / "noxfile.py").read_text(), re.M | re.S))
    text = "\n".join(page.read_text("utf-8") for page in PAGES)
    named = set(re.findall(rf"(?:{NOX} |`)-s \"?(\w+)", text))
    assert "demo" in named
    assert named - sessions == set()
    prefixes = set(re.findall(r"-s bench -- ([a-z_]+)", text))
    assert {prefix for prefix in prefixes if not any(ROOT.glob(f"benchmarks/{prefix}*.py"))} == set()


def test_links_lead_to_a_file_and_a_heading_that_exist():
    def anchors(page):
        headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
        return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}

    def leads_somewhere(page, link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = [(page, link) for page in PAGES for link in re.findall(r"\]\(([^):]+)\)", prose(page))]
    assert links
    assert [(name_of(page), link) for page, link in links if not leads_somewhere(page, link)] == []


def test_the_navigation_of_the_site_has_every_page_once():
    def listed(item):
        if isinstance(item, str):
            return [item]
        return [page for each in (item.values() if isinstance(item, dict) else item) for page in listed(each)]

    pages = [str(page.relative_to(ROOT / "docs")) for page in ROOT.glob("docs/**/*.md")]
    from_elsewhere = ["overview.md", "examples/README.md", *(f"changelogs/{name}.md" for name in PACKAGES)]
    navigation = listed(yaml.safe_load((ROOT / "website/site.yml").read_text("utf-8"))["nav"])
    assert set(navigation) == {*pages, *from_elsewhere}, "Bring `nav` in website/site.yml in line."
    assert len(navigation) == len(set(navigation))


def strings_in(node):
    """The string literals of a syntax tree, without docstrings. Python has joined those that stand side by side."""
    if isinstance(node, ast.Constant):
        yield str(node.value)
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        for child in ast.iter_child_nodes(node):
            yield from strings_in(child)


def test_the_messages_under_troubleshooting_are_in_the_source():
    trees = (ast.parse(path.read_text("utf-8")) for path in ROOT.glob("packages/*/src/**/*.py"))
    source = "\n".join(text for tree in trees for text in strings_in(tree)).replace("`", "")
    headings = re.findall(r"^### (.+)", prose(ROOT / "docs/troubleshooting.md"), re.MULTILINE)
    pieces = [piece.strip() for heading in headings for piece in heading.replace("`", "").split("...")]
    assert pieces
    assert [piece for piece in pieces if piece not in source] == []
