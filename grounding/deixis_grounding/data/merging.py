"""Merges the records that several datasets have for one image, so that one forward pass serves all of its labels."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from deixis_core.data.held_out import group_identical_images
from deixis_core.garbage_collection import pause_garbage_collection
from deixis_core.reporting.console import log_info
from deixis_grounding.box_ops import compute_pairwise_iou
from deixis_grounding.data.formats.fields import map_spellings
from deixis_grounding.data.orientation import transform_labels
from deixis_grounding.data.records import Annotation, Expression, ImageRecord, Target, stack_boxes
from deixis_grounding.matching import match_greedily, rank_pairs

# Two datasets that label one class in one image mean the same objects, however loosely each drew them.
_SAME_OBJECT_IOU = 0.5
# An expression has no class, so only its box distinguishes a rider from the horse.
_SAME_TARGET_IOU = 0.85


@pause_garbage_collection()
def merge_shared_images(
    datasets: Sequence[Sequence[ImageRecord]], weights: Sequence[float] = ()
) -> list[list[ImageRecord]]:
    """Return `datasets` with one record for each image, in the first dataset of the highest weight that has it.

    A dataset of `regions` alone adds them to the other datasets' images, and keeps none. The inputs are not modified.
    """
    weights = weights or [1] * len(datasets)
    record_weights = {record: weight for records, weight in zip(datasets, weights) for record in records}
    groups = defaultdict(list)
    for record, group_id in zip(record_weights, group_identical_images([record.file for record in record_weights])):
        groups[group_id].append(record)
    merged, supercategory_cache = {}, dict[tuple[int, int], Mapping[str, str]]()
    for group in groups.values():
        if owners := [record for record in group if record.objects is not None or record.expressions]:
            owner = max(owners, key=record_weights.__getitem__)
            merged[owner] = _merge_records(group, supercategory_cache) if len(group) > 1 else owner
    if len(merged) < len(groups):
        log_info(f'Skipped {len(groups) - len(merged):,} images that only files with "exhaustive": false list.')
    return [[merged[record] for record in records if record in merged] for records in datasets]


def _merge_records(
    records: Sequence[ImageRecord], supercategory_cache: dict[tuple[int, int], Mapping[str, str]]
) -> ImageRecord:
    """Return one record with the labels of all, for the largest of their files."""
    largest = max(records, key=lambda record: record.image_size[0] * record.image_size[1])
    size = largest.image_size
    merged = replace(largest, expressions=list(largest.expressions))
    for record in (
        each if each.size == size else transform_labels(each, size) for each in records if each is not largest
    ):
        merged.expressions += record.expressions
        if record.regions is not None:
            merged.regions = (merged.regions or []) + record.regions
        if record.objects is not None:
            _merge_objects(merged, record)
        if record.supercategories and not merged.supercategories:
            merged.supercategories = record.supercategories
        elif record.supercategories:
            # All images of two datasets share one mapping, which may have thousands of entries.
            if (key := (id(merged.supercategories), id(record.supercategories))) not in supercategory_cache:
                supercategory_cache[key] = {**record.supercategories, **merged.supercategories}
            merged.supercategories = supercategory_cache[key]
    if merged.objects and merged.expressions:
        _link_expressions(merged, list(merged.objects))
    return merged


def _merge_objects(merged: ImageRecord, other: ImageRecord) -> None:
    """Add the classes and objects of `other` to `merged`. Matching objects become one, with the first one's box."""
    if merged.objects is None:
        merged.objects, merged.categories = other.objects, other.categories
        merged.not_exhaustive_categories = other.not_exhaustive_categories
        return
    spellings = map_spellings(merged.categories + other.categories)
    objects = list(merged.objects)
    additions = [replace(each, category=spellings[each.category]) for each in other.objects or ()]
    first_classes, other_classes = ([each.category for each in group] for group in (objects, additions))
    ious = compute_pairwise_iou(stack_boxes(a.target for a in objects), stack_boxes(a.target for a in additions))
    is_same_class = np.array(first_classes, dtype=object)[:, None] == np.array(other_classes, dtype=object)
    matches = match_greedily(rank_pairs(ious * is_same_class, _SAME_OBJECT_IOU))
    for row, column in matches.items():
        objects[row] = _combine_annotations(objects[row], additions[column])
    matched = set(matches.values())
    merged.objects = objects + [each for column, each in enumerate(additions) if column not in matched]
    # A class is complete if either dataset has labeled all of its objects, and has found any.
    other_partial = {spellings[name] for name in other.not_exhaustive_categories}
    complete = (set(first_classes) - merged.not_exhaustive_categories) | (set(other_classes) - other_partial)
    merged.not_exhaustive_categories = (merged.not_exhaustive_categories | other_partial) - complete
    if len(categories := tuple(dict.fromkeys(spellings.values()))) > len(merged.categories):
        merged.categories = categories


def _combine_annotations(first: Annotation, second: Annotation) -> Annotation:
    return replace(
        first,
        target=_fill_mask(first.target, second.target),
        is_crowd=first.is_crowd or second.is_crowd,
        attributes=second.attributes if first.attributes is None else first.attributes,
        score=max(first.score, second.score),
        relations=first.relations or second.relations,
    )


def _link_expressions(record: ImageRecord, objects: list[Annotation]) -> None:
    """Replace each expression target that matches an object by that object's target, which gains a missing mask."""
    targets = [target for expression in record.expressions for target in expression.targets]
    ious = compute_pairwise_iou(stack_boxes(targets), stack_boxes(each.target for each in objects))
    # Several expressions may refer to one object, but two targets of one expression may not.
    owners = [index for index, expression in enumerate(record.expressions) for _ in expression.targets]
    pairs = rank_pairs(ious, _SAME_TARGET_IOU)
    matches = match_greedily((row, (owners[row], column)) for row, column in pairs if not objects[column].is_crowd)
    for row, (_, column) in matches.items():
        if targets[row].mask and not objects[column].target.mask:
            objects[column] = replace(objects[column], target=_fill_mask(objects[column].target, targets[row]))
    linked = (objects[matches[row][1]].target if row in matches else target for row, target in enumerate(targets))
    record.objects = objects
    # `replace` would take three times as long, for hundreds of thousands of expressions.
    record.expressions = [
        Expression(e.text, tuple(islice(linked, len(e.targets))), e.split, e.kind, e.origin, e.style, e.is_exhaustive)
        for e in record.expressions
    ]


def _fill_mask(target: Target, source: Target) -> Target:
    return replace(target, mask=source.mask) if source.mask and not target.mask else target
