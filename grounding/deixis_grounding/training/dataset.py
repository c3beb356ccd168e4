"""The training set as a sequence of batches. A batch depends only on the seed and its position."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from deixis_core.data.config import Resolution
from deixis_core.data.images import Size, compute_patch_grid
from deixis_core.data.sampler import MixtureSampler, StorageBlocks
from deixis_core.errors import UserError
from deixis_grounding.config import GroundingRecipe
from deixis_grounding.data.records import Expression, ImageRecord
from deixis_grounding.expressions.sampler import oversample_records, sample_class_queries, sample_expressions
from deixis_grounding.training.collation import BatchShape, Collator, Example, GroundingBatch
from deixis_grounding.training.transforms import View, make_mosaic, make_view, sample_crop

_MAX_CLASS_QUERIES, _MAX_UNCHECKED_CLASSES = 64, 16
_TOKENS_PER_QUERY, _MIN_TEXT_TOKENS = 7, 64
# A static batch has room for the boxes of this quantile of the images, measured on a sample.
_BOX_COUNT_QUANTILE, _BOX_COUNT_SAMPLE = 0.995, 4096
_MOSAIC_BOX_FACTOR = 2
# Images of native aspect ratio are grouped by it, among this many batches.
_ASPECT_GROUP_BATCHES = 8
_MAX_KNOWN_TEXTS = 200_000
_CALIBRATION_IMAGES = 24


class GroundingDataset:
    """Yields `GroundingBatch`es of at most `train.tokens` patches, each of one image size.

    Args:
        sets: The records of each --data.
        recipe: The augmentation, the expressions and the batch size.
        resolution: The size that `recipe.scales` and `recipe.scale_jitter` are relative to.
        collate: Builds the tensors.
        with_classes: Whether to sample class names for the region head's classifier.
        shared_classes: Classes of which any labelled object is a negative, in an image whose labels omit them.
        static_shapes: Whether all batches of one image size must have the same tensor shapes.
    """

    chunk = 1

    def __init__(
        self,
        sets: Sequence[Sequence[ImageRecord]],
        recipe: GroundingRecipe,
        resolution: Resolution,
        collate: Collator,
        *,
        with_classes: bool,
        shared_classes: Sequence[str],
        static_shapes: bool,
    ) -> None:
        self._sets = [oversample_records(records, recipe.expressions) for records in sets]
        blocks = [StorageBlocks.from_count(len(records)) for records in self._sets]
        self._order = MixtureSampler(blocks, recipe.data_weights, recipe.train.seed)
        self._recipe, self._collate, self._with_classes = recipe, collate, with_classes
        self._shared_classes = shared_classes
        self._mosaic_pool = [record for records in sets for record in records if record.objects is not None]

        jitters = (1, 1 - recipe.scale_jitter / 2, 1 - recipe.scale_jitter) if recipe.scale_jitter else (1,)
        self._scales = [scale * jitter for jitter in jitters for scale in recipe.scales]
        self._resolutions = [resolution.scale_sides(scale) for scale in self._scales]
        self._batch_sizes = [max(1, recipe.train.tokens // self._count_patches(each)) for each in self._resolutions]
        self.batch_size, self.has_static_shapes = self._batch_sizes[0], static_shapes
        self._shape = self._measure_shape(sets) if static_shapes else None
        has_resampling = recipe.redraws and recipe.variants is not None
        self._known_texts = dict.fromkeys(islice(self._iterate_first_texts(), _MAX_KNOWN_TEXTS * has_resampling))

    def __len__(self) -> int:
        """Return the number of batches in an epoch."""
        return math.ceil(len(self._order) * len(self._batch_sizes) / sum(self._batch_sizes))

    def count_distinct_views(self) -> int:
        """Return the expected number of different views in `train.steps` steps, if only `variants` are drawn."""
        train, variant_count = self._recipe.train, self._recipe.variants or 1 + self._recipe.expressions.mirror
        view_count = sum(len(set(records)) for records in self._sets) * variant_count * len(set(self._scales))
        draw_count = self._count_images_before(train.steps * train.accumulation)
        return round(view_count * -math.expm1(-draw_count / view_count))

    def load(self, position: int, rng: np.random.Generator) -> GroundingBatch:
        """Return the batch at `position`. An unreadable image is replaced, so that every rank takes the same steps."""
        sampling_rng = random.Random(int(rng.integers(2**63)))
        return self._load_batch(self._select_items(position), position % len(self._scales), sampling_rng)

    def load_calibration_batch(self) -> GroundingBatch:
        """Return a batch on which to measure feature statistics. It is the same on every rank."""
        return self._load_batch(self._get_items(0, _CALIBRATION_IMAGES), 0, random.Random(0))

    def _load_batch(self, items: list[tuple[int, ImageRecord]], size_index: int, rng: random.Random) -> GroundingBatch:
        median_size = sorted((record.image_size for _, record in items), key=_get_aspect_ratio)[len(items) // 2]
        patch_size = self._collate.patch_size
        rows, columns = compute_patch_grid(median_size, patch_size, self._resolutions[size_index])
        mosaic_rate = self._recipe.mosaic * (self._scales[size_index] == max(self._scales))
        size, examples, errors = (columns * patch_size, rows * patch_size), [], []
        for source, record in items:
            try:
                examples.append(self._load_example(source, record, size, mosaic_rate, rng))
            except UserError as error:
                errors.append(str(error))
        if len(errors) > len(examples):
            raise UserError(errors[0])
        shape = self._shape
        if shape and mosaic_rate:
            shape = shape._replace(boxes=_MOSAIC_BOX_FACTOR * shape.boxes)
        return replace(self._collate(examples + examples[: len(errors)], shape, rng), load_errors=errors)

    def _select_items(self, position: int) -> list[tuple[int, ImageRecord]]:
        group_size = 1 if self._resolutions[0].square else _ASPECT_GROUP_BATCHES
        first = position - position % group_size
        start = self._count_images_before(first)
        items = self._get_items(start, self._count_images_before(first + group_size))
        if group_size > 1:
            items.sort(key=lambda item: _get_aspect_ratio(item[1].image_size))
        return items[self._count_images_before(position) - start : self._count_images_before(position + 1) - start]

    def _get_items(self, start: int, end: int) -> list[tuple[int, ImageRecord]]:
        return [
            (source, self._sets[source][index]) for source, index in map(self._order.__getitem__, range(start, end))
        ]

    def _count_images_before(self, position: int) -> int:
        cycles, index = divmod(position, len(self._batch_sizes))
        return cycles * sum(self._batch_sizes) + sum(self._batch_sizes[:index])

    def _load_example(
        self, source: int, record: ImageRecord, size: Size, mosaic_rate: float, rng: random.Random
    ) -> Example:
        recipe, view_rng = self._recipe, rng
        can_flip = recipe.expressions.mirror
        if recipe.variants is None:
            is_flipped, is_cropped = rng.random() < 0.5, rng.random() < 0.5
        else:
            # Variants 0 and 1 are the whole image and its flip. Sentences are scarce, so they always get both.
            variant = rng.randrange(max(recipe.variants, 2 if record.expressions and can_flip else 1))
            is_flipped, is_cropped, view_rng = (
                variant % 2 == 1,
                variant > 1,
                self._make_variant_rng(source, record, variant),
            )
        is_flipped = is_flipped and can_flip
        if record.objects is not None and not record.expressions and rng.random() < mosaic_rate:
            view = make_mosaic([record, *rng.choices(self._mosaic_pool, k=3)], size, rng, is_flipped=is_flipped)
        else:
            window = sample_crop(record, recipe.crop, view_rng) if is_cropped and recipe.crop else None
            view = make_view(record, size, is_flipped=is_flipped, window=window)

        def sample_queries(view: View) -> list[Expression]:
            return sample_expressions(
                view.record, recipe.expressions, view_rng, view.is_flipped, rng, self._known_texts
            )

        if not (queries := sample_queries(view)):
            # The crop left no object, or no sentence survives the flip.
            view = make_view(record, size)
            queries = sample_queries(view) or sample_class_queries(record, rng, 1)
        classes = sample_class_queries(view.record, rng, _MAX_CLASS_QUERIES) if self._with_classes else []
        if unchecked := [name for name in self._shared_classes if name not in view.record.categories]:
            names = rng.sample(unchecked, min(len(unchecked), _MAX_UNCHECKED_CLASSES))
            negatives = [Expression(name, (), style="literal", is_exhaustive=False) for name in names]
            queries, classes = negatives[:1] + queries, classes + negatives
        return Example(view, view.load_pixels(), queries, classes)

    def _make_variant_rng(self, source: int, record: ImageRecord, variant: int) -> random.Random:
        return random.Random(f"{self._recipe.train.seed} {source} {record.name} {variant}")

    def _iterate_first_texts(self) -> Iterator[str]:
        """Yield the texts of each image's first variant, which the text encoder has to encode in any case."""
        for source, records in enumerate(self._sets):
            for record in dict.fromkeys(records):
                view_rng = self._make_variant_rng(source, record, 0)
                for query in sample_expressions(record, self._recipe.expressions, view_rng, False, random.Random(0)):
                    yield query.text

    def _count_patches(self, resolution: Resolution) -> int:
        patch_size = self._collate.patch_size
        if resolution.square:
            return math.prod(compute_patch_grid((1, 1), patch_size, resolution))
        return max(1, resolution.max_pixels // patch_size**2)

    def _measure_shape(self, sets: Sequence[Sequence[ImageRecord]]) -> BatchShape:
        records = [record for records in sets for record in records]
        counts = [
            len(r.objects or ()) + len(r.regions or ()) for r in records[:: len(records) // _BOX_COUNT_SAMPLE + 1]
        ]
        query_count = self._recipe.expressions.per_image + self._recipe.expressions.more_sentences
        box_count = max(np.quantile(counts, _BOX_COUNT_QUANTILE, method="higher"), 2 * query_count)
        token_count = max(_MIN_TEXT_TOKENS, _TOKENS_PER_QUERY * query_count)
        return BatchShape(query_count, _round_up(token_count), _round_up(box_count), _MAX_CLASS_QUERIES)


def _get_aspect_ratio(size: Size) -> float:
    return size[0] / size[1]


def _round_up(count: float) -> int:
    """GPU attention and matmul kernels are fastest on multiples of 16."""
    return 16 * math.ceil(count / 16)
