"""Converts boxes, masks, sizes and class names, as labeling tools write them, into record fields."""

import math
import re
from array import array
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any

from deixis_core.data.images import Size
from deixis_core.data.splits import normalize_split_name
from deixis_core.errors import UserError
from deixis_grounding.data.load_warnings import LoadWarnings
from deixis_grounding.data.masks import compute_rle_box
from deixis_grounding.data.records import Annotation, Box, Expression, ImageRecord, Segmentation, Style, Target
from deixis_vlm.config import validate_text

XYWH, XYXY = "[x, y, width, height]", "[x1, y1, x2, y2]"
_MAX_COORDINATE = 1e9
_PLACEHOLDER_CLASS = re.compile(r"_+(background|ignore)_*|n/a|", re.IGNORECASE)
# The cache makes all expressions of a split share one string.
_normalize_split_name = lru_cache(64)(normalize_split_name)


def parse_box(box: Any, origin: str, box_format: str) -> Box:
    """Return the four finite numbers of `box`, unconverted. `box_format` describes them in the error message."""
    try:
        a, b, c, d = box if isinstance(box, (list, tuple)) else ()
        a, b, c, d = float(a), float(b), float(c), float(d)
    except (TypeError, ValueError, OverflowError):
        a = b = c = d = math.nan
    if not abs(a) + abs(b) + abs(c) + abs(d) < _MAX_COORDINATE:
        raise UserError(f"{origin}: a box is four numbers, {box_format}, not {box!r:.60}.")
    return a, b, c, d


def make_target(box: Any, mask: Any, origin: str, box_format: str = XYXY) -> Target:
    """Return an expression's target. Reversed corners are an error, as they indicate the other `box_format`."""
    x1, y1, x2, y2 = numbers = parse_box(box, origin, box_format)
    if box_format == XYWH:
        x2, y2 = x1 + x2, y1 + y2
    if x2 <= x1 or y2 <= y1:
        raise UserError(f"{origin}: the box {list(box)} has no area. Write it as {box_format}.")
    if max(numbers) <= 1:
        raise UserError(f"{origin}: the box {list(box)} looks like fractions of the image size. Write it in pixels.")
    return Target((x1, y1, x2, y2), parse_mask(mask, origin), origin)


def make_annotation(
    category: str | None, box: Box | None, mask: Any, origin: str, warnings: LoadWarnings, degrees: float = 0
) -> Annotation | None:
    """Return a repaired detection label, or None after counting it as skipped in `warnings`.

    Args:
        category: The result of `parse_class_name`.
        box: Two opposite corners in pixels, or None for the bounding box of `mask`.
        mask: Any form that `parse_mask` accepts.
        degrees: The rotation of `box` about its center.
    """
    if category is None:
        warnings.add_warning("objects of a placeholder class, skipped")
        return None
    segmentation: Any = parse_mask(mask, origin) if mask else None
    if box is None and segmentation is None:
        warnings.add_warning("annotations with neither box nor mask, skipped")
        return None
    if box is None:
        is_rle = isinstance(segmentation, dict)
        box = compute_rle_box(segmentation, origin) if is_rle else compute_polygon_box(segmentation)
    x1, y1, x2, y2 = box
    if x2 < x1 or y2 < y1:
        warnings.add_warning("boxes of negative size, flipped")
        x1, y1, x2, y2 = min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2)
    if x1 == x2 or y1 == y2:
        warnings.add_warning("boxes with no area, skipped")
        return None
    if mask and segmentation is None:
        warnings.add_warning("empty masks, dropped")
    # A box that comes with a mask already encloses the rotated object.
    if degrees % 180 and segmentation is None:
        warnings.add_warning("rotated boxes, replaced by the enclosing upright box")
        corners = rotate_points([x1, y1, x2, y1, x2, y2, x1, y2], degrees, ((x1 + x2) / 2, (y1 + y2) / 2))
        x1, y1, x2, y2 = compute_polygon_box([corners])
    return Annotation(Target((x1, y1, x2, y2), segmentation, origin), category)


def rotate_points(points: Sequence[float], degrees: float, center: tuple[float, float]) -> list[float]:
    """Rotate flat x, y pairs clockwise, as seen in the image, about `center`."""
    rotation, pivot = complex(math.cos(math.radians(degrees)), math.sin(math.radians(degrees))), complex(*center)
    rotated = ((complex(x, y) - pivot) * rotation + pivot for x, y in zip(points[::2], points[1::2]))
    return [value for point in rotated for value in (point.real, point.imag)]


