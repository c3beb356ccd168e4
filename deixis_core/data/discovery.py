"""Finds images, either all those below a directory or those that annotations name, and parses their names."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote

import numpy as np

from deixis_core.data.splits import infer_split_from_file, is_label_directory, parse_directory_split
from deixis_core.errors import UserError

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".avif", ".heic", ".heif", ".gif", ".bmp", ".tif", ".tiff")
# COCO's 2014 and 2017 releases name one image COCO_train2014_000000100667.jpg and 000000100667.jpg. Ids have 6 digits.
_COCO_NAME = re.compile(r"(COCO_[a-z]+20\d\d_)?0{6}(\d{6})\.\w+", re.IGNORECASE)
_MIN_SEQUENCE_LENGTH = 3
_ROBOFLOW_NAME = re.compile(r"(.+)\.rf\.\w+\.\w+")
_MAX_SEARCH_DEPTH = 4
_MAX_SEARCHED_DIRECTORIES = 2000
_PROBE_COUNT = 50
# Siblings of the annotation directory may be other datasets with the same file names, so only these are searched.
_IMAGE_DIRECTORY_NAME = re.compile(
    r"(.*[-_]|jpeg)?(images?|imgs?|photos?|pictures)|(ms)?coco\d*|(train|val|test)\d*", re.IGNORECASE
)


def find_images(source: Path) -> list[Path]:
    """Return every image at or below `source`, sorted. Raises UserError if there is none."""
    paths = find_files(source, IMAGE_SUFFIXES)
    if not paths:
        raise UserError(
            f"{source} holds no images. Give a directory with {', '.join(IMAGE_SUFFIXES[:4])} or similar files."
        )
    return paths


def find_files(source: Path, suffixes: tuple[str, ...] = ("",)) -> list[Path]:
    """Return every file at or below `source` that has one of `suffixes`, sorted. Hidden files are skipped."""
    if not source.exists():
        raise UserError(f"Nothing at {source}. Check the path.")
    paths = [source] if source.is_file() and source.name.lower().endswith(suffixes) else []
    visited = {source.resolve()}
    for directory, subdirectories, names in os.walk(source, followlinks=True):
        # Datasets are often assembled from symlinks, and one may point to an ancestor directory.
        targets = {Path(directory, name).resolve(): name for name in sorted(subdirectories) if name[0] != "."}
        subdirectories[:] = [name for target, name in targets.items() if target not in visited]
        visited.update(targets)
        paths += [Path(directory, name) for name in names if name[0] != "." and name.lower().endswith(suffixes)]
    return sorted(paths)


def list_files_with_suffix(source: Path, suffix: str) -> list[Path]:
    """Return the files with `suffix` among `source` itself, its children and the children of `source/data`."""
    files = [source] if source.is_file() else [*source.glob("*"), *source.glob("data/*")]
    return sorted(file for file in files if file.suffix.lower() == suffix and not file.name.startswith("."))


def get_file_name(name: str) -> str:
    """Return the last component of a POSIX or Windows path."""
    return name.replace("\\", "/").rpartition("/")[2]


def join_path(root: Path, name: str) -> Path:
    """Append a POSIX or Windows path to `root`."""
    return root / name.replace("\\", "/")


def parse_coco_id(name: str) -> int | None:
    """Return the number in a file name of COCO's form. Other datasets use that form too: see `infer_coco_ids`."""
    match = _COCO_NAME.fullmatch(get_file_name(name))
    return int(match[2]) if match else None


def has_coco_prefix(name: str) -> bool:
    return get_file_name(name).upper().startswith("COCO_")


def infer_coco_ids(names: Sequence[str]) -> np.ndarray:
    """Return the possible COCO id of each path, or 0.

    COCO uses about a fifth of all ids, so a directory of mostly consecutive numbers is numbered by a counter instead.
    """
    coco_ids, unprefixed = [0] * len(names), defaultdict(list)
    for index, name in enumerate(names):
        directory, _, file_name = name.replace("\\", "/").rpartition("/")
        if match := _COCO_NAME.fullmatch(file_name):
            coco_ids[index] = int(match[2])
            if not match[1]:
                unprefixed[directory].append(index)
    result = np.array(coco_ids, np.int64)
    for indices in unprefixed.values():
        numbers = np.unique(result[indices])
        if len(numbers) >= _MIN_SEQUENCE_LENGTH and np.median(np.diff(numbers)) == 1:
            result[indices] = 0
    return result


def parse_roboflow_source(name: str) -> str | None:
    """Return the part of a file name that the augmented copies of an image in a Roboflow export share."""
    match = _ROBOFLOW_NAME.fullmatch(get_file_name(name)) if ".rf." in name else None
    return match[1] if match else None


def is_image_directory(name: str) -> bool:
    return bool(_IMAGE_DIRECTORY_NAME.fullmatch(name))


