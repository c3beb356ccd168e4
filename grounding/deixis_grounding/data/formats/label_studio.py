"""Label Studio's JSON and JSON-MIN exports: a list of tasks, with coordinates in percent of the image."""

from collections.abc import Container
from functools import partial
from typing import Any

from deixis_core.data.discovery import IMAGE_SUFFIXES
from deixis_core.data.images import Size
from deixis_core.errors import UserError
from deixis_grounding.data.formats.fields import (
    XYXY,
    compute_polygon_box,
    parse_box,
    parse_class_name,
    parse_size,
    rotate_points,
)
from deixis_grounding.data.formats.parsing import number_rows, read_rows
from deixis_grounding.data.formats.shapes import NO_AREA_WARNING, DrawnShape, convert_shapes, make_ellipse
from deixis_grounding.data.load_warnings import LoadWarnings
from deixis_grounding.data.records import ImageRecord


def is_label_studio_task(keys: Container[str]) -> bool:
    """Return whether a row with these `keys` is a task of either export."""
    return ("data" in keys and "annotations" in keys) or "annotation_id" in keys


def read_label_studio_task(task: Any, origin: str, split: str, warnings: LoadWarnings) -> ImageRecord | None:
    """Read a task's ground-truth annotation, or else its last submitted one. Model predictions are ignored."""
    if "data" in task:
        submitted = [each for each in task.get("annotations") or () if not each.get("was_cancelled")]
        chosen = [each for each in submitted if each.get("ground_truth")] or submitted
        is_labeled, data = bool(chosen), task["data"]
        # A region and its separate `labels` or `choices` entries share an id.
        regions: dict[Any, dict[str, Any]] = {}
        for index, result in enumerate(chosen[-1]["result"] if chosen else ()):
            regions.setdefault(result.get("id", index), {}).update(result | result.get("value", {}))
        entries = list(regions.values())
    else:
        is_labeled, data = "annotation_id" in task, task
        entries = [
            each for value in task.values() if isinstance(value, list) for each in value if isinstance(each, dict)
        ]
    if not is_labeled:
        warnings.add_warning("tasks without a submitted annotation, skipped")
        return None
    names = [value for value in data.values() if isinstance(value, str) and value.lower().endswith(IMAGE_SUFFIXES)]
    name = names[0] if len(names) == 1 else data["image"]
    entries = [entry for entry in entries if "original_width" in entry]
    size = parse_size(entries[0]["original_width"], entries[0]["original_height"], origin) if entries else None
    shapes = read_rows(
        number_rows(f"{origin}, region", entries), partial(_read_region, size=size, warnings=warnings), warnings
    )
    return ImageRecord(name, origin, size, objects=convert_shapes(shapes, size, warnings), split=split)


def _read_region(region: Any, origin: str, size: Size | None, warnings: LoadWarnings) -> DrawnShape | None:
    if "rle" in region:
        raise UserError(f"{origin} is a brush mask, which cannot be read from this export. Export the project as COCO.")
    if not region.keys() & {"height", "radiusX", "points"}:
        warnings.add_warning(NO_AREA_WARNING)
        return None
    if size is None:
        raise UserError(f"{origin}: original_width and original_height are 0. Export the project again.")
    names = [name for key, value in region.items() if key.endswith("labels") for name in value]
    if len(set(names)) != 1:
        raise UserError(f"{origin} has {len(set(names))} labels. Give it exactly one.")
    shape, degrees = DrawnShape(parse_class_name(names[0], origin), origin), float(region.get("rotation") or 0)
    scale_x, scale_y = size[0] / 100, size[1] / 100
    if "points" in region:
        return shape._replace(
            mask=[value for x, y in region["points"] for value in (float(x) * scale_x, float(y) * scale_y)]
        )
    x, y = float(region["x"]) * scale_x, float(region["y"]) * scale_y
    if "radiusX" in region:
        return shape._replace(
            mask=make_ellipse(x, y, float(region["radiusX"]) * scale_x, float(region["radiusY"]) * scale_y, degrees)
        )
    # A rectangle rotates about its top-left corner.
    right, bottom = x + float(region["width"]) * scale_x, y + float(region["height"]) * scale_y
    corners = rotate_points([x, y, right, y, right, bottom, x, bottom], degrees, (x, y))
    return shape._replace(box=parse_box(compute_polygon_box([corners]), origin, XYXY))
