"""Extracts the phrases of an English caption that describe one object of a labeled class."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from deixis_grounding.expressions import nouns
from deixis_grounding.expressions.classes import CLASS_SYNONYMS, list_subtypes, map_coco_classes
from deixis_grounding.expressions.vocabulary import load_list

_ARTICLES = frozenset(load_list("grammar", "articles"))
_CLAUSE_ENDS = frozenset((",", *load_list("grammar", "conjunctions")))
_NOUN_FOLLOWERS = _CLAUSE_ENDS.union(
    load_list("grammar", "prepositions"), load_list("grammar", "clause_words"), ["and"]
)
_NON_MODIFIERS = _NOUN_FOLLOWERS.union(
    _ARTICLES,
    load_list("grammar", "numbers"),
    load_list("grammar", "quantifiers"),
    load_list("grammar", "participles"),
    ["of", "or", "there", "other", "another"],
)
_HEAD_WORDS = frozenset(name.split()[-1] for name in nouns.NOUN_BY_NAME)
_PREAMBLE = re.compile(r"(there is|this is|here is|.*\b(photo|photograph|picture|image|view|shot|close ?-?up) of) ")
# A caption's side may be the subject's or the viewer's, and training flips images.
_SIDE = re.compile(r"\b(left|right)")
_MAX_MODIFIERS = 4
_MAX_WORDS = 14


class CaptionPhrase(NamedTuple):
    category: str
    text: str


def extract_phrases(caption: str, categories: tuple[str, ...]) -> list[CaptionPhrase]:
    """Return the subject with its shortest and longest description, and each other object with its adjectives.

    What follows another object is dropped, since it may describe the subject: "a man on a horse holding a flag".
    A noun that fits several of `categories`, as "bike" does, gives one phrase for each.
    """
    text = " ".join(re.findall(r"[\w'-]+|,", re.sub(r"[.;:!?()]", ",", caption.lower())))
    preamble = _PREAMBLE.match(text)
    words = text[preamble.end() if preamble else 0 :].split()
    classes_by_name, phrases = _index_class_names(categories), []
    for start, word in enumerate(words):
        if (start > 0 and word not in _ARTICLES) or not (found := _parse_noun_phrase(words, start, classes_by_name)):
            continue
        noun_end, classes, has_modifiers = found
        ends = _find_subject_ends(words, noun_end) if start == 0 else []
        texts = [" ".join(words[start:end]) for end in ends or [noun_end] * has_modifiers]
        phrases += [CaptionPhrase(name, text) for text in texts if not _SIDE.search(text) for name in classes]
    return phrases


@lru_cache(maxsize=64)
def _index_class_names(categories: tuple[str, ...]) -> dict[str, list[str]]:
    classes_by_name: dict[str, list[str]] = {}
    for category in categories:
        names = [category.lower()]
        if coco_class := map_coco_classes(categories).get(category):
            names += [
                *CLASS_SYNONYMS.get(coco_class, ()),
                *nouns.SYNONYMS.get(coco_class, ()),
                *list_subtypes(coco_class),
            ]
        for name in dict.fromkeys(names):
            classes_by_name.setdefault(name, []).append(category)
    return classes_by_name


def _parse_noun_phrase(
    words: Sequence[str], start: int, classes_by_name: Mapping[str, list[str]]
) -> tuple[int, list[str], bool] | None:
    """Return the index after the noun, the classes that it may mean, and whether it has modifiers."""
    first = start + (words[start] in _ARTICLES)
    for end in range(first + 1, min(first + _MAX_MODIFIERS + 2, len(words)) + 1):
        word, previous = words[end - 1], words[end - 2]
        follows_adjective = end > first + 1 and previous not in _HEAD_WORDS and previous not in classes_by_name
        if word in _NON_MODIFIERS and not (word == "and" and follows_adjective):
            return None
        if _is_noun_end(words, end, is_singular=words[start] in ("a", "an")):
            # The longest name wins: a hot dog is not a dog.
            for name_start in range(first, end):
                if classes := classes_by_name.get(" ".join(words[name_start:end])):
                    return end, classes, name_start > first
            if word in _HEAD_WORDS and word != "orange":
                return None
    return None


def _is_noun_end(words: Sequence[str], end: int, *, is_singular: bool) -> bool:
    """Return whether a noun can end before `words[end]`, unlike "train" in "train station".

    After a singular noun, a word in -s is a verb and not the plural head of a compound.
    """
    if end == len(words) or words[end] in _NOUN_FOLLOWERS:
        return True
    return words[end] not in _HEAD_WORDS and words[end].endswith(("ing", "ed", "ly", *["s"] * is_singular))


def _find_subject_ends(words: Sequence[str], noun_end: int) -> list[int]:
    """Return the first and the last index at which the subject's description can be cut."""
    ends = []
    for end in range(noun_end, min(len(words), _MAX_WORDS) + 1):
        following = words[end : end + 2]
        is_conjoined = following[:1] == ["and"] and (end == noun_end or not _NON_MODIFIERS.isdisjoint(following[1:]))
        is_last = not following or following[0] in _CLAUSE_ENDS or is_conjoined
        is_boundary = words[end - 1] in _HEAD_WORDS and _is_noun_end(words, end, is_singular=False)
        if end > noun_end and (is_last or (is_boundary and following[0] != "and")):
            ends.append(end)
        if is_last:
            break
    return list(dict.fromkeys(ends[:1] + ends[-1:]))
