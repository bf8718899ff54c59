"""Giving media files their captions: from a table, or from the text file beside each."""

import collections
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from posixpath import splitext
from typing import ClassVar, Self

from treadle.videotokenizer.video.captions.rows import CaptionRow, json_captions, match_rows
from treadle.videotokenizer.video.captions.tables import read_text

TABLE_NAMES = frozenset(f"{stem}.{kind}" for stem in ("captions", "metadata") for kind in ("csv", "tsv", "jsonl"))
_HELD_OUT_SPLITS = ("test", "val", "valid", "validation", "eval", "evaluation")
_NAMES_SHOWN = 10


@dataclass
class Captions:
    """The captions of a set of media files. Get them from `Captions.from_folder` or `Captions.from_table`.

    A file's name is its path below the set's folder, with forward slashes.

    Attributes:
        by_file: A list of captions for each file that has any, by the file's name.
        notes: The problems that were found. Each key describes one kind of problem, and its value lists the names that
            it affects. `note_lines` formats them for printing.
    """

    UNMATCHED: ClassVar[str] = "captions with no file"
    """The key in `notes` for the captions that match no file."""

    by_file: dict[str, list[str]] = field(default_factory=dict)
    notes: dict[str, list[str]] = field(default_factory=lambda: collections.defaultdict(list))

    @classmethod
    def from_table(
        cls, table: Path, names: Sequence[str], folder: Path | None = None, *, as_first_release: bool = False
    ) -> Self:
        """Read the captions of media files from a table. A file may have several captions, in any rows.

        Args:
            table: A CSV, TSV, JSON or JSON Lines file with an id column and a caption column.
            names: The names of the media files.
            folder: The folder of the media files. If the table covers other folders too, it selects this folder's rows.
            as_first_release: Match captions as version 0.1.0 did, so that a run which that version began can resume.

        Raises:
            ValueError: If no id names a file, an id fits two files, or rows give one file different start times.
        """
        captions = cls()
        first_rows: dict[str, CaptionRow] = {}
        unmatched: dict[str, None] = {}
        for row, name in match_rows(table, names, folder, as_first_release=as_first_release):
            if name is None:
                unmatched[row.name] = None
                continue
            first, texts = first_rows.setdefault(name, row), captions.by_file.setdefault(name, [])
            new = [text for text in row.texts if text not in texts]
            if new and row.start != first.start:
                raise ValueError(
                    f"{table}: {first.place} and {row.place} describe {name} from different times on. "
                    "Cut it into a file for each, named ID_START."
                )
            texts += new
        if unmatched and not first_rows:
            example = next(iter(unmatched))
            raise ValueError(f"No id in {table} names a media file: it has {example!r}, the folder has {names[0]!r}.")
        captions.notes[cls.UNMATCHED] = list(unmatched)
        if any(row.split == "train" for row in first_rows.values()):
            held_out = sorted(name for name, row in first_rows.items() if row.split in _HELD_OUT_SPLITS)
            captions.notes["files that the table holds out of training, and that are taken all the same"] = held_out
        return captions

    @classmethod
    def from_folder(
        cls,
        folder: Path,
        files: Collection[str],
        names: Sequence[str],
        table: Path | None,
        *,
        as_first_release: bool = False,
    ) -> Self:
        """Find the captions of the media files in a folder, in its tables and text files.

        A file that no table lists gets the first line of the `.txt` file beside it.

        Args:
            folder: The folder of the media files.
            files: The names of the files in `folder`, including its tables and text files.
            names: The names of the media files.
            table: The table to read. With None, it is the folder's `captions.*` or `metadata.*` file. If the folder has
                neither, those of its subfolders are read.
            as_first_release: Match captions as version 0.1.0 did, so that a run which that version began can resume.
        """
        tables = [table] if table else [folder / name for name in sorted(files) if name.lower() in TABLE_NAMES]
        if len(tables) > 1:
            raise ValueError(f"Both {tables[0]} and {tables[1]} may hold the captions. Keep one, or name one.")
        captions = cls.from_table(tables[0], names, folder, as_first_release=as_first_release) if tables else cls()
        if not tables and not as_first_release:
            captions._add_subfolders(folder, files, names)
        sidecars = {splitext(name)[0]: name for name in sorted(files) if name.lower().endswith(".txt")}
        owners = {*names, *(splitext(name)[0] for name in names)}
        captions.notes[cls.UNMATCHED] += [
            name for stem, name in sidecars.items() if stem not in owners and folder / name not in tables
        ]
        for name in names:
            sidecar = sidecars.get(name) or sidecars.get(splitext(name)[0])
            if name not in captions.by_file and sidecar is not None:
                captions.by_file[name] = captions._first_line(sidecar, read_text(folder / sidecar))
        return captions

    def read_sidecar(self, name: str, data: bytes) -> list[str]:
        """Return the captions in a `.json` or `.txt` file that describes one media file, such as a member of a tar.

        Of a text file only the first line is used. If it has more, its name is added to `notes`.

        Args:
            name: The file's name, whose suffix gives the format.
            data: The file's content.
        """
        text = read_text(Path(name), data)
        return json_captions(text, name) if name.endswith(".json") else self._first_line(name, text)

    def _first_line(self, name: str, text: str) -> list[str]:
        lines = [" ".join(line.split()) for line in text.splitlines() if line.strip()]
        if len(lines) > 1:
            self.notes["caption files of several lines, of which the first is used"].append(name)
        return lines[:1]

    def _add_subfolders(self, folder: Path, files: Collection[str], names: Sequence[str]) -> None:
        """Read each subfolder's table for the files under it. Hugging Face's sets have one in each split's folder."""
        inside: dict[PurePosixPath, list[str]] = collections.defaultdict(list)
        tables = [name for name in sorted(files) if PurePosixPath(name).name.lower() in TABLE_NAMES]
        for name in names if tables else ():
            for parent in PurePosixPath(name).parents:
                inside[parent].append(name.removeprefix(f"{parent}/"))
        for table in tables:
            parent = PurePosixPath(table).parent
            if parent not in inside:
                continue
            try:
                own = self.from_table(folder / table, inside[parent], folder / parent)
            except ValueError as error:  # Nobody named this table, and it may be about something else.
                self.notes["tables that give no captions"].append(str(error))
                continue
            self.by_file |= {f"{parent}/{name}": texts for name, texts in own.by_file.items()}
            for note, cases in own.notes.items():
                self.notes[note] += [f"{parent}/{case}" for case in cases]


def note_lines(notes: Mapping[str, Sequence[str]]) -> Iterator[str]:
    """Yield a line of text for each kind of problem in `Captions.notes`, with a count and the first few names."""
    for note, names in notes.items():
        more = f"; and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        if names:
            line = f"{len(names)} {note}: {'; '.join(names[:_NAMES_SHOWN])}{more}"
            yield line.encode(errors="backslashreplace").decode()  # A file's name may not be UTF-8, as logs must be.
