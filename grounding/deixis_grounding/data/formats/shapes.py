"""Turns the shapes of drawing tools (labelme, CVAT, Label Studio) into annotations."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from pycocotools import mask as coco

from deixis_core.data.images import MAX_PIXELS, Size
from deixis_grounding.data import masks
from deixis_grounding.data.formats.fields import make_annotation, parse_mask, rotate_points
from deixis_grounding.data.formats.parsing import read_rows
from deixis_grounding.data.load_warnings import LoadWarnings
from deixis_grounding.data.records import Annotation, Box
from deixis_grounding.expressions.attributes import parse_attributes

NO_AREA_WARNING = "points, lines and other shapes without an area, skipped"
_ELLIPSE_POINT_COUNT = 32


class DrawnShape(NamedTuple):
    category: str | None
    origin: str
    box: Box | None = None
    mask: Any = None
    """One flat polygon, or RLE."""
    degrees: float = 0
    group: Any = None
    """Masks of one category and group are the parts of one object."""
    attributes: Any = None


def convert_shapes(shapes: Sequence[DrawnShape], size: Size | None, warnings: LoadWarnings) -> list[Annotation]:
    """Return one annotation for each object. A box that is grouped with a mask of its class is the same object."""
    mask_groups = {(shape.category, shape.group) for shape in shapes if shape.mask and shape.group is not None}
    objects = defaultdict(list)
    for index, shape in enumerate(shapes):
        objects[key if (key := (shape.category, shape.group)) in mask_groups else index].append(shape)

    def convert_object(parts: list[DrawnShape], origin: str) -> Annotation | None:
        first = parts[0]
        outlines: Any = [part.mask for part in parts if part.mask]
        if size and any(isinstance(outline, dict) for outline in outlines):
            rle = coco.merge([masks.to_rle(parse_mask(outline, origin) or [[]], size, origin) for outline in outlines])
            outlines = {"size": rle["size"], "counts": rle["counts"].decode()}
        box = None if outlines else first.box
        if annotation := make_annotation(first.category, box, outlines, origin, warnings, first.degrees):
            annotation.attributes = parse_attributes(first.attributes)
        return annotation

    return read_rows(((parts[0].origin, parts) for parts in objects.values()), convert_object, warnings)


def make_ellipse(x: float, y: float, radius_x: float, radius_y: float, degrees: float = 0) -> list[float]:
    """Return the flat polygon of an ellipse centered at (x, y) and rotated clockwise by `degrees`."""
    angles = (math.tau * index / _ELLIPSE_POINT_COUNT for index in range(_ELLIPSE_POINT_COUNT))
    points = [value for angle in angles for value in (x + radius_x * math.cos(angle), y + radius_y * math.sin(angle))]
    return rotate_points(points, degrees, (x, y))


def encode_cropped_mask(crop: np.ndarray, left: int, top: int, size: Size | None) -> masks.Rle:
    """Return the RLE of a boolean `crop` whose corner is at (left, top) in an image of `size`."""
    if size is None or math.prod(size) > MAX_PIXELS:
        raise ValueError(f"a mask needs the image's width and height, with at most {MAX_PIXELS:,} pixels")
    canvas = Image.new("1", size)
    canvas.paste(Image.fromarray(crop), (left, top))
    return masks.encode_mask(np.asarray(canvas.convert("L")) > 0)
