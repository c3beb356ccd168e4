"""Decodes CLIP training items into the inputs of the student's and the teacher's towers."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from deixis_distill.clip.config import ClipRecipe, ImageSpec
from deixis_distill.clip.image_towers import decode_image, resize_and_crop
from deixis_distill.clip.items import ItemSource, TextPair
from deixis_distill.split_dataset import ItemKey, SplitDataset

# For `train.tokens`, an image counts as its number of 16-pixel patches, and a text without an image as 16 tokens.
_NOMINAL_PATCH_SIZE = _NOMINAL_TEXT_TOKENS = 16


@dataclass(frozen=True)
class ClipData:
    sets: Sequence[ItemSource]
    content_digest: str = ""

    def compute_digest(self) -> str:
        return "".join(source.compute_digest() for source in self.sets) + self.content_digest


@dataclass(frozen=True)
class ClipSample:
    key: Hashable
    pixels: tuple[np.ndarray, ...]
    """The student's and the teacher's uint8 image; empty for a text without an image."""
    text: TextPair | None
    tokens: int


class ClipDataset(SplitDataset[ClipSample]):
    def __init__(
        self,
        sources: Sequence[ItemSource],
        generated: Sequence[ItemSource],
        recipe: ClipRecipe,
        specs: Sequence[ImageSpec],
    ) -> None:
        """`data_weights` and `max_items` apply to `sources` only. `specs` holds the student's and the teacher's."""
        self._sources, self._specs = [*sources, *generated], specs
        sizes = [int(source.blocks.sizes.sum()) for source in self._sources]
        validation_counts = [count_validation_items(size, recipe) for size in sizes]
        training_counts = [recipe.max_items or size for size in sizes[: len(sources)]] + sizes[len(sources) :]
        weights = [*(recipe.data_weights or [1] * len(sources)), *[1] * len(generated)]
        blocks = [source.blocks for source in self._sources]
        super().__init__(blocks, validation_counts, training_counts, weights, recipe.train)
        self.chunk = max(source.chunk for source in self._sources)

    def load_item(self, key: ItemKey, rng: np.random.Generator) -> ClipSample:
        image, texts = self._sources[key[0]][key[1]]
        text = texts[int(rng.integers(len(texts)))] if texts else None
        if image is None:
            return ClipSample(None, (), text, _NOMINAL_TEXT_TOKENS)
        decoded = decode_image(image, max(spec.size for spec in self._specs))
        pixels = tuple(resize_and_crop(decoded, spec) for spec in self._specs)
        token_count = max(1, self._specs[0].size // _NOMINAL_PATCH_SIZE) ** 2
        return ClipSample(image if isinstance(image, Path) else key, pixels, text, token_count)


def count_validation_items(item_count: int, recipe: ClipRecipe) -> int:
    return min(recipe.validation_items, item_count // 10)
