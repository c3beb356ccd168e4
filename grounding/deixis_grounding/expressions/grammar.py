"""English inflection and articles."""

import re
from functools import lru_cache

from deixis_grounding.expressions.vocabulary import load_list

_IRREGULAR_PLURALS = dict(pair.split() for pair in load_list("grammar", "irregular_plurals"))
_UNCOUNTABLE = frozenset(load_list("grammar", "uncountable"))
_INVARIANT_ENDINGS = load_list("grammar", "invariant_endings")
_SINGULAR_ENDINGS = load_list("grammar", "singular_endings")
# Marks an "a" or "the" inside a class name, such as "type a", so that `normalize_articles` leaves it alone.
_ESCAPE = "\x1a"
_CACHED_NOUNS = 8192


@lru_cache(maxsize=_CACHED_NOUNS)
def is_negated_name(name: str) -> bool:
    """Return whether a class is named for what is missing, as "no-helmet" is. It takes no article and no plural."""
    return re.match(r"(no|not|without)[ _-]", name, re.IGNORECASE) is not None


@lru_cache(maxsize=_CACHED_NOUNS)
def is_plural(name: str) -> bool:
    head = _get_head_word(name).lower()
    return head in _IRREGULAR_PLURALS.values() or (head.endswith("s") and not head.endswith(_SINGULAR_ENDINGS))


@lru_cache(maxsize=_CACHED_NOUNS)
def is_countable(name: str) -> bool:
    """Return whether `name` is a singular that takes "a", unlike "gloves", "sand" or "7"."""
    head = _get_head_word(name).lower()
    return len(head) > 1 and head.isalpha() and not (is_plural(name) or head in _UNCOUNTABLE or is_negated_name(name))


@lru_cache(maxsize=_CACHED_NOUNS)
def pluralize_noun(noun: str) -> str:
    """Return the plural of `noun` in its own letter case, or `noun` itself if it has none."""
    if not is_countable(noun) or not noun.isascii() or noun.lower().endswith(_INVARIANT_ENDINGS):
        return noun
    head = _get_head_word(noun)
    if irregular := _IRREGULAR_PLURALS.get(head.lower()):
        return noun.removesuffix(head) + head[0] + irregular[1:]
    if noun.endswith("y") and noun[-2] not in "aeiou":
        return noun[:-1] + "ies"
    return noun + ("es" if noun.endswith(("s", "x", "ch", "sh")) else "s")


def add_article(article: str, text: str, noun: str) -> str:
    """Put `article`, which may be empty, before `text`, whose head is `noun`. Only a countable noun takes "a"."""
    if is_negated_name(text) or (article == "a" and not is_countable(noun)):
        return text
    return f"{article} {text}"


@lru_cache(maxsize=_CACHED_NOUNS)
def escape_articles(name: str) -> str:
    """Protect a class name from `normalize_articles`."""
    return re.sub(r"\b(a|the)\b", rf"\1{_ESCAPE}", name)


def normalize_articles(text: str) -> str:
    """Finish a composed text: collapse spaces and doubled articles, and write "an" before a vowel."""
    text = re.sub(r"\b(the|a) (?:a|the) ", r"\1 ", " ".join(text.split()))
    return re.sub(r"\ba (?=[aeioAEIO]|u[mpt])", "an ", text).replace(_ESCAPE, "")


def _get_head_word(name: str) -> str:
    return re.split(r"[ _-]", name)[-1]
