"""Rewrites a sentence so that it is true of the horizontally flipped image."""

import re
from collections.abc import Iterator
from difflib import get_close_matches
from functools import cache, lru_cache
from typing import Any

from deixis_grounding.expressions.vocabulary import load_list, load_vocabulary

_OPPOSITE_SIDES = {a: b for pair in load_list("grammar", "sides") for a, b in (pair.split(), pair.split()[::-1])}
_OTHER_DIRECTIONS = frozenset(load_list("grammar", "other_directions"))
_WORD = re.compile(r"\w[\w']*")
# "Right behind him" names no side, although "on the right behind him" does.
_NOT_A_SIDE = re.compile(
    r"(?<!\bon )(?<!\bto )(?<!\bat )(?<!the )(?<!far )(?<!top )(?<!from )(?<!bottom )"
    r"\bright (next|behind|in|above|below|under|underneath|by|beside|at|on|there|here|over|up|near|before|after)\b"
    r"|\bleft (over|behind)\b|\b(one|two|three|four|five|seven|eight|nine|ten|eleven|o) clock"
)


@lru_cache(maxsize=2**16)
def flip_sentence(text: str) -> str | None:
    """Return `text` with left and right exchanged, or None if its meaning in a flipped image is uncertain.

    It is uncertain if the text is not English, or has a number (a clock direction, or writing that the flip mirrors),
    a compass direction, a misspelled side, or a "right" that may not be a side.
    """
    lowercase = text.lower()
    words = _WORD.findall(lowercase)
    is_english = 2 * sum(word.removesuffix("s") in _list_stems() for word in words) > len(words)
    if not is_english or any(map(_is_possible_direction, words)) or _NOT_A_SIDE.search(lowercase):
        return None
    return _WORD.sub(lambda match: _OPPOSITE_SIDES.get(match[0].lower(), match[0]), text)


@lru_cache(maxsize=2**15)
def _is_possible_direction(word: str) -> bool:
    if word in _OTHER_DIRECTIONS or not word.isascii():
        return True
    if word in list_known_words():
        return False
    return bool(re.search(r"left|right|clock|\d", word) or get_close_matches(word, ("left", "right"), cutoff=0.74))


@cache
def list_known_words() -> frozenset[str]:
    """Return the English words of the vocabulary files."""
    tables = [load_vocabulary(name) for name in ("attributes", "classes", "grammar", "nouns", "templates")]
    words = {word for text in _iterate_strings(tables) for word in _WORD.findall(text)}
    return frozenset(words - _OTHER_DIRECTIONS)


@cache
def _list_stems() -> frozenset[str]:
    return frozenset(word.removesuffix("s") for word in list_known_words())


def _iterate_strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iterate_strings(item)
