"""Decides which of a dataset's classes have COCO's meaning. Synonyms, groups and most attributes need it."""

import re
from functools import lru_cache

from deixis_grounding.expressions.attributes import ATTRIBUTE_TYPES, ATTRIBUTES, AttributeType
from deixis_grounding.expressions.grammar import is_negated_name
from deixis_grounding.expressions.nouns import COCO_CLASSES
from deixis_grounding.expressions.vocabulary import load_list, load_table

CLASS_GROUPS = load_table("classes", "groups")
CLASS_SYNONYMS = load_table("classes", "synonyms")
_AMBIGUOUS_CLASSES = frozenset(load_list("classes", "ambiguous"))
_COLORS = frozenset(("grey", *ATTRIBUTE_TYPES["color"].labels))


def list_subtypes(coco_class: str) -> list[str]:
    """Return the nouns that an attribute can replace the class name with, such as "woman" for "person"."""
    values = (value for value in ATTRIBUTES if value.type.is_noun and value.type.applies_to(coco_class))
    return list(dict.fromkeys(form for value in values for form in value.forms))


PERSON_NOUNS = frozenset((*list_subtypes("person"), *load_list("grammar", "people"))) - {"person"}


@lru_cache(maxsize=64)
def map_coco_classes(categories: tuple[str, ...]) -> dict[str, str]:
    """Return the vocabulary's spelling of each of `categories` that has the vocabulary's meaning."""
    names = {category.lower() for category in categories}
    if 2 * len(names.intersection(COCO_CLASSES)) >= len(COCO_CLASSES):
        known = set(COCO_CLASSES)
    elif names.issubset(COCO_CLASSES) or names.issubset(CLASS_GROUPS["shape"]):
        known = names - _AMBIGUOUS_CLASSES
    else:
        known = {"person"}
    # Beside a class such as "child" or "player", "person" means everyone who is neither.
    if not names.isdisjoint(PERSON_NOUNS):
        known.discard("person")
    return {category: category.lower() for category in categories if category.lower() in known}


@lru_cache(maxsize=4096)
def list_attribute_types(category: str, coco_class: str) -> tuple[AttributeType, ...]:
    """Return the attribute types that can describe `category`. `coco_class` is empty for a custom class."""
    if coco_class:
        return tuple(each for each in ATTRIBUTE_TYPES.values() if each.applies_to(coco_class))
    name = category.lower()
    has_color = not _COLORS.isdisjoint(re.findall(r"[a-z]+", name))
    if has_color or name in PERSON_NOUNS or name in ("person", "people") or is_negated_name(name):
        return ()
    return tuple(each for each in ATTRIBUTE_TYPES.values() if each.classes is None)
