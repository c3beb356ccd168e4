"""CVAT for images 1.1: one XML file for all images of a task or project."""

import math
from functools import partial
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from deixis_core.data.discovery import locate_files
from deixis_core.data.images import MAX_PIXELS, Size
from deixis_core.data.splits import infer_split_from_file, parse_directory_split
from deixis_core.errors import UserError
from deixis_grounding.data.config import LabelsConfig
from deixis_grounding.data.formats.directories import get_relative_name, iterate_label_files
from deixis_grounding.data.formats.fields import parse_box, parse_class_name, parse_size
from deixis_grounding.data.formats.parsing import number_rows, read_rows, read_xml
from deixis_grounding.data.formats.shapes import (
    NO_AREA_WARNING,
    DrawnShape,
    convert_shapes,
    encode_cropped_mask,
    make_ellipse,
)
from deixis_grounding.data.load_warnings import LoadWarnings
from deixis_grounding.data.records import ImageRecord

_MARKER = rb"<annotations[\s>]"


def contains_cvat(path: Path) -> bool:
    return any(iterate_label_files(path, ".xml", _MARKER))


def read_cvat(path: Path, images: Path | None, config: LabelsConfig, warnings: LoadWarnings) -> list[ImageRecord]:
    """Read the XML file at `path`, or one file for each split in the dataset there."""
    files = list(iterate_label_files(path, ".xml", _MARKER))
    if len({infer_split_from_file(file) for file in files}) < len(files):
        raise UserError(f"{path} holds several annotation files. Name one: {', '.join(map(str, files[:6]))}.")
    root = path if path.is_dir() else path.parent
    return [record for file in files for record in _read_file(file, root, images, warnings)]


def _read_file(file: Path, root: Path, images: Path | None, warnings: LoadWarnings) -> list[ImageRecord]:
    content = read_xml(file)
    if content.find("track") is not None:
        raise UserError(f'{file} holds video tracks. Export the task as "CVAT for images 1.1".')
    # Tags and skeleton points are labels too, but they are never objects.
    labels = [each for each in content.findall("meta//labels/label") if each.find("parent") is None]
    labels = [each for each in labels if each.findtext("type") not in ("tag", "points", "polyline", "skeleton")]
    categories = tuple(filter(None, (parse_class_name(each.findtext("name"), str(file)) for each in labels)))

    def read_image(element: Element, origin: str) -> ImageRecord:
        name, subset = element.attrib["name"], element.get("subset", "")
        size = parse_size(element.get("width"), element.get("height"), origin)
        rows = number_rows(f"{origin}, shape", (each for each in element if each.tag != "tag"))
        shapes = read_rows(rows, partial(_read_shape, size=size, warnings=warnings), warnings)
        # A project export has a directory for each subset, and the same names may occur in several.
        if subset and ((images or file.parent / "images") / subset / name).is_file():
            name = f"{subset}/{name}"
        split = parse_directory_split(subset) or infer_split_from_file(file)
        objects = convert_shapes(shapes, size, warnings)
        return ImageRecord(name, origin, size, objects=objects, categories=categories, split=split)

    rows = ((f"{file}, image {each.get('id')}", each) for each in content.findall("image"))
    records = read_rows(rows, read_image, warnings)
    paths = locate_files([record.name for record in records], file, images) if records else {}
    for record in records:
        record.path = paths.get(record.name)
        if record.path and file.parent != root:
            record.name = get_relative_name(root, record.path)
    return records


def _read_shape(element: Element, origin: str, size: Size | None, warnings: LoadWarnings) -> DrawnShape | None:
    values, degrees = element.attrib, float(element.get("rotation") or 0)
    attributes = {each.get("name"): each.text for each in element.findall("attribute")}
    group = None if values.get("group_id", "0") == "0" else values["group_id"]
    shape = DrawnShape(parse_class_name(values["label"], origin), origin, group=group, attributes=attributes)
    match element.tag:
        case "box":
            box = parse_box([values[key] for key in ("xtl", "ytl", "xbr", "ybr")], origin, "xtl, ytl, xbr and ybr")
            return shape._replace(box=box, degrees=degrees)
        case "polygon":
            return shape._replace(mask=[float(value) for value in values["points"].replace(";", ",").split(",")])
        case "ellipse":
            x, y, radius_x, radius_y = (float(values[key]) for key in ("cx", "cy", "rx", "ry"))
            return shape._replace(mask=make_ellipse(x, y, radius_x, radius_y, degrees))
        case "mask":
            # The runs are row-major within the mask's own box, and start with the background.
            left, top, *sides = (int(values[key]) for key in ("left", "top", "height", "width"))
            runs = [int(value) for value in values["rle"].split(",")]
            if not sum(runs) == math.prod(sides) <= MAX_PIXELS:
                raise ValueError("its `rle` does not add up to its width and height")
            crop = np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(sides)
            return shape._replace(mask=encode_cropped_mask(crop, left, top, size))
    warnings.add_warning(NO_AREA_WARNING)
    return None
