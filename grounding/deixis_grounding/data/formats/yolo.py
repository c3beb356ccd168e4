"""YOLO: one text file of boxes or polygons for each image, with the class names in data.yaml or a list."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, cast

import yaml

from deixis_core.data.discovery import IMAGE_SUFFIXES
from deixis_core.data.images import Size
from deixis_core.data.splits import (
    parse_directory_split,
)
from deixis_core.errors import UserError
from deixis_core.serialization.files import read_numbered_lines, read_text
from deixis_grounding.data.config import LabelsConfig
from deixis_grounding.data.formats.directories import (
    contains_pattern,
    get_relative_name,
    list_files,
    list_label_directories,
    list_subdirectories,
)
from deixis_grounding.data.formats.fields import make_annotation, parse_class_name
from deixis_grounding.data.formats.parsing import read_rows
from deixis_grounding.data.formats.yolo_rows import convert_row, infer_row_format, parse_row
from deixis_grounding.data.formats.yolo_splits import assign_splits
from deixis_grounding.data.load_warnings import LoadWarnings
from deixis_grounding.data.orientation import read_label_frame_size
from deixis_grounding.data.records import Annotation, ImageRecord

_YAML_SUFFIXES = (".yaml", ".yml")
_NAME_LISTS = ("classes.txt", ".names", "_darknet.labels")
_LABEL_LINE = rb"\A\W{0,64}\d+([ \t]+[01]?[.,]\d+(e-\d+)?|[ \t]+[01]){4}(\s|\Z)"
_PROBED_FILE_COUNT = 20


def contains_yolo(path: Path) -> bool:
    if not path.is_dir():
        return path.suffix.lower() in _YAML_SUFFIXES
    directories = list_label_directories(path)
    # Class names in the root also cover directories of any name, such as `batch_a`.
    if list_files(path, *_NAME_LISTS, "data.yaml"):
        directories += [each for child in list_subdirectories(path) for each in list_label_directories(child)]
    for directory in directories:
        files = [file for file in list_files(directory, ".txt") if not file.name.lower().endswith(_NAME_LISTS)]
        if files and "labels" in (directory.name.lower(), directory.parent.name.lower()) and _find_names_file(path):
            return True
        if any(contains_pattern(file, _LABEL_LINE) for file in files[:: max(1, len(files) // _PROBED_FILE_COUNT)]):
            return True
    return False


def read_yolo(path: Path, images: Path | None, config: LabelsConfig, warnings: LoadWarnings) -> list[ImageRecord]:
    """Read the dataset at `path`, which is its root or its data.yaml."""
    path = Path(os.path.normpath(path.absolute()))
    root, names_file = (path, _find_names_file(path)) if path.is_dir() else (path.parent, path)
    settings = _read_settings(names_file) if names_file else {}
    splits = assign_splits(root, settings if names_file and names_file.parent == root else {}, warnings)
    groups = _pair_label_files(list(splits), warnings)
    names_files = _select_names_files(list(groups), root, names_file)

    def read_directory(pairs: dict[Path, Path | None], names_file: Path) -> list[ImageRecord]:
        names = _read_class_names(names_file)
        categories = tuple(filter(None, names.values()))
        rows = {
            image: [(f"{file}, line {number}", parse_row(line)) for number, line in read_numbered_lines(file)]
            if file
            else []
            for image, file in pairs.items()
        }
        row_format = config.yolo_rows or (
            "box" if "kpt_shape" in settings else infer_row_format([*chain(*rows.values())])
        )

        def read_row(row: list[float], origin: str, size: Size) -> Annotation | None:
            box, polygon, degrees = convert_row(row, row_format, size, origin)
            if (key := f"{row[0]:g}") not in names:
                raise UserError(f"{origin}: class {key} has no name in {names_file}, where the first is 0. Add it.")
            return make_annotation(names[key], box, polygon, origin, warnings, degrees)

        def read_image(image: Path, origin: str) -> ImageRecord:
            size, name = read_label_frame_size(image, config), get_relative_name(root, image)
            objects = read_rows(rows[image], partial(read_row, size=size), warnings)
            return ImageRecord(name, origin, size, image, objects=objects, categories=categories, split=splits[image])

        return read_rows(((str(file or image), image) for image, file in pairs.items()), read_image, warnings)

    records = [
        record for directory, pairs in groups.items() for record in read_directory(pairs, names_files[directory])
    ]
    return sorted(records, key=lambda record: record.file)


def _select_names_files(directories: list[Path], root: Path, default: Path | None) -> dict[Path, Path]:
    """Return the class list of each label directory: the nearest at or above it, or the dataset's `default`.

    LabelImg writes a list into each directory, in the order in which its classes were first used.
    """
    own_files = {}
    for directory in directories:
        ancestors = [each for each in (directory, *directory.parents) if each.is_relative_to(root) and each != root]
        if files := [file for each in ancestors for file in list_files(each, *_NAME_LISTS)]:
            own_files[directory] = files[0]
    if default is None and len(own_files) < len(directories):
        raise UserError(
            f"{root} holds YOLO labels, but no class names. Add data.yaml, or classes.txt with one per line."
        )
    orders = {tuple(_read_class_names(file).items()): file for file in own_files.values()}
    if default and default.suffix.lower() in _YAML_SUFFIXES and len(orders) == 1:
        # Lists that agree with each other may be older than the YAML, whose classes may have been renamed since.
        (order, file), names = orders.popitem(), _read_class_names(default)
        if any(names.get(key) != name and name in names.values() for key, name in order):
            raise UserError(f"{file} and {default} number the classes differently. Correct the one that is wrong.")
        own_files = {}
    return {directory: own_files.get(directory) or cast(Path, default) for directory in directories}


def _read_class_names(file: Path) -> dict[str, str | None]:
    names = _read_settings(file)["names"]
    numbered = names.items() if isinstance(names, dict) else enumerate(names)
    return {str(key): parse_class_name(name, f"{file}, class {key}") for key, name in numbered}


def _find_names_file(root: Path) -> Path | None:
    """Search below `root` and, if it is one split's directory, in its parent."""
    parents = [root.absolute().parent] if parse_directory_split(root.absolute().name) else []
    for directory in (*list_label_directories(root), *parents):
        yamls = [
            file for file in list_files(directory, *_YAML_SUFFIXES) if re.search(r"\bnames\W?\s*:", read_text(file))
        ]
        yamls = [file for file in yamls if file.stem == "data"] or yamls
        if len(yamls) > 1:
            raise UserError(f"{directory} has several datasets. Name one: {', '.join(f.name for f in yamls[:6])}.")
        if files := yamls or list_files(directory, *_NAME_LISTS):
            return files[0]
    return None


