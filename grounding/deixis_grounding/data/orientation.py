"""Transforms labels from the orientation and size at which they were drawn to those of the upright image."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from deixis_core.data.images import Size, read_image_size
from deixis_grounding.data import masks
from deixis_grounding.data.config import LabelsConfig
from deixis_grounding.data.records import ImageRecord, Segmentation, Target

UPRIGHT = 1
# The EXIF orientations that swap x and y, and those that then flip x and flip y.
_TRANSPOSED, _FLIPPED_X, _FLIPPED_Y = {5, 6, 7, 8}, {2, 3, 6, 7}, {3, 4, 7, 8}


def read_exif_orientation(path: Path) -> int:
    """Return the orientation, from 1 to 8, of a file that `read_image_size` accepts."""
    with Image.open(path) as image:
        orientation = image.getexif().get(ExifTags.Base.Orientation, UPRIGHT)
    return int(orientation) if orientation in range(1, 9) else UPRIGHT


def orient_size(size: Size, orientation: int) -> Size:
    return (size[1], size[0]) if orientation in _TRANSPOSED else size


def read_label_frame_size(path: Path, config: LabelsConfig) -> Size:
    """Return the size that scales normalized labels of the image at `path` to pixels."""
    size = read_image_size(path)
    return orient_size(size, read_exif_orientation(path)) if config.orientation == "stored" else size


def transform_labels(record: ImageRecord, size: Size, orientation: int = UPRIGHT) -> ImageRecord:
    """Return a copy of `record` whose labels are rotated as EXIF's `orientation` says, and then scaled to `size`."""
    transposes, flips_x, flips_y = (orientation in each for each in (_TRANSPOSED, _FLIPPED_X, _FLIPPED_Y))
    width, height = orient_size(record.image_size, orientation)
    scale_x, scale_y = size[0] / width, size[1] / height

    def transform_points(points: Sequence[float]) -> list[float]:
        xs, ys = (points[1::2], points[::2]) if transposes else (points[::2], points[1::2])
        result = list(points)
        result[::2] = [(width - x if flips_x else x) * scale_x for x in xs]
        result[1::2] = [(height - y if flips_y else y) * scale_y for y in ys]
        return result

    def transform_mask(mask: Segmentation, origin: str) -> Segmentation:
        if not isinstance(mask, dict):
            return [transform_points(polygon) for polygon in mask]
        pixels = masks.decode_mask(masks.to_rle(mask, record.image_size, origin))
        pixels = (pixels.T if transposes else pixels)[:: -1 if flips_y else 1, :: -1 if flips_x else 1]
        image = Image.fromarray(pixels * np.uint8(255))
        return masks.encode_mask(np.asarray(image.resize(size, Image.Resampling.BILINEAR)) > 127)

    def transform_target(target: Target) -> Target:
        x1, y1, x2, y2 = transform_points(target.box)
        box = min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2)
        return Target(box, transform_mask(target.mask, target.origin) if target.mask else None, target.origin)

    transformed = record.map_targets(transform_target)
    transformed.size = size
    return transformed
