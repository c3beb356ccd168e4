"""labelme: one JSON file for each image, usually next to it."""

import base64
import math
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from deixis_core.data.discovery import IMAGE_SUFFIXES, get_file_name, join_path
from deixis_core.data.images import ImageBytes, Size, load_image
from deixis_core.data.splits import infer_split_from_subdirectory
from deixis_core.serialization.files import read_json
from deixis_grounding.data.config import LabelsConfig
from deixis_grounding.data.formats.directories import get_relative_name, iterate_label_files
from deixis_grounding.data.formats.fields import XYXY, compute_polygon_box, parse_box, parse_class_name, parse_size
from deixis_grounding.data.formats.parsing import number_rows, read_rows
from deixis_grounding.data.formats.shapes import (
    NO_AREA_WARNING,
    DrawnShape,
    convert_shapes,
    encode_cropped_mask,
    make_ellipse,
)
from deixis_grounding.data.image_paths import extract_embedded_image
from deixis_grounding.data.load_warnings import LoadWarnings
from deixis_grounding.data.records import ImageRecord

_MARKER = rb'"imagePath"\s*:'


def contains_labelme(path: Path) -> bool:
    return any(iterate_label_files(path, ".json", _MARKER))


def read_labelme(path: Path, images: Path | None, config: LabelsConfig, warnings: LoadWarnings) -> list[ImageRecord]:
    """Read the JSON file at `path`, or all in the dataset there. An image without a file is not labeled yet."""
    path = path.absolute()
    root = path if path.is_dir() else path.parent

    def read_file(file: Path, origin: str) -> ImageRecord | None:
        content = read_json(file)
        if "imagePath" not in content and "shapes" not in content:
            warnings.add_warning("JSON files of another kind, skipped")
            return None
        size = parse_size(content.get("imageWidth"), content.get("imageHeight"), origin)
        rows = number_rows(f"{file}, shape", content["shapes"])
        objects = convert_shapes(
            read_rows(rows, partial(_read_shape, size=size, warnings=warnings), warnings), size, warnings
        )
        image = _find_image(file, content["imagePath"])
        name = get_relative_name(root, image) if image else content["imagePath"]
        if image is None and content.get("imageData"):
            image = extract_embedded_image(name, base64.b64decode(content["imageData"]))
        split = infer_split_from_subdirectory(root, file.parent)
        return ImageRecord(name, origin, size, image, objects=objects, split=split)

    return read_rows(((str(file), file) for file in iterate_label_files(path, ".json", _MARKER)), read_file, warnings)


def _find_image(file: Path, stated_path: str) -> Path | None:
    """Prefer an image with the JSON file's stem, because `imagePath` is stale once both files have been renamed."""
    stated = [join_path(file.parent, stated_path), file.parent / get_file_name(stated_path)]
    renamed = [file.with_suffix(each) for suffix in IMAGE_SUFFIXES for each in (suffix, suffix.upper())]
    return next(
        (each for each in (stated + renamed if stated[1].stem == file.stem else renamed + stated) if each.is_file()),
        None,
    )


def _read_shape(shape: Any, origin: str, size: Size | None, warnings: LoadWarnings) -> DrawnShape | None:
    result = DrawnShape(parse_class_name(shape["label"], origin), origin, group=shape.get("group_id"))
    points = [float(value) for x, y in shape["points"] for value in (x, y)]
    match shape_type := (shape.get("shape_type") or "polygon").strip().lower():
        case "rectangle" | "oriented_rectangle" | "rotation":
            return result._replace(box=parse_box(compute_polygon_box([points]), origin, XYXY))
        case "polygon":
            return result._replace(mask=points)
        case "circle":
            radius = math.dist(points[:2], points[2:])
            return result._replace(mask=make_ellipse(points[0], points[1], radius, radius))
        case "mask":
            crop = np.asarray(load_image(ImageBytes(origin, base64.b64decode(shape["mask"])))).any(axis=2)
            return result._replace(mask=encode_cropped_mask(crop, int(points[0]), int(points[1]), size))
        case "point" | "points" | "line" | "linestrip":
            warnings.add_warning(NO_AREA_WARNING)
            return None
    raise ValueError(f"unknown shape_type {shape_type!r}")
