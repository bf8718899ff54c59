"""Builds the manual into build/site, and fails if a link is broken or the reference has a gap. Run `nox -s docs`.

The pages are written for the repository, so they are first copied to build/pages, with their links adapted.

site.yml              Zensical's settings, and the navigation.
python_reference.py   the entries of the public names, from the source. It imports none of it, so it needs no torch.
command_reference.py  the commands and the config keys, from the parsers and the dataclasses.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import yaml
from command_reference import commands, config_keys
from python_reference import SOURCES, docstring_faults, entries
from workspace import PACKAGES, ROOT

HERE, DOCS, BUILD = ROOT / "website", ROOT / "docs", ROOT / "build"
PAGES, SITE = BUILD / "pages", BUILD / "site"
LISTINGS = {".py": "python", ".sbatch": "sh"}
EXAMPLES = sorted(path for path in ROOT.glob("examples/*") if path.suffix in LISTINGS)
# Each file of the repository that is on the site, and its place there.
PLACES = {
    **{path: PAGES / path.relative_to(DOCS) for path in DOCS.rglob("*") if path.is_file()},
    **{path: PAGES / "examples" / f"{path.stem}.md" for path in EXAMPLES},
    **{ROOT / "packages" / name / "CHANGELOG.md": PAGES / "changelogs" / f"{name}.md" for name in PACKAGES},
    ROOT / "examples/README.md": PAGES / "examples/README.md",
    ROOT / "README.md": PAGES / "overview.md",
}
# Code is matched too, so that what looks like a link inside it is passed over.
_CODE_OR_LINK = re.compile(r"```.*?```|`[^`]*`|\[(?P<text>[^][]*)\]\((?P<path>[^):#]+)(?P<anchor>#[^)]*)?\)", re.DOTALL)


def with_site_links(source: Path, faults: list[str]) -> str:
    """A page's text. A link to a file that is not on the site becomes that file's path in the repository."""

    def adapt(match: re.Match[str]) -> str:
        if not match["path"]:
            return match[0]
        text, target = match["text"], (source.parent / match["path"]).resolve()
        if target in PLACES:
            return f"[{text}]({os.path.relpath(PLACES[target], PLACES[source].parent)}{match['anchor'] or ''})"
        if not target.exists():
            faults.append(f"{source.relative_to(ROOT)} links to {match['path']}, which does not exist.")
        path = os.path.relpath(target, ROOT)
        return f"`{path}`" if path.endswith(text.strip("`/")) else f"{text} (`{path}` in the repository)"

    return _CODE_OR_LINK.sub(adapt, source.read_text("utf-8"))


def write_pages(faults: list[str]) -> None:
    generated = {name: entries(name, faults) for name in PACKAGES}
    generated |= {"commands": commands(faults), "config-keys": config_keys(faults)}
    for source, place in PLACES.items():
        place.parent.mkdir(parents=True, exist_ok=True)
        if source in EXAMPLES:
            listing = f"````{LISTINGS[source.suffix]}\n{source.read_text('utf-8')}````"
            place.write_text(f"# examples/{source.name}\n\n{listing}\n", "utf-8")
        elif source.suffix == ".md":
            more = generated.get(source.stem, "") if source.parent == DOCS / "reference" else ""
            place.write_text(f"{with_site_links(source, faults)}\n{more}", "utf-8")
        else:
            shutil.copy(source, place)
    shutil.copy(HERE / "style.css", PAGES)


def write_search_loader() -> None:
    """Let search work on pages that are opened as files, where a browser starts no worker from another file.

    Zensical would fetch a script for that from a CDN, unless the site has one named `iframe-worker`.
    """
    (worker,) = (files("zensical_ui") / "templates/assets/javascripts/workers").iterdir()
    address = f"URL.createObjectURL(new Blob([{json.dumps(worker.read_text('utf-8'))}]))"
    loader = (
        f'if (location.protocol === "file:") Worker = class extends Worker {{ constructor() {{ super({address}) }} }}'
    )
    (PAGES / "iframe-worker.js").write_text(loader, "utf-8")


def write_settings() -> None:
    settings = yaml.safe_load((HERE / "site.yml").read_text("utf-8"))
    settings["plugins"]["mkdocstrings"]["handlers"]["python"]["paths"] = SOURCES
    (examples,) = (section["Examples"] for section in settings["nav"] if "Examples" in section)
    examples += [{path.name: str(PLACES[path].relative_to(PAGES))} for path in EXAMPLES]
    (BUILD / "site.yml").write_text(yaml.safe_dump(settings, sort_keys=False), "utf-8")


def main() -> None:
    for folder in (PAGES, SITE):
        shutil.rmtree(folder, ignore_errors=True)
    faults = docstring_faults()
    write_pages(faults)
    write_search_loader()
    write_settings()
    if subprocess.call([sys.executable, "-m", "zensical", "build", "--clean", "--strict", "-f", BUILD / "site.yml"]):
        faults.append("Zensical failed, for the reasons above.")
    if faults:
        sys.exit("\n".join(dict.fromkeys(faults)))
    print(f"Open {SITE / 'index.html'}")


if __name__ == "__main__":
    main()
