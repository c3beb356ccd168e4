"""Open Images: CSV files of normalized boxes, of class names and, optionally, of verified image-level labels."""

import csv
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path

from deixis_core.data.discovery import IMAGE_SUFFIXES, find_files
from deixis_core.data.images import Size
from deixis_core.data.splits import UNSPLIT, infer_split_from_file, is_label_directory, parse_directory_split
from deixis_core.errors import UserError
from deixis_core.serialization.files import read_numbered_lines
from deixis_grounding.data.config import LabelsConfig
from deixis_grounding.data.formats.directories import get_relative_name, iterate_label_files, list_files
from deixis_grounding.data.formats.fields import make_annotation, parse_box, parse_class_name
from deixis_grounding.data.formats.parsing import read_rows
from deixis_grounding.data.load_warnings import LoadWarnings
from deixis_grounding.data.orientation import read_label_frame_size
from deixis_grounding.data.records import Annotation, ImageRecord

_BOX_HEADER = rb"(?i)\A(?:[^\n]*\n){0,8}?(?=[^\n]*ImageID)(?=[^\n]*LabelName)[^\n]*XMin"
_CLASS_FILE = re.compile(r"class(es|-descriptions)", re.IGNORECASE)
_IMAGE_LABEL_FILE = re.compile(r"classifications|human-imagelabels", re.IGNORECASE)
# The classes of Open Images itself are Knowledge Graph ids.
_ID_PREFIXES = ("/m/", "/g/")


def contains_open_images(path: Path) -> bool:
    return any(iterate_label_files(path, ".csv", _BOX_HEADER, probe_all=True))


def read_open_images(
    path: Path, images: Path | None, config: LabelsConfig, warnings: LoadWarnings
) -> list[ImageRecord]:
    """Read the box file at `path`, or all in the dataset there, for the images that are on disk.

    Open Images is federated, so a class is absent only where an image-level label says so. A dataset in this format
    whose labels are plain names is read as exhaustive.
    """
    path = path.absolute()
    files = list(iterate_label_files(path, ".csv", _BOX_HEADER, probe_all=True))
    if len({infer_split_from_file(file) for file in files}) < len(files):
        raise UserError(f"{path} holds several annotation files. Name one: {', '.join(map(str, files[:6]))}.")
    return [record for file in files for record in _read_file(file, path, images, config, warnings)]


def _read_file(
    file: Path, path: Path, images: Path | None, config: LabelsConfig, warnings: LoadWarnings
) -> list[ImageRecord]:
    home, split = (
        file.parent.parent if is_label_directory(file.parent.name) else file.parent,
        infer_split_from_file(file),
    )
    side_files = [each for name in (file.parent, home, home / "metadata") for each in list_files(name, ".csv")]
    class_files = [each for each in side_files if _CLASS_FILE.search(each.name)]
    names = {row[0]: row[1] for each in class_files for _, row in _read_csv(each) if len(row) > 1}
    # Of two images with one stem, the one in this split's directory comes last and wins.
    candidates = find_files(images or home, IMAGE_SUFFIXES)
    paths = {
        image.stem: image
        for image in sorted(candidates, key=lambda p: split in map(parse_directory_split, p.parts[-3:]))
    }
    boxes, absent_labels, skipped_ids = defaultdict(list), defaultdict(list), set()
    for origin, row in _read_table(file):
        if (stem := _get_stem(row.get("imageid", ""))) in paths:
            boxes[stem].append((origin, row))
        else:
            skipped_ids.add(stem)
    if skipped_ids and not boxes:
        raise UserError(f"No image of {file} is in {images or home}. Give the image directory with --images.")
    warnings.add_warning("listed images that are not on disk, skipped", len(skipped_ids))
    for each in dict.fromkeys(side_files):
        if _IMAGE_LABEL_FILE.search(each.name) and infer_split_from_file(each) in (split, UNSPLIT):
            for _, row in _read_table(each):
                if (
                    row.get("confidence") in ("0", "0.0")
                    and row.get("imageid") in boxes
                    and row.get("labelname") in names
                ):
                    absent_labels[row["imageid"]].append(names[row["labelname"]])
    labels = dict.fromkeys(row.get("labelname", "") for rows in boxes.values() for _, row in rows)
    if unnamed := [label for label in labels if label.startswith(_ID_PREFIXES) and label not in names]:
        raise UserError(f"{file}: class {unnamed[0]} has no name. Put class-descriptions-boxable.csv next to it.")
    is_federated = any(label.startswith(_ID_PREFIXES) for label in labels)
    all_classes = _parse_names([*names.values(), *(names.get(label, label) for label in labels)], str(file))

    def read_box(row: dict[str, str], origin: str, size: Size) -> Annotation | None:
        values = [row[key].replace(",", ".") for key in ("xmin", "ymin", "xmax", "ymax")]
        x1, y1, x2, y2 = box = parse_box(values, origin, "XMin, XMax, YMin and YMax")
        if max(box) > 2:
            raise UserError(
                f"{origin}: the coordinates of Open Images are fractions of the image size. Divide them by it."
            )
        category = parse_class_name(names.get(row["labelname"], row["labelname"]), origin)
        box = x1 * size[0], y1 * size[1], x2 * size[0], y2 * size[1]
        if annotation := make_annotation(category, box, None, origin, warnings):
            annotation.is_crowd = row.get("isgroupof", "").lower() in ("1", "1.0", "true")
        return annotation

    def read_image(stem: str, origin: str) -> ImageRecord:
        size = read_label_frame_size(paths[stem], config)
        objects = read_rows(boxes[stem], partial(read_box, size=size), warnings)
        checked = tuple(each.category for each in objects) + _parse_names(absent_labels[stem], origin)
        name = get_relative_name(images or (path if path.is_dir() else home), paths[stem])
        categories = checked if is_federated else all_classes
        return ImageRecord(name, origin, size, paths[stem], objects=objects, categories=categories, split=split)

    return read_rows(((f"{file}, image {stem}", stem) for stem in boxes), read_image, warnings)


def _get_stem(image_id: str) -> str:
    return image_id.rpartition(".")[0] if image_id.lower().endswith(IMAGE_SUFFIXES) else image_id


def _parse_names(names: list[str], origin: str) -> tuple[str, ...]:
    return tuple(filter(None, (parse_class_name(name, origin) for name in names)))


def _read_csv(file: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the cells of each row that has any. The first lines decide the delimiter."""
    lines = read_numbered_lines(file)
    head = list(islice(lines, 10))
    delimiter = max(",;\t", key="".join(line for _, line in head).count)
    for number, line in chain(head, lines):
        cells = (
            next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            if '"' in line
            else line.split(delimiter)
        )
        if any(cells := [cell.strip() for cell in cells]):
            yield number, cells


def _read_table(file: Path) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield the origin of each row, and its cells by lowercased column name."""
    rows = _read_csv(file)
    # A spreadsheet may put a title above the header.
    headers = ([name.lower() for name in cells] for _, cells in rows)
    header, prefix = next((names for names in headers if "imageid" in names), []), f"{file}, line"
    return ((f"{prefix} {number}", dict(zip(header, cells))) for number, cells in rows)
