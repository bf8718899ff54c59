"""Which files count as media, and in what order."""

import glob
import os
import re
import warnings
from collections.abc import Iterable
from pathlib import Path

IMAGE_SUFFIXES = frozenset({".avif", ".bmp", ".jpeg", ".jpg", ".mpo", ".png", ".ppm", ".tif", ".tiff", ".webp"})
"""The file name suffixes that `find_media` counts as images, in lower case and with the dot."""
VIDEO_SUFFIXES = frozenset(
    {".3gp", ".avi", ".flv", ".gif", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".mxf"}
    | {".ogv", ".ts", ".webm", ".wmv", ".y4m"}
)
"""The file name suffixes that `find_media` counts as videos, in lower case and with the dot."""
LIST_SUFFIXES = frozenset({".txt", ".lst", ".list"})
_TAR = re.compile(r"\.(tar(\.(gz|bz2|xz|zstd?))?|tgz)$", re.IGNORECASE)
MASK = ".mask"


def sample_clips() -> Path:
    """Return the folder of the sample clips that come with the package: `rabbit.mp4` (with sound) and `city.mp4`."""
    return Path(__file__).parent / "samples"


def natural_order(path: Path) -> tuple[list[int | str], Path]:
    """Return a sort key under which `frame2` comes before `frame10`."""
    parts = re.split(r"(\d+)", str(path).casefold())
    return [int(part) if position % 2 else part for position, part in enumerate(parts)], path


def frame_files(folder: Path) -> list[Path]:
    """Return the images directly inside `folder`, in natural order."""
    images = (path for path in folder.iterdir() if _is_media(path) and path.suffix.lower() in IMAGE_SUFFIXES)
    return sorted(images, key=natural_order)


def find_media(source: str | os.PathLike[str]) -> list[Path]:
    """List the videos and images in a folder, a glob or a list file.

    Args:
        source: A folder, a glob pattern, one media file, or a list file. A folder is searched to any depth, without its
            hidden files. A list file ends in `.txt`, `.lst` or `.list`, and has one path on each line, relative to the
            list file. It is UTF-8 text, but may spell a file name that is not UTF-8 as it is on disk.

    Returns:
        The paths in natural order, in which `2.png` comes before `10.png`. A list file's paths are returned in its own
        order, whether or not they exist.

    Raises:
        FileNotFoundError: If `source` does not exist.
        ValueError: If `source` holds no videos or images.
    """
    path = Path(source).expanduser()
    if path.is_dir():
        found = _media_among(_walk(path), source)
    elif path.is_file():
        found = _read_list(path) if path.suffix.lower() in LIST_SUFFIXES else [path]
    elif glob.has_magic(str(path)):
        matches = map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207 - Path.glob takes no absolute pattern
        found = _media_among(matches, source)
    else:
        raise FileNotFoundError(f"{source} does not exist.")
    if not found:
        raise ValueError(f"{source} holds no videos or images.")
    return found


def find_shards(source: str) -> list[str]:
    """List the tar shards in a folder, a glob or a list file.

    Args:
        source: A folder, a glob pattern, one tar, or a list file that names only tars. Other files in a folder are
            ignored, such as the Parquet tables beside published shards. A URL or a brace pattern is returned as it is,
            for `MediaShards` to expand.

    Returns:
        The sorted paths. The list is empty if there are no tars.
    """
    path = Path(source).expanduser()
    if path.is_dir():
        found = _walk(path)
    elif path.is_file():
        listed = _read_list(path) if path.suffix.lower() in LIST_SUFFIXES else [path]
        found = listed if all(is_tar(each.name) for each in listed) else []
    elif "://" in source:
        return [source]
    elif is_tar(source):
        return [str(path)]
    else:
        found = list(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207 - as above
    return sorted(str(each) for each in found if is_tar(each.name) and not each.name.startswith("."))


def is_tar(name: str) -> bool:
    """Tell whether this is the name of a tar file, compressed or not."""
    return bool(_TAR.search(name))


def has_media(source: str) -> bool:
    """Tell whether `find_media` finds a file that is no tar."""
    try:
        return not all(is_tar(path.name) for path in find_media(source))
    except (ValueError, FileNotFoundError):
        return False


def media_files(data: str) -> dict[str, Path]:
    """Return the videos and images in `data` that are not masks, by their paths below their common folder."""
    paths = [path.absolute() for path in find_media(data) if not path.stem.lower().endswith(MASK)]
    if not paths:
        raise ValueError(f"{data} holds masks only.")
    root = os.path.commonpath([path.parent for path in paths])
    return {path.relative_to(root).as_posix(): path for path in paths}


def find_masks(paths: list[Path]) -> dict[Path, Path]:
    """Return the loss mask of each file that has one: `walk.mask.png` or `walk.mask.mp4` for `walk.mp4`."""
    found = {}
    for folder in {path.parent for path in paths if path.parent.is_dir()}:
        for file in sorted(folder.iterdir()):
            if file.stem.lower().endswith(MASK) and file.suffix.lower() in IMAGE_SUFFIXES | VIDEO_SUFFIXES:
                found[folder, file.stem[: -len(MASK)]] = file
    return {path: found[path.parent, path.stem] for path in paths if (path.parent, path.stem) in found}


def _is_media(path: Path) -> bool:
    suffix = path.suffix.lower()
    return (suffix in VIDEO_SUFFIXES or suffix in IMAGE_SUFFIXES) and not path.name.startswith(".")


def _media_among(paths: Iterable[Path], source: str | os.PathLike[str]) -> list[Path]:
    """Return the media in natural order, with a warning for the photos that phones save and that are not read."""
    paths = list(paths)
    if heic := sum(path.suffix.lower() in (".heic", ".heif") and not path.name.startswith(".") for path in paths):
        warnings.warn(f"{source}: HEIC is not supported, so {heic} of its images are left out.", stacklevel=3)
    return sorted(filter(_is_media, paths), key=natural_order)


def _walk(folder: Path) -> list[Path]:
    found: list[Path] = []
    seen = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        resolved = Path(parent).resolve()
        if resolved in seen:  # A link back to a folder already listed.
            folders.clear()
            continue
        seen.add(resolved)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        found += (Path(parent, name) for name in names)
    return found


def _read_list(path: Path) -> list[Path]:
    text = path.read_text(encoding="utf-8-sig", errors="surrogateescape")
    lines = [line for line in map(str.strip, text.splitlines()) if line and not line.startswith("#")]
    # File managers and spreadsheets put quotes round the paths that they copy.
    paths = [] if "\0" in text else [path.parent / Path(line.strip('"')).expanduser() for line in lines]
    # Bytes that are not UTF-8 are right if they spell a file's name as it is on disk, as in the output of `find`.
    foreign = [each for each, line in zip(paths, lines, strict=False) if re.search("[\udc80-\udcff]", line)]
    if "\0" in text or (foreign and not any(each.exists() for each in foreign)):
        raise ValueError(f"{path} is not UTF-8 text. Save the list as UTF-8.")
    return paths
