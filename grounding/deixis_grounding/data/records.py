"""The in-memory form of labeled images, which is the same for every dataset format."""

import hashlib
import json
import marshal
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any, Literal

import numpy as np

from deixis_core.data.digests import compute_content_digest
from deixis_core.data.discovery import get_file_name, select_splits
from deixis_core.data.images import Size
from deixis_core.data.splits import UNSPLIT, normalize_split_name

Box = tuple[float, float, float, float]
"""x1, y1, x2, y2 in pixels of the upright image."""
Segmentation = list[Sequence[float]] | dict[str, Any]
"""COCO polygons, each a flat sequence of x, y pairs, or compressed or uncompressed RLE."""
Style = Literal["literal", "referring"]
"""How a text is interpreted: "red shirt" means the shirt if literal, and its wearer if referring."""


@dataclass(frozen=True, slots=True)
class Target:
    """A ground-truth box and its optional mask."""

    box: Box
    mask: Segmentation | None
    origin: str
    """The file and record that it was read from, for error messages."""


@dataclass(frozen=True, slots=True)
class Expression:
    """A text query and the targets that it refers to. Empty `targets` mean that nothing in the image matches."""

    text: str
    targets: tuple[Target, ...]
    split: str = UNSPLIT
    kind: str | None = None
    """The group under which scores are also reported."""
    origin: str = ""
    style: Style | None = None
    """None lets the model infer the style from the text."""
    is_exhaustive: bool = True
    """False if the image may hold further matches that are not among `targets`."""


@dataclass(slots=True, eq=False)
class Annotation:
    """One object of a detection dataset."""

    target: Target
    category: str
    is_crowd: bool = False
    attributes: np.ndarray | None = None
    """The probability of each entry of `ATTRIBUTES`, or NaN where it is unknown."""
    score: float = 1.0
    """The confidence in the label, which is below 1 for a pseudo-label."""
    relations: tuple[tuple[str, str], ...] = ()
    """Pairs of a predicate and the other object's name, such as ("on", "table")."""
    is_pseudo_label: bool = False

    def with_target(self, target: Target) -> "Annotation":
        """Return a copy that has `target`. This is several times faster than `dataclasses.replace`."""
        return Annotation(
            target, self.category, self.is_crowd, self.attributes, self.score, self.relations, self.is_pseudo_label
        )


@dataclass(slots=True, eq=False)
class ImageRecord:
    """One image with all of its labels."""

    name: str
    """The image's file name as the annotations write it."""
    origin: str
    size: Size | None = None
    path: Path | None = None
    expressions: list[Expression] = field(default_factory=list)
    objects: list[Annotation] | None = None
    """Detection labels, or None if the dataset has only expressions."""
    categories: tuple[str, ...] = ()
    """The classes that were checked in this image, so that one without objects is known to be absent.

    This is the dataset's class list, except in a federated dataset such as LVIS, where it varies between images.
    """
    not_exhaustive_categories: frozenset[str] = frozenset()
    """The members of `categories` that have objects, and may have further unlabeled ones."""
    supercategories: Mapping[str, str] = field(default_factory=dict)
    """The supercategory of each class that has one."""
    regions: list[Annotation] | None = None
    """Sparse labels, from a model or a non-exhaustive file, which imply no absence. An unnamed one has category ""."""
    pseudo_negative_categories: tuple[str, ...] = ()
    """Nouns outside `categories` that a model judged to be absent, with the hard negatives first."""
    captions: tuple[str, ...] = ()
    """Captions of the whole image."""
    phrases: tuple[Expression, ...] = ()
    """Phrases of the captions, each grounded to one of `objects`."""
    split: str = UNSPLIT
    """The split of `objects` and `regions`. Each expression has its own."""

    @property
    def splits(self) -> set[str]:
        expression_splits = {expression.split for expression in self.expressions}
        return expression_splits if self.objects is None and self.regions is None else expression_splits | {self.split}

    @property
    def negative_categories(self) -> tuple[str, ...]:
        """The classes that are verified to be absent, as in LVIS's `neg_category_ids`."""
        present = {annotation.category for annotation in self.objects or ()}
        return tuple(name for name in self.categories if name not in present)

    @property
    def file(self) -> Path:
        """`path`, which is set once `validate_records` has passed."""
        assert self.path is not None
        return self.path

    @property
    def image_size(self) -> Size:
        """`size`, which is set once `validate_records` has passed."""
        assert self.size is not None
        return self.size

    def iterate_targets(self, *, with_regions: bool = False) -> Iterator[Target]:
        """Yield the targets of the objects and then of the expressions. A shared target is yielded repeatedly."""
        for annotation in chain(self.objects or (), (with_regions and self.regions) or ()):
            yield annotation.target
        for expression in self.expressions:
            yield from expression.targets

    def map_targets(self, transform: Callable[[Target], Target | None]) -> "ImageRecord":
        """Return a copy with `transform` applied once to each distinct target, so shared targets stay shared.

        Where `transform` returns None, the object or region is dropped, and so is an expression that loses all targets.
        """
        distinct = {id(target): target for target in self.iterate_targets(with_regions=True)}
        results = {key: transform(target) for key, target in distinct.items()}
        expressions = []
        for expression in self.expressions:
            targets = tuple(result for target in expression.targets if (result := results[id(target)]))
            if targets or not expression.targets:
                expressions.append(replace(expression, targets=targets))
        objects, regions = (
            labels and [each.with_target(result) for each in labels if (result := results[id(each.target)])]
            for labels in (self.objects, self.regions)
        )
        return replace(self, expressions=expressions, objects=objects, regions=regions)


