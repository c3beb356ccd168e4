"""Decodes images and resizes them for each head set that is going to see them."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from deixis_core.data.config import Resolution
from deixis_core.data.images import DecodedImage, ImageSource, Size, load_for_resolution, load_image, read_image_size
from deixis_core.errors import UserError
from deixis_grounding.config import MAX_RESOLUTION, GrounderConfig
from deixis_grounding.data.records import Box
from deixis_grounding.inference.results import FULL_WINDOW
from deixis_grounding.inference.tiling import MAX_TILES, compute_tile_windows


class ProcessedImage(NamedTuple):
    """The model's inputs for one image.

    Attributes:
        source: The image as it was given.
        size: The width and height of the upright original.
        windows: The region of each tile, as fractions of the image. The first tile is the whole image.
        pixels: Each tile as uint8 (height, width, 3), for each group of head sets that share a resolution.
    """

    source: ImageSource
    size: Size
    windows: list[Box]
    pixels: dict[tuple[str, ...], list[np.ndarray]]


def scale_resolution(resolution: Resolution, side: int | None, patch_size: int) -> Resolution:
    """Return `resolution` scaled to about `side` pixels per side, or unchanged if `side` is None."""
    if side is None:
        return resolution
    if not 2 * patch_size <= side <= MAX_RESOLUTION:
        raise UserError(
            f"resolution must be between {2 * patch_size} and {MAX_RESOLUTION} pixels, not {side}. "
            "Use tiles for a larger image."
        )
    return resolution.scale_sides(side / math.sqrt(resolution.max_pixels))


class ImageProcessor:
    """Converts an image to a `ProcessedImage`. It is thread-safe.

    Args:
        config: The model's config.
        side: The approximate input side in pixels for all head sets. With None, each has its own resolution.
        tiles: The image is also cut into this many overlapping tiles per side, if that is more than 1.
        resize: Returns the pixels of a decoded image at its patch grid, given the patch size.
    """

    def __init__(
        self, config: GrounderConfig, side: int | None, tiles: int, resize: Callable[[DecodedImage, int], np.ndarray]
    ) -> None:
        if not 1 <= tiles <= MAX_TILES:
            raise UserError(f"tiles must be between 1 and {MAX_TILES}, not {tiles}.")
        self.side, self.tiles, self._patch_size, self._resize = side, tiles, config.vlm.encoder.patch_size, resize
        self._resolutions = {
            name: scale_resolution(head_set.resolution, side, self._patch_size)
            for name, head_set in config.head_sets.items()
        }

    def __call__(self, source: ImageSource, head_sets: Iterable[str]) -> ProcessedImage:
        """Return the inputs of `head_sets`, which must not be empty."""
        windows = self._get_windows(read_image_size(source)) if self.tiles > 1 else [FULL_WINDOW]
        return self.process_windows(source, head_sets, windows)

    def select_window(self, box: np.ndarray, size: Size) -> Box:
        """Return the tile that best contains `box`, in fractions, or the whole image if no tile does."""
        _, *tiles = self._get_windows(size)
        margins = [min(*(box[:2] - tile[:2]), *(tile[2:] - box[2:])) for tile in tiles]
        return tiles[np.argmax(margins)] if max(margins, default=-1) >= 0 else FULL_WINDOW

    def _get_windows(self, size: Size) -> list[Box]:
        return [FULL_WINDOW, *(compute_tile_windows(self.tiles, size) if self.tiles > 1 else [])]

    def process_windows(self, source: ImageSource, head_sets: Iterable[str], windows: list[Box]) -> ProcessedImage:
        """Return the inputs of `head_sets` for the given regions of the image."""
        groups = defaultdict(list)
        for name in sorted(head_sets):
            resolution = self._resolutions[name]
            # A square resolution ignores min_pixels.
            groups[resolution.max_pixels, resolution.square or resolution.min_pixels].append(name)
        tiles, size = [source], None
        if windows != [FULL_WINDOW]:
            size = (image := load_image(source)).size
            tiles = [image.crop((np.array(window) * (size * 2)).round().tolist()) for window in windows]
        pixels = {}
        for names in groups.values():
            decoded = [load_for_resolution(tile, self._patch_size, self._resolutions[names[0]]) for tile in tiles]
            pixels[tuple(names)] = [self._resize(tile, self._patch_size) for tile in decoded]
        return ProcessedImage(source, size or decoded[0].original_size, windows, pixels)
