"""The open vocabulary of `vocabulary/nouns.toml`: synonyms, hypernyms, parts and confusable nouns."""

from collections import defaultdict
from functools import lru_cache
from typing import Literal

from deixis_grounding.expressions.vocabulary import load_list, load_table, load_vocabulary, split_list

NounType = Literal["object", "clothing", "stuff", "part"]

COCO_CLASSES = load_list("classes", "coco")

NOUN_TYPES: dict[str, NounType] = {}
SYNONYMS: dict[str, tuple[str, ...]] = {}
"""All names of each noun, starting with its own. Those of a COCO class include its subtypes: "duck" for "bird"."""
CONFUSABLE_NOUNS: dict[str, tuple[str, ...]] = {}
HOSTS: dict[str, set[str]] = defaultdict(set)
"""The nouns that each part or garment can belong to."""
HYPERNYMS: dict[str, list[str]] = defaultdict(list)
_HYPONYMS = load_table("nouns", "hyponyms")


def _load_nouns() -> None:
    listed_types: tuple[NounType, ...] = ("object", "clothing", "stuff")
    for noun_type in listed_types:
        for group in load_vocabulary("nouns")[noun_type]:
            synonyms = {names[0]: names for entry in split_list(group) if (names := tuple(entry.split("|")))}
            SYNONYMS.update(synonyms)
            for noun in synonyms:
                NOUN_TYPES[noun] = noun_type
                CONFUSABLE_NOUNS[noun] = tuple(other for other in synonyms if other != noun)
                if noun_type == "clothing":
                    HOSTS[noun].add("person")
    for hosts, parts in load_table("nouns", "parts").items():
        for part in parts:
            NOUN_TYPES.setdefault(part, "part")
            SYNONYMS.setdefault(part, (part,))
            HOSTS[part].update(split_list(hosts))
    for hypernym, hyponyms in _HYPONYMS.items():
        for noun in hyponyms:
            HYPERNYMS[noun].append(hypernym)


_load_nouns()

NOUNS = tuple(NOUN_TYPES)
"""One name for each noun, so that no two compete for the same box."""
NOUN_BY_NAME = {name: noun for noun, names in SYNONYMS.items() for name in names} | {noun: noun for noun in NOUNS}


@lru_cache(maxsize=8192)
def find_noun(name: str) -> str | None:
    """Return the noun that a class name spells, or None: "Traffic-Lights" is "traffic light"."""
    folded = " ".join(name.lower().replace("-", " ").replace("_", " ").split())
    spellings = (name.lower(), folded, folded.removesuffix("s"), folded.removesuffix("es"))
    return next((NOUN_BY_NAME[spelling] for spelling in spellings if spelling in NOUN_BY_NAME), None)


@lru_cache(maxsize=8192)
def list_names(noun: str) -> tuple[str, ...]:
    """Return the distinct names that are true of every instance of `noun`: itself, its synonyms and its hypernyms."""
    synonyms = () if noun in COCO_CLASSES else SYNONYMS.get(noun, ())
    return tuple(dict.fromkeys((noun, *synonyms, *HYPERNYMS.get(noun, ()))))


def list_related_nouns(noun: str) -> list[str]:
    """Return the nouns that share a name with `noun`: itself, its hypernyms, its hyponyms and their other hyponyms."""
    return [each for name in list_names(noun) for each in (name, *_HYPONYMS.get(name, ())) if each in NOUN_TYPES]