@dataclass(frozen=True)
class Dataset:
    """The records of one `--data` path."""

    path: Path
    format: str
    records: list[ImageRecord]
    files: tuple[Path, ...] = ()
    """The annotation files, or the root directory for a format with one file per image."""
    image_directory: Path | None = None
    """The image directory, if the annotations name one."""
    is_federated: bool = False
    """Whether each image was checked for only some of the classes."""

    @property
    def splits(self) -> list[str]:
        """The split names, with `val` first."""
        names = {split for record in self.records for split in record.splits}
        return sorted(names, key=lambda name: (name != "val", name))

    def select_evaluation_splits(self, requested: Sequence[str] = ()) -> list[str]:
        """Return the `requested` splits, or by default all that are not training splits."""
        return select_splits(self.splits, [normalize_split_name(split) for split in requested], self.path)

    def select_records(self, splits: Sequence[str]) -> list[ImageRecord]:
        """Return the records in `splits`. One that also has expressions of other splits is copied without those."""
        selected = []
        for record in self.records:
            expressions = [each for each in record.expressions if each.split in splits]
            if expressions or (record.split in splits and (record.objects is not None or record.regions is not None)):
                is_complete = len(expressions) == len(record.expressions)
                selected.append(record if is_complete else replace(record, expressions=expressions))
        return selected


def stack_boxes(items: Iterable[Any]) -> np.ndarray:
    """Return the `box` of each item, such as a `Target`, in a float64 array of shape (N, 4)."""
    return np.array([item.box for item in items], dtype=np.float64).reshape(-1, 4)


def compute_label_digest(records: Sequence[ImageRecord]) -> str:
    """Hash the file names, texts, classes and boxes, independently of their order, format and location."""

    def format_row(name: str, text: str, targets: Sequence[Target]) -> str:
        return json.dumps([name, text, sorted([round(value, 2) for value in target.box] for target in targets)])

    rows = []
    for record in records:
        name = get_file_name(record.name)
        rows += [format_row(name, each.text, each.targets) for each in record.expressions]
        rows += [format_row(name, each.category.lower(), [each.target]) for each in record.objects or []]
    return hashlib.sha256("\n".join(sorted(rows)).encode()).hexdigest()[:16]


def compute_training_digest(records: Sequence[ImageRecord]) -> str:
    """Hash the image files and their labels, in order. Runs store the result, and compare it when they resume."""
    digest = hashlib.sha256(compute_content_digest([record.file for record in records]).encode())
    previous = ImageRecord("", "")
    for record in records:
        # Most records share one class list, which is hashed only where it changes.
        row = (
            record.categories != previous.categories and record.categories,
            record.supercategories is not previous.supercategories and sorted(record.supercategories.items()),
            sorted(record.not_exhaustive_categories),
            record.captions,
            [(each.text, len(each.targets), each.style) for each in record.expressions],
            [
                None
                if labels is None
                else [(a.category, a.is_crowd, a.attributes, a.score, a.relations) for a in labels]
                for labels in (record.objects, record.regions)
            ],
            [(target.box, target.mask) for target in record.iterate_targets(with_regions=True)],
        )
        # Version 2 of the format does not depend on object identity, and writes arrays as their bytes.
        digest.update(marshal.dumps(row, 2))
        previous = record
    return digest.hexdigest()[:16]
