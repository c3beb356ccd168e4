"""The rows of YOLO label files, whose columns after the box mean different things in different tools."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from deixis_core.data.images import Size
from deixis_core.errors import UserError
from deixis_grounding.data.records import Box

RowFormat = Literal["box", "polygon", "degrees", "radians"]

# A normalized box may overhang its image, but not by the image's own size.
_MAX_COORDINATE = 2
_MARGIN = 0.02


def parse_row(line: str) -> list[float]:
    """Return the class number and the values after it, or nothing if the line is not numbers."""
    try:
        return [float(word) for word in line.replace(",", ".").split()]
    except ValueError:
        return []


def infer_row_format(rows: Sequence[tuple[str, list[float]]]) -> RowFormat:
    """Infer the format of a directory's rows, given with their origins. Raise a UserError if it is ambiguous.

    One long row could be a polygon or a box with further columns, so all rows must agree on the latter.
    """
    for origin, row in rows:
        if len(row) == 6 and _is_box(row[1:5]) and not 0 <= row[5] <= 1:
            raise UserError(
                f"{origin}: the sixth column, {row[5]:g}, is not a confidence. If it is an angle, set "
                "labels.yolo_rows=degrees or labels.yolo_rows=radians. If it is a track id, set labels.yolo_rows=box."
            )
    long_rows = [row[1:] for _, row in rows if len(row) > 6]
    if not long_rows or not all(_is_box(values[:4]) for values in long_rows):
        return "polygon"
    extras = [values[4:] for values in long_rows]
    are_tracks = all(len(extra) == 2 and extra[1].is_integer() for extra in extras)
    are_keypoints = all(len(extra) % 3 == 0 and set(extra[2::3]) <= {0, 1, 2} for extra in extras)
    # No polygon has an odd number of values, or a coordinate of 2.
    if (are_tracks or are_keypoints) and any(len(extra) % 2 or max(extra) >= 2 for extra in extras):
        return "box"
    if are_tracks or are_keypoints or any(_have_keypoints_in_boxes(long_rows, stride) for stride in (2, 3)):
        origin = next(origin for origin, row in rows if len(row) > 6)
        raise UserError(
            f"{origin}: the rows could be polygons, or boxes followed by keypoints or by a confidence and a track id. "
            "Set labels.yolo_rows=box or labels.yolo_rows=polygon, or add kpt_shape to data.yaml."
        )
    return "polygon"


def convert_row(
    row: list[float], row_format: RowFormat, size: Size, origin: str
) -> tuple[Box | None, list[float] | None, float]:
    """Return a row's box or polygon in pixels, and the box's rotation in degrees."""
    values = row[1:]
    is_polygon = row_format == "polygon" and len(values) > 5
    if len(values) < 4 or (is_polygon and len(values) % 2):
        raise UserError(f"{origin}: write a class number, then x, y, width and height, or a polygon's points.")
    coordinates = values if is_polygon else values[:4]
    if not all(abs(value) <= _MAX_COORDINATE for value in coordinates):
        raise UserError(f"{origin}: YOLO's coordinates are fractions of the image size. Divide them by it.")
    pixels = [value * size[index % 2] for index, value in enumerate(coordinates)]
    if is_polygon:
        return None, pixels, 0
    x, y, width, height = pixels
    angle = values[4] if len(values) > 4 and row_format in ("degrees", "radians") else 0
    degrees = math.degrees(angle) if row_format == "radians" else angle
    if not math.isfinite(degrees):
        raise UserError(f"{origin}: the angle must be a finite number, not {angle}.")
    return (x - width / 2, y - height / 2, x + width / 2, y + height / 2), None, degrees


def _is_box(values: Sequence[float]) -> bool:
    return all(0 <= value <= 1 + _MARGIN for value in values) and min(values[2:]) > 0


def _have_keypoints_in_boxes(rows: Sequence[Sequence[float]], stride: int) -> bool:
    """Return whether the rows look like boxes with equally many keypoints of `stride` values each."""
    if len({len(values) for values in rows}) > 1 or (len(rows[0]) - 4) % stride:
        return False
    values = np.array(rows)
    centers, half_sizes = values[:, None, :2], values[:, None, 2:4] / 2
    keypoints = values[:, 4:].reshape(len(rows), -1, stride)[..., :2]
    is_in_box = (abs(keypoints - centers) <= half_sizes + _MARGIN).all(axis=2) | (keypoints == 0).all(axis=2)
    is_in_image = (abs(centers - 0.5) + half_sizes <= 0.5 + _MARGIN).all(axis=2)
    return is_in_box.mean() >= 0.9 and is_in_image.mean() >= 0.9 and not _are_convex_polygons(values)


def _are_convex_polygons(values: np.ndarray) -> bool:
    """Return whether all rows are convex outlines, as oriented boxes are and keypoints hardly ever."""
    if values.shape[1] % 2 or values.shape[1] < 8:
        return False
    points = values[:, ::2] + 1j * values[:, 1::2]
    edges = np.roll(points, -1, axis=1) - points
    turns = (edges.conj() * np.roll(edges, -1, axis=1)).imag
    return bool(((turns >= 0).all(axis=1) | (turns <= 0).all(axis=1)).all())
