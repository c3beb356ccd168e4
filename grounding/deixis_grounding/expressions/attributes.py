"""The attributes of `vocabulary/attributes.toml`. An object has a vector with one probability for each value."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from deixis_grounding.expressions.vocabulary import load_table, load_vocabulary, split_list

# Between these probabilities a value is uncertain, and neither describes an object nor excludes it.
MIN_PRESENT_PROBABILITY = 0.5
MAX_ABSENT_PROBABILITY = 0.2


@dataclass(frozen=True, eq=False)
class AttributeType:
    """Mutually exclusive labels, such as colors. The data file documents the fields."""

    name: str
    classes: frozenset[str] | None
    excluded: tuple[str, ...]
    prompts: tuple[str, ...]
    labels: tuple[str, ...]
    """Every label of the softmax, including those that no text mentions."""
    is_noun: bool
    is_annotated: bool
    weight: float
    role: str
    fact: str
    negations: tuple[str, ...]

    def applies_to(self, coco_class: str) -> bool:
        return coco_class not in ("person", *self.excluded) if self.classes is None else coco_class in self.classes


@dataclass(frozen=True, eq=False)
class AttributeValue:
    type: AttributeType
    labels: tuple[str, ...]
    """The labels of its type under which the value holds. The first one names it."""
    forms: tuple[str, ...]


def _parse_values(name: str, table: dict[str, Any]) -> list[AttributeValue]:
    values: list[tuple[tuple[str, ...], tuple[str, ...]]] = []
    for entry in split_list(table.get("labels", "")):
        names, forms = entry.split("|"), split_list(table.get("forms", ""))
        values.append(((names[0],), tuple(form.replace("#", each) for each in names for form in forms)))
    values += [(split_list(labels), split_list(forms)) for labels, forms in table.get("compound", {}).items()]
    labels = [label for own_labels, _ in values for label in own_labels] + [*split_list(table.get("other_labels", ""))]
    groups = load_table("classes", "groups")
    classes = [each for entry in split_list(table.get("classes", "")) for each in groups.get(entry, (entry,))]
    attribute_type = AttributeType(
        name,
        frozenset(classes) or None,
        split_list(table.get("excluded", "")),
        split_list(table["prompts"]),
        tuple(dict.fromkeys(labels)),
        table.get("is_noun", False),
        table.get("is_annotated", False),
        table.get("weight", 1),
        table.get("role", ""),
        table.get("fact", "#"),
        split_list(table.get("negations", "")),
    )
    return [AttributeValue(attribute_type, *value) for value in values]


ATTRIBUTES = tuple(value for item in load_vocabulary("attributes").items() for value in _parse_values(*item))
ATTRIBUTE_TYPES = {value.type.name: value.type for value in ATTRIBUTES}
VALUE_INDICES = {
    name: [index for index, value in enumerate(ATTRIBUTES) if value.type.name == name] for name in ATTRIBUTE_TYPES
}
"""The entries of an attribute vector that belong to each type."""
UNKNOWN_ATTRIBUTES = np.full(len(ATTRIBUTES), np.nan, dtype=np.float16)


def parse_attributes(attributes: Any) -> np.ndarray | None:
    """Return the read-only attribute vector for an annotation's `attributes`, or None if they set no value.

    Args:
        attributes: A list of words, such as ["red", "wooden"], or a mapping with a "color" key, as CVAT writes.
    """
    if isinstance(attributes, dict):
        return encode_words((str(attributes.get("colour") or attributes.get("color")),), ("color",))
    if isinstance(attributes, list):
        return encode_words(tuple(map(str, attributes)), tuple(ATTRIBUTE_TYPES))
    return None


@lru_cache(maxsize=4096)
def encode_words(words: tuple[str, ...], type_names: tuple[str, ...]) -> np.ndarray | None:
    """Return the read-only attribute vector that `words` set among the given types, or None if they set no value.

    A type for which they name several labels, as in "black" and "white", stays unknown.
    """
    normalized = {word.strip().lower().replace("grey", "gray") for word in words}
    vector = UNKNOWN_ATTRIBUTES.copy()
    for name in type_names:
        labels = [label for label in ATTRIBUTE_TYPES[name].labels if label.removeprefix("a ") in normalized]
        if ATTRIBUTE_TYPES[name].is_annotated and len(labels) == 1:
            vector[VALUE_INDICES[name]] = [labels[0] in ATTRIBUTES[index].labels for index in VALUE_INDICES[name]]
    vector.flags.writeable = False
    return None if np.isnan(vector).all() else vector


def merge_attributes(preferred: np.ndarray | None, fallback: np.ndarray) -> np.ndarray:
    """Return `preferred` with its unknown entries filled from `fallback`."""
    return fallback if preferred is None else np.where(np.isnan(preferred), fallback, preferred)