def parse_mask(mask: Any, origin: str) -> Segmentation | None:
    """Return RLE unchanged, or the polygons that have an area. A polygon is flat or a list of points."""
    if not mask or isinstance(mask, dict):
        return mask or None
    try:
        if not isinstance(mask, list):
            raise TypeError
        is_single = not isinstance(mask[0], list) or all(len(p) == 2 and not isinstance(p[0], list) for p in mask)
        polygons = [_pack_polygon(polygon) for polygon in ([mask] if is_single else mask)]
    except (TypeError, ValueError, OverflowError):
        raise UserError(f"{origin}: a mask is a list of COCO polygons or an RLE object, not {mask!r:.60}.") from None
    return [polygon for polygon in polygons if _has_area(polygon)] or None


def _pack_polygon(polygon: Any) -> Sequence[float]:
    # An array takes a quarter of the memory of a list of floats, and polygons are most of a COCO file.
    if polygon and isinstance(polygon[0], list):
        polygon = [value for x, y in polygon for value in (x, y)]
    if len(polygon) % 2 and len(polygon) > 5:
        raise ValueError
    return array("d", list(map(float, polygon)))


def _has_area(polygon: Sequence[float]) -> bool:
    for index in range(2, len(polygon) - 3, 2):
        x1, y1 = polygon[index] - polygon[0], polygon[index + 1] - polygon[1]
        x2, y2 = polygon[index + 2] - polygon[0], polygon[index + 3] - polygon[1]
        if x1 * y2 != x2 * y1:
            return True
    return False


def compute_polygon_box(polygons: Sequence[Sequence[float]]) -> Box:
    xs, ys = ([value for polygon in polygons for value in polygon[axis::2]] for axis in (0, 1))
    return min(xs), min(ys), max(xs), max(ys)


def parse_size(width: Any, height: Any, origin: str) -> Size | None:
    """Return the annotated image size, or None where a tool wrote zeros or nothing."""
    try:
        sides = float(width or 0), float(height or 0)
    except (TypeError, ValueError, OverflowError):
        sides = math.nan, math.nan
    if sides == (0, 0):
        return None
    if not all(0 < side < 1e6 and side.is_integer() for side in sides):
        raise UserError(f"{origin}: width and height must be whole numbers of pixels, not {width!r} and {height!r}.")
    return int(sides[0]), int(sides[1])


def make_expression(
    text: Any, targets: Sequence[Target], split: Any, origin: str, style: Style | None = None, kind: Any = None
) -> Expression:
    if not isinstance(split, str) or not split.strip():
        raise UserError(f"{origin}: the split must be a name such as train or val, not {split!r}.")
    kind = kind if isinstance(kind, str) else None
    return Expression(validate_text(text, origin), tuple(targets), _normalize_split_name(split), kind, origin, style)


def infer_style(dataset_name: Any) -> Style | None:
    """Return "referring" for a name of the RefCOCO family, whose "red shirt" means the wearer, and else None."""
    return "referring" if "refcoco" in str(dataset_name).lower() else None


def group_phrases(phrases: Iterable[tuple[Any, Target]], split: str, origin: str) -> list[Expression]:
    """Return one expression for each distinct phrase, with the targets of all its occurrences."""
    targets_by_text: dict[str, list[Target]] = {}
    for phrase, target in phrases:
        targets_by_text.setdefault(validate_text(phrase, target.origin), []).append(target)
    return [make_expression(text, targets, split, origin) for text, targets in targets_by_text.items()]


def parse_class_name(name: Any, origin: str) -> str | None:
    """Return `name` with spaces for underscores, or None for a placeholder such as `_background_`."""
    if type(name) in (int, float):
        name = str(name)
    if isinstance(name, str):
        if _PLACEHOLDER_CLASS.fullmatch(name.strip()):
            return None
        name = name.replace("_", " ")
    return validate_text(name, origin)


def unify_categories(records: Sequence[ImageRecord], *, is_federated: bool) -> None:
    """Respell classes that differ only in case as the first of them, in place.

    Unless the dataset `is_federated`, every record with objects also receives the union of all class lists.
    """
    records = [record for record in records if record.objects is not None]
    class_lists = {id(record.categories): record.categories for record in records}.values()
    names = dict.fromkeys(chain(*class_lists, (each.category for record in records for each in record.objects or ())))
    spellings = map_spellings(names)
    categories = tuple(dict.fromkeys(spellings.values()))
    for record in records:
        record.categories = (
            tuple(dict.fromkeys(spellings[n] for n in record.categories)) if is_federated else categories
        )
        if len(categories) < len(names):
            record.not_exhaustive_categories = frozenset(spellings[name] for name in record.not_exhaustive_categories)
            for annotation in record.objects or ():
                annotation.category = spellings[annotation.category]


def map_spellings(names: Iterable[str]) -> dict[str, str]:
    """Map each name to the first name that equals it without regard to case."""
    first: dict[str, str] = {}
    return {name: first.setdefault(name.casefold(), name) for name in names}
