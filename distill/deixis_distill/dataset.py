"""Unlabelled images, resized to the same patch grid for the student and every teacher."""

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass

import numpy as np

from deixis_core.data.config import Resolution
from deixis_core.data.images import Grid, ImageBytes, load_for_resolution
from deixis_core.data.shards import ImageCollection
from deixis_core.errors import UserError
from deixis_core.nn.config import EncoderConfig
from deixis_distill.config import DistillRecipe
from deixis_distill.split_dataset import ItemKey, SplitDataset


@dataclass(frozen=True)
class ImageSources:
    collections: Sequence[ImageCollection]
    held_out: Container[ImageBytes] = ()
    """Evaluation images. Files are filtered before a run, but an image in a shard is recognized only when read."""

    def compute_digest(self) -> str:
        names = "".join(collection.compute_name_digest() for collection in self.collections)
        return names + "".join(collection.compute_content_digest() for collection in self.collections)


@dataclass(frozen=True)
class ImageSample:
    key: ItemKey
    grid: Grid
    pixels: dict[int, np.ndarray]
    """The image as a uint8 array (height, width, 3) for each patch size, resized to `grid` patches."""
    tokens: int


class DistillationDataset(SplitDataset[ImageSample]):
    def __init__(
        self, sources: ImageSources, recipe: DistillRecipe, encoder: EncoderConfig, patch_sizes: set[int]
    ) -> None:
        self._sources, self._recipe, self.encoder, self._patch_sizes = sources, recipe, encoder, patch_sizes
        lengths = [len(images) if recipe.get_sizes(index) else 0 for index, images in enumerate(sources.collections)]
        total = sum(lengths)
        validation_counts = [min(recipe.validation_images * length // total, length // 10) for length in lengths]
        self.training_counts = [
            min(length - held_out, math.ceil((recipe.max_images or total) * length / total))
            for length, held_out in zip(lengths, validation_counts)
        ]
        blocks = [collection.blocks for collection in sources.collections]
        super().__init__(blocks, validation_counts, self.training_counts, recipe.data_weights, recipe.train)
        self.chunk = max(collection.chunk_size for collection in sources.collections)

    def load_item(self, key: ItemKey, rng: np.random.Generator, resolution: Resolution | None = None) -> ImageSample:
        """Load an image at `resolution`, or by default at one sampled from the recipe's `sizes`."""
        source, index = key
        if resolution is None:
            sizes = self._recipe.get_sizes(source)
            weights = np.array([size.weight for size in sizes])
            resolution = sizes[rng.choice(len(sizes), p=weights / weights.sum())]
        image = self._sources.collections[source][index]
        if isinstance(image, ImageBytes) and image in self._sources.held_out:
            raise UserError(f"{image.name} is in an evaluation set.")
        decoded = load_for_resolution(image, self.encoder.patch_size, resolution)
        pixels = {patch_size: decoded.to_pixels(patch_size) for patch_size in self._patch_sizes}
        return ImageSample(key, decoded.grid, pixels, math.prod(decoded.grid) + self.encoder.prefix_tokens)
