"""Tells a literal name from a referring expression. The model gets each text's style as an input."""

import re
from functools import lru_cache
from itertools import pairwise

from deixis_grounding.data.records import Style
from deixis_grounding.expressions.nouns import NOUN_BY_NAME, find_noun
from deixis_grounding.expressions.vocabulary import load_list


def _load_words(*keys: str) -> frozenset[str]:
    return frozenset(word for key in keys for word in load_list("grammar", key))


_DETERMINERS = _load_words("articles", "numbers", "quantifiers")
_REFERRING_WORDS = _load_words("prepositions", "clause_words", "conjunctions", "selectors")
_SELECTOR_NOUNS, _PEOPLE = _load_words("selector_nouns"), _load_words("people")
_NOUN_PHRASE_OPENERS = _DETERMINERS - {"one"} | {"and"}
_ARTICLES_AND_PARTICIPLES = _load_words("articles", "participles")
_MAX_WORDS = 5


@lru_cache(maxsize=2**16)
def classify_text_style(text: str) -> Style:
    """Return "literal" if `text` is a bare noun phrase, and "referring" otherwise.

    A literal text means the thing that it names: "red shirt", "the pillows", "handle of the cup", "the dog's ear",
    "two dogs". A position, a preposition other than "of", a verb or a negation makes a text referring.
    """
    words = re.findall(r"\w[\w'-]*", text.lower().replace("\u2019", "'").replace("_", " "))
    noun_phrases = f" {' '.join(words)} ".split(" of ")
    return "literal" if all(_is_bare_noun_phrase(each.split()) for each in noun_phrases) else "referring"


def _is_bare_noun_phrase(words: list[str]) -> bool:
    # After a content word, either starts a clause: "a player pitching a ball", "one holding flowers".
    for word, following in pairwise(words):
        if word not in _NOUN_PHRASE_OPENERS and following in _ARTICLES_AND_PARTICIPLES:
            return False
    words = _join_compounds([word for word in words if word not in _DETERMINERS])
    if len(words) > _MAX_WORDS:
        return False
    # "The red top" is a garment, and "zebra top" is the zebra at the top.
    if words and words[-1] in _SELECTOR_NOUNS and not (len(words) > 1 and _is_noun(words[-2])):
        words = words[:-1]
    if not _REFERRING_WORDS.isdisjoint(words):
        return False
    for word, following in pairwise(words):
        is_participle = following.endswith("ing") and not find_noun(following)
        if (word in _PEOPLE and following not in ("and", "or")) or (is_participle and _is_noun(word)):
            return False
    return True


def _is_noun(word: str) -> bool:
    return word != "orange" and (word in _PEOPLE or word in ("people", "men", "women") or find_noun(word) is not None)


def _join_compounds(words: list[str]) -> list[str]:
    """Make one token of each two-word noun, such as "tank top" or "cutting board"."""
    joined: list[str] = []
    for word in words:
        if joined and f"{joined[-1]} {word.removesuffix('s')}" in NOUN_BY_NAME:
            joined[-1] += f" {word}"
        else:
            joined.append(word)
    return joined
