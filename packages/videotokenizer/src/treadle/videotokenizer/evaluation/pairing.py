"""Finding each original's reconstruction among another model's files, by name. It imports no torch."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from treadle.videotokenizer.video.files import IMAGE_SUFFIXES, frame_files, media_files

Named = Mapping[Path, str]  # Files or folders of frames, each with the name by which it is paired.


@dataclass(frozen=True)
class Pairing:
    """Originals and their reconstructions. Either may be a folder of frames."""

    originals: dict[str, Path]  # By their names in the report.
    reconstructions: dict[Path, Path]  # By original. Some originals may have none.
    unpaired: list[str]  # The names of the reconstructions that have no original.


def pair_files(data: str, other: str) -> Pairing:
    """Pair the media in `data` with that in `other`. Each is a folder, a glob, a list file or a file.

    Raises:
        ValueError: The names can be paired in more than one way, or not at all.
    """
    originals, made = _apart(data, other)
    # Names count from the folder that was given. But where all of one side's files lie in one subfolder, the other side
    # may lack that level: it does when a model was run on a glob or on the subfolder.
    whole_originals, whole_made = _below(data, originals), _below(other, made)
    pairs = (
        _pair_one_way(_namings(data, whole_originals, whole_made), _namings(other, whole_made, whole_originals))
        or _pair_trees(originals, whole_made)
        or _pair_trees(whole_originals, made)
        or _pair_lone(_absolute(data), _absolute(other), list(originals), list(made))
    )
    if not pairs:
        raise ValueError(
            f"No file in {other} is named like one in {data}: the first are {next(iter(made.values()))} and "
            f"{next(iter(originals.values()))}. Only the extension and the letter case may differ."
        )
    used = set(pairs.values())
    extra = {path: name for path, name in made.items() if path not in used and not _is_frame_of(path, used)}
    _check_numbering(pairs, [path for path in originals if path not in pairs], extra)
    named = {}
    for path, name in originals.items():
        if path not in pairs and _is_frame_of(path, pairs):
            path, name = path.parent, name.rpartition("/")[0] or path.parent.name
        named[name] = path
    return Pairing(named, pairs, list(extra.values()))


def _apart(data: str, other: str) -> tuple[Named, Named]:
    """Return the files of both sides. Where one side is a folder inside the other's, its files are its own alone."""
    data_root, other_root = _absolute(data), _absolute(other)
    originals, made = ({_absolute(path): name for name, path in media_files(each).items()} for each in (data, other))
    if data_root in other_root.parents and other_root.is_dir():
        originals = {path: name for path, name in originals.items() if path not in made}
    else:
        own = {path.parent.resolve() / path.name for path in originals}
        made = {path: name for path, name in made.items() if path.parent.resolve() / path.name not in own}
    if not originals or not made:
        raise ValueError(f"{data} and {other} name the same files. Give the originals, and their reconstructions.")
    return originals, made


def _absolute(path: str | Path) -> Path:
    """Return the path without `..`. Only the links before a `..` are followed, as others may lead out of a tree."""
    parts = Path(path).expanduser().absolute().parts
    end = max((index + 1 for index, part in enumerate(parts) if part == ".."), default=0)
    return Path(*parts[:end]).resolve().joinpath(*parts[end:]) if end else Path(*parts)


def _below(source: str, files: Named) -> Named:
    root = _absolute(source)
    return {path: path.relative_to(root).as_posix() for path in files} if root.is_dir() else files


def _namings(source: str, files: Named, others: Named) -> list[Named]:
    """Return the names that `files` may go by. A glob, a list or a file does not say from which folder they count."""
    if _absolute(source).is_dir():
        return [files]
    common = Path(os.path.commonpath([path.parent for path in files]))
    tops = {name.partition("/")[0] for name in others.values()}
    roots = [folder.parent for folder in (common, *common.parents) if folder.name in tops]
    return [files, *({path: path.relative_to(root).as_posix() for path in files} for root in roots)]


def _pair_one_way(originals: list[Named], made: list[Named]) -> dict[Path, Path]:
    """Return the pairs that any of the two sides' namings give, which must all be the same."""
    found = [pairs for ours in originals for theirs in made if (pairs := _pair_trees(ours, theirs))]
    for pairs in found[1:]:
        if pairs != found[0]:
            ways = ", or ".join("{} with {}".format(*min(way.items())) for way in (found[0], pairs))
            raise ValueError(f"The names can be paired in two ways: {ways}. Give a glob or a list for both sides.")
    return found[0] if found else {}


def _pair_trees(originals: Named, made: Named) -> dict[Path, Path]:
    """Pair files with files, and then each side's remaining videos with the other's folders of frames."""
    pairs = _pair_names(originals, made)
    pairs |= _pair_names(_videos(originals, pairs), _frame_folders(made, pairs.values()))
    return pairs | _pair_names(_frame_folders(originals, pairs), _videos(made, pairs.values()))