def _read_settings(file: Path) -> dict[str, Any]:
    if file.suffix.lower() not in _YAML_SUFFIXES:
        return {"names": [line for _, line in read_numbered_lines(file)]}
    try:
        # The base loader keeps every value as text, since a class may be called `no` or `007`.
        settings = yaml.load(read_text(file), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{file} is not YAML ({' '.join(str(error).split())[:150]}). Correct it.") from None
    names = settings.get("names") if isinstance(settings, dict) else None
    values = list(names.values()) if isinstance(names, dict) else names
    if not isinstance(values, list) or not all(isinstance(name, str) for name in values):
        raise UserError(f"{file} lists no class `names`. Give the data.yaml of a YOLO dataset.")
    return settings


def _pair_label_files(images: list[Path], warnings: LoadWarnings) -> dict[Path, dict[Path, Path | None]]:
    """Return, by label directory, each image's label file or None. A directory without any label file is skipped."""
    images_by_directory = defaultdict(list)
    for image in images:
        images_by_directory[image.parent].append(image)
    pairs: dict[Path, dict[Path, Path | None]] = defaultdict(dict)
    for directory, group in images_by_directory.items():
        for candidate in _iterate_label_directories(directory):
            files = {file.stem: file for file in list_files(candidate, ".txt")}
            if any(image.stem in files for image in group):
                pairs[candidate] |= {image: files.get(image.stem) for image in group}
                if candidate != directory:
                    stems = {"classes", *(image.stem for image in list_files(directory, *IMAGE_SUFFIXES))}
                    warnings.add_warning("label files without an image, skipped", len(files.keys() - stems))
                break
        else:
            warnings.add_warning("images in directories without labels, skipped", len(group))
    return pairs


def _iterate_label_directories(directory: Path) -> Iterator[Path]:
    """Yield the candidates for an image directory's labels: `labels` for `images`, itself, and `labels` nearby."""
    parts = directory.parts
    for index in [index for index, part in enumerate(parts) if part.lower() in ("images", "jpegimages")][-1:]:
        yield from (Path(*parts[:index], name, *parts[index + 1 :]) for name in ("labels", "Labels"))
    yield from (directory, directory / "labels")
    if directory.name.lower().startswith("im"):
        yield directory.parent / "labels"
