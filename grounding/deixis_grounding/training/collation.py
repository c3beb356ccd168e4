"""Builds a training batch of padded tensors from views and their queries. It runs in the loader's workers."""

import random
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from deixis_grounding.config import MASK_CELLS_PER_PATCH
from deixis_grounding.data.records import Expression
from deixis_grounding.expressions.style import classify_text_style
from deixis_grounding.losses.targets import (
    PADDING,
    ExemplarTargets,
    MaskTargets,
    ObjectTargets,
    QueryTargets,
    Targets,
    collate_query_targets,
    pad_rows,
)
from deixis_grounding.training.transforms import View

_MASKS_PER_IMAGE = 4
_REGION_WEIGHT = 0.6
_EXEMPLAR_POOL_PER_IMAGE, _EXEMPLAR_PROMPTS_PER_IMAGE, _MAX_EXAMPLES_PER_PROMPT = 6, 8, 5
_MIN_EXEMPLAR_AREA = 0.002
_MAX_CACHED_TEXTS = 200_000


class Example(NamedTuple):
    """One image of a batch: its view and pixels, its full queries, and the class names for the classifier alone."""

    view: View
    pixels: np.ndarray
    queries: list[Expression]
    classes: list[Expression]


class BatchShape(NamedTuple):
    """The number of each item per image. Items beyond it are dropped, so that a CUDA graph has static shapes."""

    queries: int
    tokens: int
    boxes: int
    classes: int


class BatchTensors(NamedTuple):
    """The tensors of a batch. Text indices refer to `GroundingBatch.texts`, and are `PADDING` for padding."""

    pixels_BYX3: Tensor
    query_text_BQ: Tensor
    class_text_BV: Tensor
    is_literal_BQ: Tensor
    targets: Targets


@dataclass(frozen=True)
class GroundingBatch:
    """A batch of images of one size.

    Attributes:
        tensors: The tensors, on the host.
        texts: The distinct texts of all queries and class names.
        token_ids: The token ids of each text.
        token_count: The number of text tokens per image, padding included.
        cache_keys: A key for each image, which is equal for equal pixels.
        tokens: The number of image tokens in all.
        load_errors: A message for each image that was unreadable and was replaced.
    """

    tensors: BatchTensors
    texts: list[str]
    token_ids: list[list[int]]
    token_count: int
    cache_keys: list[Hashable]
    tokens: int
    load_errors: Sequence[str] = ()


