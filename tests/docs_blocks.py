"""The pages of the manual, and their fenced blocks."""

import re
import textwrap
from typing import NamedTuple

from workspace import ROOT

PAGES = sorted(
    page for pattern in ("*.md", "packages/*/*.md", "examples/*.md", "docs/**/*.md") for page in ROOT.glob(pattern)
)

_FENCE = re.compile(r"^( *)```([^\n]*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    label: str
    text: str

    @property
    def file(self):
        """The name in a label such as `csv title="jobs.csv"`, or None."""
        match = re.fullmatch(r'\w+ title="(.+)"', self.label)
        return match and match[1]

    @property
    def commands(self):
        lines = self.text.replace("\\\n", " ").splitlines() if self.label == "sh" else []
        return [line.strip() for line in lines if line.strip() and not line.lstrip().startswith("#")]


def blocks(page):
    return [Block(label, textwrap.dedent(text)) for _, label, text in _FENCE.findall(page.read_text("utf-8"))]


def prose(page):
    return _FENCE.sub("", page.read_text("utf-8"))
