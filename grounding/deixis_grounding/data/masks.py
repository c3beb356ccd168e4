"""COCO masks. Polygons and uncompressed RLE are converted to compressed RLE for all computations."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from pycocotools import mask as coco

from deixis_core.data.images import MAX_PIXELS, Size
from deixis_core.errors import UserError
from deixis_grounding.data.records import Box, Segmentation

Rle = dict[str, Any]
# A polygon of two points has no area, and pycocotools would read it as a box.
_MIN_POLYGON_LENGTH = 6


def to_rle(mask: Segmentation, size: Size, origin: str) -> Rle:
    """Return `mask` as compressed RLE for an image of `size`, with the union of overlapping polygons."""
    width, height = size
    if not validate_mask(mask, size, origin):
        return encode_mask(np.zeros((height, width), bool))
    if isinstance(mask, dict):
        return coco.frPyObjects(mask, height, width) if isinstance(mask["counts"], list) else mask
    polygons = [list(polygon) for polygon in _list_polygons(mask) if len(polygon) >= _MIN_POLYGON_LENGTH]
    return coco.merge(coco.frPyObjects(polygons, height, width))


def validate_mask(mask: Segmentation, size: Size, origin: str) -> bool:
    """Raise a UserError unless `mask` fits an image of `size`, as pycocotools checks nothing. Return False if empty."""
    try:
        if isinstance(mask, dict):
            return bool(_read_run_lengths(mask, size)[1::2].any())
        polygons = _list_polygons(mask)
        for polygon in filter(None, polygons):
            # pycocotools allocates memory for each pixel of the outline, which the norm bounds. NaN also fails.
            if len(polygon) % 2 or not math.hypot(*polygon) <= 2 * max(size) * math.sqrt(len(polygon)):
                raise ValueError("a polygon is a flat list of x, y pairs inside the image")
        return any(len(polygon) >= _MIN_POLYGON_LENGTH for polygon in polygons)
    except (KeyError, TypeError, ValueError, IndexError, OverflowError, AttributeError) as error:
        raise UserError(f"{origin}: the mask is neither COCO polygons nor RLE of this image ({error}).") from None


def compute_rle_box(rle: Rle, origin: str) -> Box:
    x, y, width, height = coco.toBbox(to_rle(rle, get_rle_size(rle) or (1, 1), origin)).tolist()
    return x, y, x + width, y + height


def get_rle_size(mask: Segmentation | None) -> Size | None:
    """Return the width and height that an RLE mask states, or None for any other value."""
    match mask:
        case {"size": [int(height), int(width)]} if height > 0 and 0 < height * width <= MAX_PIXELS:
            return width, height
    return None


def encode_mask(mask: np.ndarray) -> Rle:
    """Encode a boolean array of shape (height, width) as JSON-compatible compressed RLE."""
    rle = coco.encode(np.asfortranarray(mask).view(np.uint8))
    return {"size": rle["size"], "counts": rle["counts"].decode()}


def decode_mask(rle: Rle) -> np.ndarray:
    """Decode compressed RLE into a boolean array of shape (height, width)."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return coco.decode(rle).view(bool)


def compute_overlap(first: Sequence[Rle], second: Sequence[Rle]) -> tuple[int, int]:
    """Return the pixel counts of the intersection and the union of two sets of masks, without decoding them."""
    unions = [coco.merge(list(masks)) for masks in (first, second) if masks]
    intersection = int(coco.area(coco.merge(unions, intersect=True))) if len(unions) == 2 else 0
    return intersection, sum(int(coco.area(union)) for union in unions) - intersection


def _list_polygons(mask: Any) -> list[Sequence[float]]:
    return [mask] if isinstance(mask[0], int | float) else mask


def _read_run_lengths(rle: Rle, size: Size) -> np.ndarray:
    width, height = size
    if get_rle_size(rle) != size:
        raise ValueError(f"its size is {rle['size']}, and the image's is [{height}, {width}]")
    counts = rle["counts"]
    runs = np.asarray(counts, dtype=np.int64) if isinstance(counts, list) else _decompress_counts(counts)
    if runs.min() < 0 or runs.sum() != width * height:
        raise ValueError("its run lengths do not add up to its size")
    return runs


def _decompress_counts(counts: str | bytes) -> np.ndarray:
    """Each character holds five bits and a continuation bit. From the fourth, a run is relative to run i - 2."""
    codes = np.frombuffer(counts.encode() if isinstance(counts, str) else counts, np.uint8).astype(np.int64) - 48
    ends = np.flatnonzero(codes & 32 == 0)
    starts = np.concatenate([[0], ends[:-1] + 1])
    digits = ends - starts + 1
    if codes.min() < 0 or codes.max() > 63 or ends[-1] != len(codes) - 1 or digits.max() > 6:
        raise ValueError("its counts are corrupt")
    runs = np.add.reduceat((codes & 31) << 5 * (np.arange(len(codes)) - np.repeat(starts, digits)), starts)
    runs -= (codes[ends] & 16 != 0) << 5 * digits
    runs[1::2], runs[2::2] = runs[1::2].cumsum(), runs[2::2].cumsum()
    return runs
