"""Lists the directories and files below a dataset's root in which tools store labels."""

import mmap
import os
import re
from collections.abc import Iterator
from pathlib import Path

from deixis_core.data.splits import is_label_directory, parse_directory_split

_MAX_DEPTH = 3
_MAX_DIRECTORIES = 200
_PROBED_FILE_COUNT = 5


def list_label_directories(root: Path) -> list[Path]:
    """Return `root`, the directories below it that are named for a split or for labels, and those inside the latter."""
    queue = [(root, 0)]
    for directory, depth in queue:
        if depth < _MAX_DEPTH and len(queue) < _MAX_DIRECTORIES:
            children = list_subdirectories(directory)
            if not is_label_directory(directory.name):
                children = [child for child in children if _is_conventional_name(child.name)]
            queue += [(child, depth + 1) for child in children[:_MAX_DIRECTORIES]]
    return [directory for directory, _ in queue]


def iterate_label_files(path: Path, suffix: str, marker: bytes, *, probe_all: bool = False) -> Iterator[Path]:
    """Yield the file `path`, or the files in the label directories below it, that have `suffix` and match `marker`.

    Unless `probe_all`, a match among a directory's first few files stands for all of them.
    """
    groups = (list_files(each, suffix) for each in list_label_directories(path))
    for files in groups if path.is_dir() else [[path]] if path.suffix.lower() == suffix else []:
        if probe_all:
            yield from (file for file in files if contains_pattern(file, marker))
        elif any(contains_pattern(file, marker) for file in files[:_PROBED_FILE_COUNT]):
            yield from files


def contains_pattern(file: Path, pattern: bytes) -> bool:
    """Return whether the regular expression `pattern` occurs in `file`, which is mapped rather than read."""
    if not file.stat().st_size:
        return False
    with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return re.search(pattern, content) is not None


def list_files(directory: Path, *suffixes: str) -> list[Path]:
    """Return the sorted files in `directory` whose lowercased names end with one of `suffixes`."""
    names = [e.name for e in _list_visible_entries(directory) if e.name.lower().endswith(suffixes) and e.is_file()]
    return [directory / name for name in sorted(names)]


def list_subdirectories(directory: Path) -> list[Path]:
    return sorted(directory / entry.name for entry in _list_visible_entries(directory) if entry.is_dir())


def get_relative_name(root: Path, path: Path) -> str:
    """Return a record name for the image at `path`, with the directories that tell equal file names apart."""
    return Path(os.path.relpath(path, root)).as_posix()


def _is_conventional_name(name: str) -> bool:
    return is_label_directory(name) or parse_directory_split(name) is not None or name.startswith("obj_")


def _list_visible_entries(directory: Path) -> list[os.DirEntry[str]]:
    if not directory.is_dir() or not os.access(directory, os.R_OK | os.X_OK):
        return []
    return [entry for entry in os.scandir(directory) if not entry.name.startswith((".", "__MACOSX"))]
