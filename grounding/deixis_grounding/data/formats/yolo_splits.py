"""Assigns the images of a YOLO dataset to splits."""

import os
import re
from functools import lru_cache
from pathlib import Path
from typing import Any

from deixis_core.data.discovery import IMAGE_SUFFIXES, find_files, find_images, join_path
from deixis_core.data.splits import (
    UNSPLIT,
    infer_split_from_subdirectory,
    parse_directory_split,
    parse_file_split,
)
from deixis_core.errors import UserError
from deixis_core.serialization.files import read_numbered_lines
from deixis_grounding.data.formats.directories import (
    list_files,
)
from deixis_grounding.data.load_warnings import LoadWarnings


def assign_splits(root: Path, settings: dict[str, Any], warnings: LoadWarnings) -> dict[Path, str]:
    """Return each image's split: from data.yaml or Darknet's lists, and from directory names for unlisted splits."""
    unresolved: dict[str, str] = {}
    listed = {split: _list_split_images(root, settings, split, unresolved) for split in ("train", "val", "test")}
    for file in list_files(root, ".txt"):
        if parse_directory_split(file.stem) and not listed.get(split := parse_file_split(file)):
            listed[split] = _list_split_images(root, {split: file.name}, split, {})
    splits: dict[Path, str] = {}
    for split, images in listed.items():
        # Tools require `val`, so users often repeat another split's images there.
        if not images <= splits.keys() or (split == "val" and images != listed["train"]):
            splits |= dict.fromkeys(images, split)
    skipped_count = 0
    if not splits or any(image.is_relative_to(root) for image in splits):
        stated = set(splits.values())
        for image in [image for image in find_images(root) if image not in splits]:
            split = infer_split_from_subdirectory(root, image.parent)
            if split not in stated and (split != UNSPLIT or "train" not in stated):
                splits[image] = split
            else:
                skipped_count += 1
    for split, entry in unresolved.items():
        # Roboflow writes `test` even if there is no such split, which is harmless unless it could mean skipped images.
        if split != "test" or skipped_count:
            raise UserError(
                f"The `{split}` path of the dataset in {root}, {entry}, matches nothing. Correct or remove it."
            )
    warnings.add_warning("images that no split lists, skipped", skipped_count)
    return dict(sorted(splits.items()))


def _list_split_images(root: Path, settings: dict[str, Any], split: str, unresolved: dict[str, str]) -> set[Path]:
    """Return the images that `settings` lists for `split`. An entry that matches none is put in `unresolved`."""
    base = join_path(root, settings["path"]) if isinstance(settings.get("path"), str) else root
    entries = settings[split] if isinstance(settings.get(split), list) else [settings.get(split)]
    images: set[Path] = set()
    for entry in (
        entry for entry in entries if isinstance(entry, str) and entry.lower() not in ("", "null", "none", "~")
    ):
        path, matches = _resolve_path(entry, root, base), []
        if path is not None and path.suffix.lower() == ".txt":
            lines = (line.strip() for _, line in read_numbered_lines(path))
            matches = [image for line in lines if (image := _resolve_path(line, root, path.parent))]
        elif path is not None:
            matches = find_files(path, IMAGE_SUFFIXES)
        if not matches:
            unresolved[split] = entry
        images.update(matches)
    return images


def _resolve_path(text: str, root: Path, base: Path) -> Path | None:
    """Resolve `text` against `base`. It is often a path of another machine, so its suffixes are tried under `root`."""
    parts = [part for part in re.split(r"[/\\]", text) if part not in ("", ".", "..")]
    # `valid/images` must not resolve to the root's own `images`, unless the root is that split.
    is_other_split = len(parts) > 1 and parse_directory_split(parts[-2]) and parts[-2].lower() != root.name.lower()
    suffixes = [root.joinpath(*parts[start:]) for start in range(len(parts))]
    # The last component alone, such as `images`, is the weakest match.
    candidates = [
        *suffixes[:-1],
        join_path(base, text),
        *([] if is_other_split and "." not in parts[-1] else suffixes[-1:]),
    ]
    paths = [Path(os.path.normpath(candidate)) for candidate in candidates]
    return next(filter(os.path.exists, paths), None) or next(filter(None, map(_find_ignoring_case, paths)), None)


def _find_ignoring_case(path: Path) -> Path | None:
    """Return the existing path that differs from the absolute `path` only in case, as on Windows and macOS."""
    if os.path.exists(path) or path == path.parent:  # noqa: PTH110 (accepts any string)
        return path
    parent = _find_ignoring_case(path.parent)
    if parent is None or not os.access(parent, os.R_OK) or not parent.is_dir():
        return None
    return _index_directory(parent, parent.stat().st_mtime_ns).get(path.name.casefold())


@lru_cache(maxsize=16)
def _index_directory(directory: Path, modification_time: int) -> dict[str, Path]:
    """Return the entries by lowercased name. `modification_time` only invalidates the cache."""
    return {entry.name.casefold(): entry for entry in directory.iterdir()}
