"""Geometric augmentation of an image's labels and pixels: crops, flips and mosaics."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from deixis_core.data.config import Resolution
from deixis_core.data.images import Size, load_for_resolution
from deixis_grounding.data import masks
from deixis_grounding.data.records import Annotation, Box, ImageRecord, Target

# A cropped object is removed below the first visible fraction. Below the second, it becomes a crowd, which is ignored.
_MIN_KEPT_FRACTION, _MIN_TARGET_FRACTION = 0.05, 0.3
_ASPECT_JITTER = 0.15
# The ranges of a mosaic's center, and of the side of each whole source image, as fractions of the mosaic's side.
_MOSAIC_CENTER, _MOSAIC_SCALE = (0.3, 0.7), (0.5, 0.85)


@dataclass(frozen=True)
class Tile:
    """A `window` of a source image, in its pixels, that is drawn into the box `destination` of a view."""

    source: ImageRecord
    window: Box
    destination: tuple[int, int, int, int]


@dataclass(frozen=True)
class View:
    """An augmented training image.

    Attributes:
        record: The labels, in the coordinates of `record.size` before the flip. Masks stay in their source's.
        tiles: One tile, or four for a mosaic.
        size: The width and height in pixels.
        is_flipped: Whether the image is flipped horizontally.
    """

    record: ImageRecord
    tiles: Sequence[Tile]
    size: Size
    is_flipped: bool

    def load_pixels(self) -> np.ndarray:
        """Decode the view as uint8 of shape (height, width, 3)."""
        pixels = np.empty((self.size[1], self.size[0], 3), np.uint8)
        for tile in self.tiles:
            x1, y1, x2, y2 = tile.destination
            resolution = Resolution(max_pixels=max(x2 - x1, y2 - y1) ** 2, square=True)
            image = load_for_resolution(tile.source.file, 1, resolution).image
            # A large JPEG is decoded at a fraction of its size.
            left, top, right, bottom = (
                min(value * decoded / original, decoded)
                for value, decoded, original in zip(tile.window, image.size * 2, tile.source.image_size * 2)
            )
            resized = image.resize((x2 - x1, y2 - y1), Image.Resampling.BICUBIC, (left, top, right, bottom))
            pixels[y1:y2, x1:x2] = np.asarray(resized)
        return pixels[:, ::-1] if self.is_flipped else pixels

    def normalize_boxes(self, targets: Sequence[Target]) -> np.ndarray:
        """Return the targets' boxes as fractions of the view, of shape (targets, 4)."""
        boxes = np.array([target.box for target in targets], np.float32).reshape(-1, 4)
        boxes /= self.record.image_size * 2
        if self.is_flipped:
            boxes[:, [0, 2]] = 1 - boxes[:, [2, 0]]
        return boxes.clip(0, 1)

    def render_mask(self, target: Target, size: Size) -> np.ndarray:
        """Return the fraction of each cell of a (width, height) grid that the mask covers, as uint8 out of 255."""
        assert target.mask is not None
        (tile,) = self.tiles
        # RLE is decoded column by column, so the transpose is contiguous.
        transposed = masks.decode_mask(masks.to_rle(target.mask, tile.source.image_size, target.origin)).T
        left, top, right, bottom = tile.window
        image = Image.fromarray(transposed.view(np.uint8) * np.uint8(255))
        coverage = np.asarray(image.resize(size[::-1], Image.Resampling.BOX, (top, left, bottom, right))).T
        return coverage[:, ::-1] if self.is_flipped else coverage


def make_view(record: ImageRecord, size: Size, *, is_flipped: bool = False, window: Box | None = None) -> View:
    """Return the whole image, or its crop to `window`, resized to `size`."""
    tile = Tile(record, window or (0, 0, *record.image_size), (0, 0, *size))
    if window is None:
        return View(record, [tile], size, is_flipped)
    # The labels keep the crop's own aspect ratio, on which spatial expressions depend.
    crop_size = round(window[2] - window[0]), round(window[3] - window[1])
    cropped = _transform_labels(replace(tile, destination=(0, 0, *crop_size)), keep_masks=True)
    return View(replace(cropped, size=crop_size), [tile], size, is_flipped)