def locate_files(names: Sequence[str], annotations: Path, images: Path | None) -> dict[str, Path]:
    """Map the image names in the file `annotations` to paths, searching below `images` if it is given.

    A returned path need not exist. A name is omitted if no directory is known for it.
    """
    root, unique_names = find_image_directory(names, annotations, images), dict.fromkeys(names)
    paths = {name: join_path(root, name) for name in unique_names} if root else {}
    missing = [name for name in unique_names if not (root and os.path.isfile(paths[name]))]  # noqa: PTH113
    if not missing:
        return paths
    nearby = _index_nearby_images(annotations, images)
    candidates = {
        name: _select_candidate(name, nearby.get(_normalize_name(get_file_name(unquote(name))), []), annotations)
        for name in missing
    }
    # If other names resolve as written, a missing one may really be absent and its candidate another image.
    any_resolved = len(missing) < len(unique_names)
    resolved = (path.absolute() for name, path in paths.items() if name not in candidates)
    use_counts = Counter([*candidates.values(), *resolved])
    for name, path in candidates.items():
        if path is None or use_counts[path] > 1:
            continue
        is_external = re.match(r"[/\\]|\.\.|\w+:", name) is not None
        if (
            is_external
            or not any_resolved
            or _normalize_name(str(path)) == _normalize_name(unquote(str(paths[name].absolute())))
        ):
            paths[name] = path
    return paths


def _normalize_name(name: str) -> str:
    """Windows ignores letter case, and macOS stores accents as combining characters."""
    return unicodedata.normalize("NFC", name).casefold()


def _index_nearby_images(annotations: Path, images: Path | None) -> dict[str, list[Path]]:
    annotation_directory = annotations.absolute().parent
    root = images.absolute() if images else annotation_directory
    directories = [root, *_walk_directories(root, any_name=True)]
    if not images:
        directories += _walk_directories(annotation_directory.parent, any_name=False)
    paths_by_name = defaultdict(list)
    for directory in dict.fromkeys(directories):
        with suppress(OSError):
            for name in os.listdir(directory):  # noqa: PTH208
                if name.lower().endswith(IMAGE_SUFFIXES):
                    paths_by_name[_normalize_name(name)].append(directory / name)
    return paths_by_name


def _select_candidate(name: str, candidates: Sequence[Path], annotations: Path) -> Path | None:
    """Prefer the path that shares the most trailing components with `name`, then one in the annotations' split."""
    components = re.split(r"[/\\=]", _normalize_name(unquote(name)))[::-1]

    def score_path(path: Path) -> tuple[int, bool]:
        pairs = zip(components, map(_normalize_name, reversed(path.parts)))
        shared_count = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        return shared_count, _matches_annotation_name(annotations, path.parent.parts[-2:])

    best_score = max(map(score_path, candidates), default=None)
    best = [path for path in candidates if score_path(path) == best_score]
    if len({path.resolve() for path in best}) > 1:
        raise UserError(f"{name} of {annotations} could be {best[0]} or {best[1]}. Choose its directory with --images.")
    return best[0] if best else None


def find_image_directory(names: Sequence[str], annotations: Path, images: Path | None) -> Path | None:
    """Return the directory that `names` are relative to: at or below `images` if given, else near `annotations`."""
    if images is not None and not images.is_dir():
        raise UserError(f"No directory at {images}. Check --images.")
    probes = names[:: max(1, len(names) // _PROBE_COUNT)]

    def count_hits(directory: Path) -> int:
        return sum(os.path.isfile(join_path(directory, name)) for name in probes)  # noqa: PTH113

    annotation_directory = annotations.absolute().parent
    roots = [annotation_directory, annotation_directory.parent]
    if is_label_directory(annotation_directory.parent.name):
        roots.append(annotation_directory.parent.parent)
    for root in [images] if images else roots:
        if count_hits(root):
            return root
        directories = _walk_directories(root, any_name=root in (images, annotation_directory))
        hits = {directory: count for directory in directories if (count := count_hits(directory))}
        best = [directory for directory, count in hits.items() if count == max(hits.values())]
        # train/0001.jpg and val/0001.jpg are different images, and instances_val.json refers to the second.
        best = [each for each in best if _matches_annotation_name(annotations, each.relative_to(root).parts)] or best
        if len({directory.resolve() for directory in best}) > 1:
            raise UserError(f"The images of {annotations} could be in {best[0]} or {best[1]}. Choose with --images.")
        if best:
            return best[0]
    return images


def _matches_annotation_name(annotations: Path, directory_names: Sequence[str]) -> bool:
    stem = annotations.stem.lower()
    words = {*re.split(r"[^a-z0-9]+", stem), stem.removeprefix("instances_")}
    split = infer_split_from_file(annotations)
    return any(name.lower() in words or parse_directory_split(name) == split for name in directory_names)


def _walk_directories(root: Path, *, any_name: bool) -> Iterator[Path]:
    """Yield subdirectories breadth first: all of them with `any_name`, else those named for images or a split."""
    queue = [(root, 0)]
    for directory, depth in queue:
        if depth:
            yield directory
        is_within_limits = depth < _MAX_SEARCH_DEPTH and len(queue) < _MAX_SEARCHED_DIRECTORIES
        if is_within_limits and os.access(directory, os.R_OK | os.X_OK):
            with os.scandir(directory) as entries:
                names = sorted(entry.name for entry in entries if entry.is_dir() and not entry.name.startswith("."))
            if not any_name and not (depth and directory.name.lower() == "images"):
                names = [name for name in names if is_image_directory(name) or parse_directory_split(name)]
            queue += [(directory / name, depth + 1) for name in names[:_MAX_SEARCHED_DIRECTORIES]]


def select_splits(splits: Sequence[str], requested: Sequence[str], origin: Path) -> list[str]:
    """Return the `requested` splits of the dataset at `origin`, or by default all that are not training splits."""
    for split in requested:
        if split not in splits:
            raise UserError(f"{origin} has no split {split!r}. Choose from: {', '.join(splits)}.")
    evaluation_splits = [split for split in splits if split not in ("train", "restval")]
    return list(dict.fromkeys(requested)) or evaluation_splits or list(splits)
