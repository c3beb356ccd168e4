"""Indexes an image's objects and regions for the expression generator."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from deixis_grounding.data.records import Annotation, ImageRecord
from deixis_grounding.expressions import nouns
from deixis_grounding.expressions.attributes import (
    ATTRIBUTES,
    MAX_ABSENT_PROBABILITY,
    MIN_PRESENT_PROBABILITY,
    UNKNOWN_ATTRIBUTES,
)
from deixis_grounding.expressions.classes import CLASS_SYNONYMS, map_coco_classes
from deixis_grounding.expressions.spatial import NormalizedBox

# "The man on the left" ignores a distant figure further left: one under this fraction of its class's largest area.
_MIN_SALIENT_FRACTION = 0.2
MIN_HOST_COVERAGE = 0.8
"""The fraction of a part or garment that must lie inside its host's box."""


class SceneObject:
    """An annotation with its box as the model sees it."""

    def __init__(self, annotation: Annotation, box: NormalizedBox) -> None:
        self.annotation, self.category, self.box = annotation, annotation.category, box
        self.attributes = UNKNOWN_ATTRIBUTES if annotation.attributes is None else annotation.attributes

    @cached_property
    def attribute_indices(self) -> list[int]:
        """The attribute values that the object has. Only a limb of a person has no others."""
        if self.annotation.attributes is None:
            return []
        indices = np.nonzero(self.attributes >= MIN_PRESENT_PROBABILITY)[0].tolist()
        return [] if any(ATTRIBUTES[index].type.name == "limb" for index in indices) else indices

    def lacks_attribute(self, index: int, max_probability: float = MAX_ABSENT_PROBABILITY) -> bool:
        return self.attributes.item(index) <= max_probability


class GeneratedText(NamedTuple):
    text: str
    targets: Sequence[SceneObject] = ()
    is_exhaustive: bool = True


class Scene:
    """The labels of one image, with the boxes mirrored if `is_flipped`."""

    def __init__(self, record: ImageRecord, is_flipped: bool = False) -> None:
        self.record, self._is_flipped = record, is_flipped
        self._coco_classes = map_coco_classes(record.categories)
        self._wrapped: dict[Annotation, SceneObject] = {}
        by_category = group_by_category(record.objects or ())
        self.objects = {name: self.wrap_all(group) for name, group in by_category.items()}
        self.salient = {name: self.wrap_all(select_salient(group)) for name, group in by_category.items()}
        self.subjects = [each for group in self.salient.values() for each in group if not each.annotation.is_crowd]
        """The objects that a singular expression may refer to."""

    def wrap_all(self, annotations: Iterable[Annotation]) -> list[SceneObject]:
        """Return the one `SceneObject` of each annotation."""
        return [self._wrapped.get(each) or self._build_object(each) for each in annotations]

    def _build_object(self, annotation: Annotation) -> SceneObject:
        (x1, y1, x2, y2), (width, height) = annotation.target.box, self.record.image_size
        if self._is_flipped:
            x1, x2 = width - x2, width - x1
        box = NormalizedBox(x1 / width, y1 / height, x2 / width, y2 / height)
        self._wrapped[annotation] = SceneObject(annotation, box)
        return self._wrapped[annotation]

    def get_coco_class(self, category: str) -> str:
        """Return the COCO class that `category` means, or "" for any other class."""
        return self._coco_classes.get(category, "")

    def get_synonyms(self, category: str) -> tuple[str, ...]:
        return CLASS_SYNONYMS.get(self.get_coco_class(category), ())

    def is_exhaustive(self, category: str) -> bool:
        """Return whether every object of a present class has a box of its own."""
        has_crowd = any(each.annotation.is_crowd for each in self.objects[category])
        return not has_crowd and category not in self.record.not_exhaustive_categories

    @cached_property
    def regions_by_name(self) -> dict[str, list[Annotation]]:
        return group_regions_by_name(self.record)

    @cached_property
    def regions(self) -> list[Annotation]:
        """The regions that have a name."""
        return [
            each for each in self.record.regions or () if each.category in self.regions_by_name and not each.is_crowd
        ]

    @cached_property
    def region_scores_by_type(self) -> dict[str, dict[str, float]]:
        """The highest score of each region category, by noun type. One outside the vocabulary counts as an object."""
        groups = defaultdict[str, dict[str, float]](dict)
        for region in self.regions:
            scores = groups[nouns.NOUN_TYPES.get(region.category, "object")]
            scores[region.category] = max(region.score, scores.get(region.category, 0))
        return dict(groups)

    @cached_property
    def present_names(self) -> set[str]:
        """The names that refer to an object or region of the image."""
        names = {name for each in self.objects for name in (each, each.lower(), *self.get_synonyms(each))}
        return names.union(self.regions_by_name)

    @cached_property
    def absent_classes(self) -> list[str]:
        return [name for name in self.record.categories if name not in self.present_names]

    def find_host(self, region: SceneObject) -> SceneObject | None:
        """Return the object that a part belongs to or that wears a garment, if exactly one can."""
        host_nouns = nouns.HOSTS.get(region.category, ())
        hosts = [
            each
            for name, group in self.objects.items()
            if self.get_coco_class(name) in host_nouns
            for each in group
            if region.box.area < each.box.area and region.box.compute_coverage(each.box) > MIN_HOST_COVERAGE
        ]
        return hosts[0] if len(hosts) == 1 and not hosts[0].annotation.is_crowd else None


def group_by_category(annotations: Iterable[Annotation]) -> dict[str, list[Annotation]]:
    groups = defaultdict(list)
    for annotation in annotations:
        groups[annotation.category].append(annotation)
    return dict(groups)


def group_regions_by_name(record: ImageRecord) -> dict[str, list[Annotation]]:
    """Return every labeled box that each name of a region fits: "sign" also fits a street sign and a stop sign.

    The dataset's own classes are left out, since its objects alone define them.
    """
    groups = defaultdict(list)
    for region in record.regions or ():
        if region.category and not region.is_crowd:
            for name in nouns.list_names(region.category):
                groups[name].append(region)
    if groups:
        coco_classes = map_coco_classes(record.categories)
        for annotation in record.objects or ():
            coco_class = coco_classes.get(annotation.category, "")
            for name in {*CLASS_SYNONYMS.get(coco_class, ()), *nouns.HYPERNYMS.get(coco_class, ())}:
                if name in groups and not annotation.is_crowd:
                    groups[name].append(annotation)
        for name in groups.keys() & record.categories:
            del groups[name]
    return dict(groups)


def compute_box_area(annotation: Annotation) -> float:
    """Return the area in square pixels."""
    x1, y1, x2, y2 = annotation.target.box
    return (x2 - x1) * (y2 - y1)


def select_salient(annotations: Sequence[Annotation]) -> list[Annotation]:
    """Return those of several similar objects that are large enough for a singular expression to mean them."""
    areas = [compute_box_area(annotation) for annotation in annotations]
    min_area = _MIN_SALIENT_FRACTION * max(areas)
    return [annotation for annotation, area in zip(annotations, areas) if area >= min_area]
