"""Decides which head set answers a text.

A text goes to a fine-tuned head set if it names one of its classes, in any letter case, with any separators or
article, in the plural or by a close synonym. A longer description goes there only if such a name is its subject, and
the base head set, which understands descriptions better, was not trained on that class. All other texts go to the base.
"""

import re
import tomllib
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from pathlib import Path

from deixis_grounding.config import BASE_HEAD_SET, GrounderConfig
from deixis_grounding.expressions.grammar import pluralize_noun
from deixis_grounding.expressions.nouns import COCO_CLASSES, SYNONYMS, find_noun
from deixis_grounding.expressions.vocabulary import load_list, split_list

_SEPARATORS = re.compile(r"[\s_/.,;:!?()\"'\u2010-\u2015\u2019-]+")
_NEUTRAL_PREFIX = re.compile(r"((a |an |the )?(photo|picture|image) of |(an?|the|all|any|each|every|some)( of)? )*")
_PARTITIVE = re.compile(r"(one|both|two|three|\w+est|\w+most|first|second|third|last) of (the )?")
_MAX_NAME_WORDS = 8
_SELECTORS = frozenset(load_list("grammar", "selectors"))
_NON_MODIFIERS = frozenset(("a", "an", "the", "no", "not", "of", "and", "or"))
_LINKS = frozenset(
    word for key in ("prepositions", "clause_words", "conjunctions") for word in load_list("grammar", key)
)
_PEOPLE = frozenset(load_list("grammar", "people"))


class HeadRouter:
    """Routes texts, given the classes of each fine-tuned head set and those that the base head set was trained on.

    Attributes:
        names: The head set of each spelling of a fine-tuned class, in lower case with single spaces.
    """

    def __init__(self, finetuned: Sequence[tuple[str, Sequence[str]]], base_classes: Sequence[str]) -> None:
        self.names: dict[str, str] = {}
        self._described: dict[str, str] = {}
        base_keys = {_join_words(form) for name in base_classes if finetuned for form in _list_spellings(name, True)}
        # A class's own spelling takes precedence over another class's synonym.
        for with_synonyms in (False, True):
            for head_set, classes in finetuned:
                for name in classes:
                    is_known = not base_keys.isdisjoint(map(_join_words, _list_spellings(name, False)))
                    for form in _list_spellings(name, with_synonyms):
                        self.names.setdefault(form, head_set)
                        self._described.setdefault(_join_words(form), BASE_HEAD_SET if is_known else head_set)
        self._named = {_join_words(form): head_set for form, head_set in reversed(self.names.items())}
        self._base_keys = base_keys

    def route_text(self, text: str) -> str:
        """Return the name of the head set that answers `text`."""
        if not self.names:
            return BASE_HEAD_SET
        text = _normalize_text(text)
        phrase = _remove_prefix(_NEUTRAL_PREFIX, text)
        named = self.names.get(text) or self._named.get(_join_words(text)) or self._named.get(_join_words(phrase))
        return named or self._route_description(_remove_prefix(_PARTITIVE, phrase).split())

    def _route_description(self, words: list[str]) -> str:
        """Look for a class name that has only modifiers before it, and ends the first noun phrase."""
        for start, word in enumerate(words):
            for end in range(min(len(words), start + _MAX_NAME_WORDS), start, -1):
                head_set = self._described.get("".join(words[start:end]))
                if head_set and _ends_noun_phrase(words, end):
                    # "hot dog" and "sea lion" are nouns of their own.
                    longer = (" ".join(words[index:end]) for index in range(start))
                    is_compound = any(find_noun(each) or _join_words(each) in self._base_keys for each in longer)
                    return BASE_HEAD_SET if is_compound else head_set
            if word in _LINKS or word in _NON_MODIFIERS or _is_verb(words, start):
                break
        return BASE_HEAD_SET


_make_router = lru_cache(maxsize=8)(HeadRouter)


def get_router(config: GrounderConfig) -> HeadRouter:
    finetuned = tuple((name, head_set.classes) for name, head_set in config.finetuned_head_sets.items())
    return _make_router(finetuned, config.base_classes if finetuned else ())


def route_text(text: str, config: GrounderConfig) -> str:
    """Return the name of the head set that answers `text`."""
    return get_router(config).route_text(text)


def _normalize_text(text: str) -> str:
    return _SEPARATORS.sub(" ", unicodedata.normalize("NFKC", text).casefold()).strip() or text


def _join_words(text: str) -> str:
    return text.replace(" ", "")


def _remove_prefix(pattern: re.Pattern[str], text: str) -> str:
    return text[match.end() :] if (match := pattern.match(text)) else text


def _list_spellings(name: str, with_synonyms: bool) -> list[str]:
    forms = list(_inflect_noun(_normalize_text(name)))
    synonyms = (
        [other for form in forms for other in _load_synonyms().get(_join_words(form), ())] if with_synonyms else []
    )
    return forms + [form for synonym in synonyms for form in _inflect_noun(synonym)]


def _inflect_noun(noun: str) -> Iterator[str]:
    """Yield `noun`, its plurals and, if it is a plural, its singular."""
    plural = pluralize_noun(noun)
    yield from (noun, plural, *([f"{noun}s"] if noun in ("person", "fish") else []))
    stems = (noun[:-1], noun[:-2], f"{noun[:-3]}y", *_load_singulars())
    yield from (stem for stem in stems if stem and stem != noun == plural and pluralize_noun(stem) == noun)


@cache
def _load_singulars() -> list[str]:
    return [pair.split()[0] for pair in load_list("grammar", "irregular_plurals")]


@cache
def _load_synonyms() -> dict[str, list[str]]:
    tables = tomllib.loads(Path(__file__).with_name("synonyms.toml").read_text(encoding="utf-8"))
    equivalent, young = ([group.split("|") for group in split_list(tables[key])] for key in ("equivalent", "young"))
    synonyms: dict[str, list[str]] = defaultdict(list)
    for names in [*equivalent, *(names for noun, names in SYNONYMS.items() if noun not in COCO_CLASSES)]:
        for name in names:
            synonyms[_join_words(name)] += names
    for adult, *names in young:
        synonyms[adult] += names
    return synonyms


def _ends_noun_phrase(words: list[str], end: int) -> bool:
    following = words[end] if end < len(words) else None
    return following is None or following in _LINKS or following in _SELECTORS or _is_participle(following)


def _is_participle(word: str) -> bool:
    return len(word) > 4 and word.endswith(("ing", "ed")) and not find_noun(word)


def _is_verb(words: list[str], index: int) -> bool:
    """Return whether a word relates an earlier noun to what follows, as in "man holding" and "man holds"."""
    word, previous = words[index], words[index - 1] if index else ""
    follows_noun = previous in _PEOPLE or (previous != "orange" and find_noun(previous) is not None)
    return follows_noun and (_is_participle(word) or (word.endswith("s") and word != "s"))
