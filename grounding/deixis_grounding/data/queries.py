"""Builds the queries with which a model is evaluated: a dataset's own expressions, and its class names."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache

from deixis_grounding.data.records import Annotation, Dataset, Expression, ImageRecord

ABSENT = "absent"
ABSENT_RELATED = "absent, related"
"""The kind of an absent class when another class of its supercategory is present: "cat" in an image of a dog."""
CROWD = "crowd"
"""The kind of a class with a crowd region, which only average precision can score."""

_SMALL_AREA_FRACTION = 0.02


def group_by_split(dataset: Dataset, splits: Sequence[str]) -> dict[str, list[ImageRecord]]:
    """Return the records of each of `splits`, or by default of each evaluation split."""
    return {split: dataset.select_records([split]) for split in dataset.select_evaluation_splits(splits)}


def build_queries(record: ImageRecord) -> list[Expression]:
    """Return the record's expressions, followed by one query for each of `get_query_classes(record)`."""
    present = group_by_class(record)
    supercategories = {record.supercategories.get(name) for name in present} - {None}
    return record.expressions + [
        _build_present_query(record, name, present[name])
        if name in present
        else _build_absent_query(name, record.supercategories.get(name) in supercategories)
        for name in get_query_classes(record)
    ]


def build_class_queries(record: ImageRecord) -> list[Expression]:
    """Return one query for each class, except for classes with a crowd region."""
    return [query for query in build_queries(record)[len(record.expressions) :] if query.kind != CROWD]


def group_by_class(record: ImageRecord) -> dict[str, list[Annotation]]:
    groups = defaultdict(list)
    for annotation in record.objects or []:
        groups[annotation.category].append(annotation)
    return dict(groups)


def get_query_classes(record: ImageRecord) -> Sequence[str]:
    return () if record.objects is None else record.categories


@lru_cache(maxsize=8192)
def _build_absent_query(name: str, is_related: bool) -> Expression:
    # Most queries of a detection dataset are these, and they are the same for every image.
    return Expression(name, (), kind=ABSENT_RELATED if is_related else ABSENT, style="literal")


def _build_present_query(record: ImageRecord, name: str, objects: Sequence[Annotation]) -> Expression:
    (x1, y1, x2, y2), (width, height) = objects[0].target.box, record.size or (0, 0)
    if any(annotation.is_crowd for annotation in objects):
        kind = CROWD
    elif len(objects) > 1:
        kind = "several"
    else:
        kind = "alone, small" if (x2 - x1) * (y2 - y1) < _SMALL_AREA_FRACTION * width * height else "alone"
    targets, is_exhaustive = tuple(each.target for each in objects), name not in record.not_exhaustive_categories
    return Expression(name, targets, kind=kind, style="literal", is_exhaustive=is_exhaustive)