@dataclass(frozen=True)
class Collator:
    """Collates examples.

    Attributes:
        tokenizer: Returns the token ids of a text.
        patch_size: The encoder's patch size.
        with_masks: Whether to build mask targets.
        with_exemplars: Whether to build example prompts.
        ignore_unlabelled: Whether everything without a box is background, as it is for a fine-tuned head set.
    """

    tokenizer: Callable[[str], list[int]]
    patch_size: int
    with_masks: bool
    with_exemplars: bool
    ignore_unlabelled: bool
    _token_ids: dict[str, list[int]] = field(default_factory=dict, init=False)

    def __call__(self, examples: Sequence[Example], shape: BatchShape | None, rng: random.Random) -> GroundingBatch:
        """Pad to `shape`, or without one to the batch's largest counts."""
        if shape is not None:
            examples = [self._truncate_example(example, shape) for example in examples]
        views, pixels, queries, classes = zip(*examples)
        texts = list(dict.fromkeys(query.text for lists in (queries, classes) for each in lists for query in each))
        index_of = {text: index for index, text in enumerate(texts)}
        query_count, token_count, box_count, class_count = shape or BatchShape(1, 1, 1, 1)
        token_count = max(
            token_count, *(sum(len(self._tokenize_text(query.text)) for query in each) for each in queries)
        )

        def index_texts(lists: Sequence[list[Expression]], count: int) -> Tensor:
            return pad_rows([np.array([index_of[query.text] for query in each], int) for each in lists], count, PADDING)

        is_literal = [[(q.style or classify_text_style(q.text)) == "literal" for q in each] for each in queries]
        class_targets = _collate_queries(views, classes, class_count, box_count)
        targets = Targets(
            queries=_collate_queries(views, queries, query_count, box_count),
            objects=self._collate_objects(views, box_count, truncate=shape is not None),
            masks=self._collate_masks(views, queries, rng) if self.with_masks else None,
            classes=class_targets,
            exemplars=_sample_exemplars(classes, class_targets, rng) if self.with_exemplars else None,
        )
        tensors = BatchTensors(
            torch.from_numpy(np.stack(pixels)),
            index_texts(queries, query_count),
            index_texts(classes, class_count),
            pad_rows([np.array(flags, bool) for flags in is_literal], query_count),
            targets,
        )
        keys: list[Hashable] = [
            (view.size, view.is_flipped, *((str(tile.source.path), tile.window) for tile in view.tiles))
            for view in views
        ]
        tokens = tensors.pixels_BYX3[..., 0].numel() // self.patch_size**2
        return GroundingBatch(tensors, texts, [self._tokenize_text(text) for text in texts], token_count, keys, tokens)

    def _tokenize_text(self, text: str) -> list[int]:
        if (ids := self._token_ids.get(text)) is None:
            if len(self._token_ids) >= _MAX_CACHED_TEXTS:
                self._token_ids.clear()
            ids = self._token_ids[text] = self.tokenizer(text)
        return ids

    def _truncate_example(self, example: Example, shape: BatchShape) -> Example:
        def select_fitting(queries: list[Expression], count: int, tokens: float) -> list[Expression]:
            kept, boxes = list[Expression](), shape.boxes
            for query in queries:
                length = len(self._tokenize_text(query.text))
                if len(kept) < count and length <= tokens and len(query.targets) <= boxes:
                    kept.append(query)
                    tokens, boxes = tokens - length, boxes - len(query.targets)
            return kept

        queries = select_fitting(example.queries, shape.queries, shape.tokens)
        return example._replace(queries=queries, classes=select_fitting(example.classes, shape.classes, np.inf))

    def _collate_objects(self, views: Sequence[View], count: int, *, truncate: bool) -> ObjectTargets:
        boxes, weights, is_exhaustive = [], [], []
        for view in views:
            record = view.record
            targets = [annotation.target for annotation in record.objects or () if not annotation.is_crowd]
            targets += [target for expression in record.expressions for target in expression.targets]
            labelled = list({target.box: target for target in targets}.values())
            regions = [annotation.target for annotation in record.regions or () if not annotation.is_crowd]
            total = len(labelled) + len(regions)
            kept = min(count, total) if truncate else total
            boxes.append(view.normalize_boxes((labelled + regions)[:kept]))
            weights.append(np.where(np.arange(kept) < len(labelled), 1, _REGION_WEIGHT).astype(np.float32))
            # Regions cover the things outside the classes, so what remains is background.
            is_exhaustive.append(kept == total and (self.ignore_unlabelled or record.regions is not None))
        return ObjectTargets(pad_rows(boxes, count), pad_rows(weights, count), torch.tensor(is_exhaustive))

    def _collate_masks(
        self, views: Sequence[View], queries: Sequence[list[Expression]], rng: random.Random
    ) -> MaskTargets:
        width, height = (side // self.patch_size * MASK_CELLS_PER_PATCH for side in views[0].size)
        coverage_BSYX = np.zeros((len(views), _MASKS_PER_IMAGE, height, width), np.uint8)
        target_BS = np.full((len(views), _MASKS_PER_IMAGE), PADDING)
        for image, (view, of_image) in enumerate(zip(views, queries)):
            targets = [target for query in of_image for target in query.targets]
            # An object counts once, however many queries refer to it.
            masked = list({target.box: index for index, target in enumerate(targets) if target.mask}.values())
            for slot, index in enumerate(rng.sample(masked, min(len(masked), _MASKS_PER_IMAGE))):
                coverage_BSYX[image, slot], target_BS[image, slot] = (
                    view.render_mask(targets[index], (width, height)),
                    index,
                )
        return MaskTargets(torch.from_numpy(coverage_BSYX), torch.from_numpy(target_BS))


def _collate_queries(
    views: Sequence[View], queries: Sequence[list[Expression]], query_count: int, box_count: int
) -> QueryTargets:
    boxes = [view.normalize_boxes([t for query in each for t in query.targets]) for view, each in zip(views, queries)]
    counts = [[len(query.targets) for query in each] for each in queries]
    is_exhaustive = [[query.is_exhaustive for query in each] for each in queries]
    return collate_query_targets(boxes, counts, is_exhaustive, query_count, box_count)


def _sample_exemplars(
    classes: Sequence[list[Expression]], targets: QueryTargets, rng: random.Random
) -> ExemplarTargets:
    """Draw a pool of boxes from every image, and for each image some prompts of its present and absent classes."""
    image_count, pool_size = len(classes), _EXEMPLAR_POOL_PER_IMAGE
    boxes_BM4, query_BM = targets.boxes_BM4.numpy(), targets.query_BM.numpy()
    is_usable_BM = (boxes_BM4[..., 2:] - boxes_BM4[..., :2]).prod(2) > _MIN_EXEMPLAR_AREA
    boxes_BE4, pool = np.tile(np.float32([0, 0, 1, 1]), (image_count, pool_size, 1)), defaultdict(list)
    for image, names in enumerate(classes):
        usable = np.flatnonzero(is_usable_BM[image]).tolist()
        for slot, index in enumerate(rng.sample(usable, min(len(usable), pool_size))):
            boxes_BE4[image, slot] = boxes_BM4[image, index]
            pool[names[query_BM[image, index]].text].append(image * pool_size + slot)
    weights_BXP = np.zeros((image_count, _EXEMPLAR_PROMPTS_PER_IMAGE, image_count * pool_size), np.float32)
    class_BX = np.full((image_count, _EXEMPLAR_PROMPTS_PER_IMAGE), PADDING)
    for image, names in enumerate(classes):
        present, absent = (
            [index for index, name in enumerate(names) if name.text in pool and bool(name.targets) == is_present]
            for is_present in (True, False)
        )
        chosen = rng.sample(present, min(len(present), _EXEMPLAR_PROMPTS_PER_IMAGE // 2))
        chosen += rng.sample(absent, min(len(absent), _EXEMPLAR_PROMPTS_PER_IMAGE - len(chosen)))
        for slot, index in enumerate(chosen):
            available = pool[names[index].text]
            examples = rng.sample(available, min(len(available), rng.randint(1, _MAX_EXAMPLES_PER_PROMPT)))
            weights_BXP[image, slot, examples], class_BX[image, slot] = 1 / len(examples), index
    return ExemplarTargets(*map(torch.from_numpy, (boxes_BE4, weights_BXP, class_BX)))