def sample_crop(record: ImageRecord, max_fraction: float, rng: random.Random) -> Box:
    """Return a random window that removes up to `max_fraction` of each side, and contains every sentence's target."""
    kept = 1 - max_fraction * rng.random()
    width, height = (side * min(1, kept * (1 + rng.uniform(-1, 1) * _ASPECT_JITTER)) for side in record.image_size)
    left, top = rng.uniform(0, record.image_size[0] - width), rng.uniform(0, record.image_size[1] - height)
    boxes = [(left, top, left + width, top + height), *(t.box for e in record.expressions for t in e.targets)]
    x1s, y1s, x2s, y2s = zip(*boxes)
    x1, y1 = max(int(min(x1s)), 0), max(int(min(y1s)), 0)
    x2, y2 = min(round(max(x2s)), record.image_size[0]), min(round(max(y2s)), record.image_size[1])
    return x1, y1, max(x2, x1 + 1), max(y2, y1 + 1)


def make_mosaic(records: Sequence[ImageRecord], size: Size, rng: random.Random, *, is_flipped: bool) -> View:
    """Return random crops of four images around a random center. It has no sentences, captions or masks."""
    width, height = size
    x, y = (round(side * rng.uniform(*_MOSAIC_CENTER)) for side in size)
    tiles = []
    for record, destination in zip(records, [(0, 0, x, y), (x, 0, width, y), (0, y, x, height), (x, y, width, height)]):
        fractions = (destination[2] - destination[0]) / width, (destination[3] - destination[1]) / height
        scale = max(rng.uniform(*_MOSAIC_SCALE), *fractions)
        crop_width, crop_height = (side * fraction / scale for side, fraction in zip(record.image_size, fractions))
        left, top = (rng.uniform(0, side - crop) for side, crop in zip(record.image_size, (crop_width, crop_height)))
        window = max(left, 0), max(top, 0), left + crop_width, top + crop_height
        tiles.append(Tile(replace(record, expressions=[]), window, destination))
    parts = [_transform_labels(tile, keep_masks=False) for tile in tiles]
    objects = [annotation for part in parts for annotation in part.objects or ()]
    # A class is exhaustively labelled in the mosaic only if it is in all four images.
    checked = _intersect_names([part.categories for part in parts])
    unchecked = dict.fromkeys(annotation.category for annotation in objects if annotation.category not in checked)
    regions = [annotation for part in parts for annotation in part.regions or ()]
    mosaic = replace(
        parts[0],
        size=size,
        objects=objects,
        categories=(*checked, *unchecked),
        not_exhaustive_categories=frozenset(unchecked).union(*(part.not_exhaustive_categories for part in parts)),
        regions=regions or None,
        pseudo_negative_categories=_intersect_names([part.pseudo_negative_categories for part in parts]),
    )
    return View(mosaic, tiles, size, is_flipped)


def _intersect_names(lists: Sequence[Sequence[str]]) -> tuple[str, ...]:
    common = set(lists[0]).intersection(*lists[1:])
    return tuple(name for name in lists[0] if name in common)


def _transform_labels(tile: Tile, *, keep_masks: bool) -> ImageRecord:
    """Return the source's labels, clipped to the tile's window and moved to its destination."""
    left, top, right, bottom = tile.window
    x, y = tile.destination[:2]
    x_scale, y_scale = (tile.destination[2] - x) / (right - left), (tile.destination[3] - y) / (bottom - top)

    def transform_target(target: Target) -> tuple[Target, float]:
        x1, y1, x2, y2 = target.box
        area = (x2 - x1) * (y2 - y1)
        x1, y1, x2, y2 = max(x1, left) - left, max(y1, top) - top, min(x2, right) - left, min(y2, bottom) - top
        box = x + x1 * x_scale, y + y1 * y_scale, x + x2 * x_scale, y + y2 * y_scale
        return Target(box, target.mask if keep_masks else None, target.origin), max(x2 - x1, 0) * max(y2 - y1, 0) / area

    def transform_annotations(annotations: list[Annotation] | None) -> list[Annotation] | None:
        transformed = ((annotation, *transform_target(annotation.target)) for annotation in annotations or ())
        kept = [
            replace(annotation, target=target, is_crowd=annotation.is_crowd or visible < _MIN_TARGET_FRACTION)
            for annotation, target, visible in transformed
            if visible > _MIN_KEPT_FRACTION
        ]
        return None if annotations is None else kept

    source = tile.source
    expressions = [replace(e, targets=tuple(transform_target(t)[0] for t in e.targets)) for e in source.expressions]
    objects, regions = transform_annotations(source.objects), transform_annotations(source.regions)
    return replace(source, expressions=expressions, phrases=(), objects=objects, regions=regions)