def _pair_lone(data: Path, other: Path, originals: list[Path], made: list[Path]) -> dict[Path, Path]:
    """Pair two files that were given themselves, or one such video and a folder's frames, whatever their names."""
    is_one_original, is_one_made = originals == [data], made == [other]
    if is_one_original and is_one_made:
        return {originals[0]: made[0]}
    if is_one_original and not _is_image(data) and _are_frames_of(other, made):
        return {originals[0]: made[0].parent}
    if is_one_made and not _is_image(other) and _are_frames_of(data, originals):
        return {originals[0].parent: made[0]}
    return {}


def _pair_names(originals: Named, made: Named) -> dict[Path, Path]:
    """Pair by the strictest rule first, so that `a.mp4` and `a.mkv` each find their own reconstruction."""
    pairs: dict[Path, Path] = {}
    for keep_suffix in (True, False):
        for spell in (str, _without_case):
            left, taken = {path: name for path, name in originals.items() if path not in pairs}, set(pairs.values())
            wanted = {path: spell(name if keep_suffix else _stem(path, name)) for path, name in left.items()}
            pairs |= _pair_once(wanted, {path: name for path, name in made.items() if path not in taken}, spell)
    return pairs


def _pair_once(wanted: Named, made: Named, spell: Callable[[str], str]) -> dict[Path, Path]:
    """Pair each original with the file that has the name wanted, with or without a further extension."""
    by_name: dict[str, list[Path]] = defaultdict(list)
    for path, name in made.items():
        for key in {spell(name), spell(_stem(path, name))}:
            by_name[key].append(path)
    owners: dict[Path, Path] = {}
    for original, name in wanted.items():
        found = by_name.get(name, [])
        if len(found) > 1:
            raise ValueError(f"Both {found[0]} and {found[1]} could be the reconstruction of {original}. Move one.")
        if found and (owner := owners.setdefault(found[0], original)) != original:
            raise ValueError(f"{found[0]} could be the reconstruction of {owner} or of {original}. Rename or move one.")
    return {original: path for path, original in owners.items()}


def _stem(path: Path, name: str) -> str:
    return name if path.is_dir() else name.removesuffix(path.suffix)


def _without_case(name: str) -> str:
    """Drop the differences that a copy to another system may bring: letter case, and how accents are stored."""
    return unicodedata.normalize("NFC", name).casefold()


def _videos(files: Named, paired: Iterable[Path]) -> Named:
    taken = set(paired)
    return {path: name for path, name in files.items() if path not in taken and not _is_image(path)}


def _frame_folders(files: Named, paired: Iterable[Path]) -> Named:
    """Return the folders whose images are all among `files`, and all still unpaired."""
    taken = set(paired)
    images: dict[Path, list[Path]] = defaultdict(list)
    for path in files:
        if _is_image(path) and path not in taken:
            images[path.parent].append(path)
    whole = {folder: paths[0] for folder, paths in images.items() if _fill_a_folder(paths)}
    return {folder: str(PurePosixPath(files[first]).parent) for folder, first in whole.items()}


def _fill_a_folder(paths: list[Path]) -> bool:
    return paths[0].parent.is_dir() and set(paths) == set(frame_files(paths[0].parent))


def _are_frames_of(source: Path, paths: list[Path]) -> bool:
    """Tell whether `source` names one folder of frames. A subfolder's would be those of the video with its name."""
    return _fill_a_folder(paths) and (paths[0].parent == source or not source.is_dir())


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def _is_frame_of(path: Path, folders: set[Path] | dict[Path, Path]) -> bool:
    return _is_image(path) and path.parent in folders


def _check_numbering(pairs: Mapping[Path, Path], missing: Iterable[Path], extra: Iterable[Path]) -> None:
    """Refuse frames that are counted from 0 on one side and from 1 on the other: each would get its neighbour."""

    def numbered(paths: Iterable[Path]) -> dict[Path, Path]:
        """Return each folder's image with the lowest number."""
        images = (path for path in paths if _number(path) is not None)
        return {path.parent: path for path in sorted(images, key=lambda path: _number(path) or 0, reverse=True)}

    lacking, spare = numbered(missing), numbered(extra)
    for folder, original in numbered(pairs).items():
        lost, left = lacking.get(folder), spare.get(pairs[original].parent)
        # Where one side was cut short or padded, the only sign is a frame 0 that the other side's folder does not have.
        zero_lost = lost and _number(lost) == 0 and 0 not in map(_number, frame_files(pairs[original].parent))
        zero_left = left and _number(left) == 0 and 0 not in map(_number, frame_files(folder))
        if (lost and left) or zero_lost or zero_left:
            signs = [f"{lost} has no reconstruction"] * bool(lost) + [f"{left} has no original"] * bool(left)
            raise ValueError(
                f"{' and '.join(signs)}, so the two folders may be numbered differently. Rename or move the files, or "
                "name the originals' folders in a list file, which pairs their frames in order."
            )


def _number(path: Path) -> int | None:
    """Return the number with which an image's name ends."""
    digits = re.search(r"\d+$", path.stem) if _is_image(path) else None
    return int(digits[0]) if digits else None
