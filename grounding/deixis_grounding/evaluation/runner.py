"""Runs a predictor over labeled images, for `eval` and for validation during training."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from itertools import batched, islice
from typing import Any, Literal, NamedTuple

from deixis_core.reporting.console import show_progress
from deixis_core.training import distributed
from deixis_grounding.data.queries import build_queries
from deixis_grounding.data.records import Expression, ImageRecord
from deixis_grounding.evaluation.detection import compute_detection_limit, is_fully_masked
from deixis_grounding.evaluation.samples import Detection, ImagePredictions, QueryPrediction
from deixis_grounding.inference.predictor import Predictor
from deixis_grounding.inference.prompts import Query
from deixis_grounding.inference.results import Prediction

# Each rank predicts this many images between two exchanges, which bounds memory.
_IMAGES_PER_EXCHANGE = 32

MaskMode = Literal["none", "scored", "accepted"]
"""Which detections get a mask: none, those that mIoU and mask AP use, or also all at or above the threshold."""


class SplitRequest(NamedTuple):
    records: Sequence[ImageRecord]
    masks: MaskMode


def predict_splits(
    predictor: Predictor, splits: Sequence[SplitRequest], threshold: float, **options: Any
) -> Iterator[tuple[int, ImagePredictions]]:
    """Yield the index of the split and the predictions for each record, on every rank.

    An image file that several splits share is encoded once. A prediction holds its top detection and all at or above
    `threshold`. For AP, the predictions for class names also hold the image's top `compute_detection_limit`.
    `options` are passed to `predict_each`.
    """
    rank, world_size = distributed.get_rank(), distributed.get_world_size()
    groups, limits = _group_by_file(splits), [compute_detection_limit(split.records) for split in splits]
    # A record's queries are needed three times, as it passes through the predictor's prefetch queue.
    shard, get_queries = groups[rank::world_size], lru_cache(1024)(build_queries)

    def list_prompts(index: int, record: ImageRecord) -> list[Query]:
        # The class names of each split are ranked among themselves, so that its AP does not depend on other splits.
        queries, class_start = get_queries(record), len(record.expressions)
        return [Query(q.text, q.style, index if i >= class_start else None) for i, q in enumerate(queries)]

    inputs = ((group[0][1].file, [prompt for entry in group for prompt in list_prompts(*entry)]) for group in shard)
    has_classes = any(record.objects is not None for split in splits for record in split.records)
    top_count = max(limits) if has_classes else 0
    outputs = predictor.predict_each(inputs, threshold=threshold, at_least=1, best_of_image=top_count, **options)
    local = (
        [
            _convert_outputs(record, get_queries(record), remaining, threshold, splits[index].masks, limits[index])
            for index, record in group
        ]
        for group, remaining in zip(shard, map(iter, outputs))
    )
    with show_progress("Evaluating", len(groups)) as advance:
        for chunk in batched(groups, _IMAGES_PER_EXCHANGE * world_size):
            gathered = distributed.gather_objects(list(islice(local, _IMAGES_PER_EXCHANGE)))
            for position, group in enumerate(chunk):
                for (index, record), predictions in zip(group, gathered[position % world_size][position // world_size]):
                    yield index, ImagePredictions(record, get_queries(record), predictions)
            advance(len(chunk))


def _group_by_file(splits: Sequence[SplitRequest]) -> list[list[tuple[int, ImageRecord]]]:
    """Return, for each image file, the records that refer to it with the indices of their splits."""
    groups, resolve_directory = defaultdict(list), cache(os.path.realpath)
    for index, split in enumerate(splits):
        for record in split.records:
            directory, name = os.path.split(record.file)
            groups[resolve_directory(directory), name].append((index, record))
    return list(groups.values())


def _convert_outputs(
    record: ImageRecord,
    queries: Sequence[Expression],
    remaining: Iterator[Prediction],
    threshold: float,
    masks: MaskMode,
    max_detections: int,
) -> list[QueryPrediction]:
    """Take the record's outputs from `remaining`, select the detections to keep, and encode the requested masks."""
    outputs, class_start = list(islice(remaining, len(queries))), len(record.expressions)
    # The predictor may return more than `max_detections`, for example that many for each tile.
    scores = sorted([instance.score for output in outputs[class_start:] for instance in output.instances])
    min_class_score = min([threshold, *scores[-max_detections:][:1]])
    counts_in_mask_ap, predictions = is_fully_masked(record), []
    for index, (query, output) in enumerate(zip(queries, outputs, strict=True)):
        min_score = threshold if index < class_start else min_class_score
        instances = output.instances[:1] + [each for each in output.instances[1:] if each.score >= min_score]
        mask_count = sum(each.score >= threshold for each in instances) if masks == "accepted" else 0
        if masks != "none" and query.targets and all(target.mask for target in query.targets):
            mask_count = len(instances) if index >= class_start and counts_in_mask_ap else max(mask_count, 1)
        detections = [Detection(e.box, e.score, e.rle() if i < mask_count else None) for i, e in enumerate(instances)]
        predictions.append(QueryPrediction(detections, threshold, record.name, output.at_limit))
    return predictions
