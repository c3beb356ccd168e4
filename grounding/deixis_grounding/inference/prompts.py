"""Prompts: what to find in an image."""

import re
from collections.abc import Hashable, Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from deixis_core.data.images import ImageSource, normalize_image_source, read_image_size
from deixis_core.errors import UserError
from deixis_grounding.config import BASE_HEAD_SET
from deixis_grounding.data.records import Style
from deixis_grounding.expressions.style import classify_text_style
from deixis_grounding.inference.head_routing import HeadRouter
from deixis_vlm.config import validate_text

_SPACED_PERIOD = re.compile(r"\s\.(?:\s|$)")
# Longer parts are the sentences of one description.
_MAX_NAME_WORDS = 4
_ABBREVIATIONS = frozenset({"dr", "ft", "in", "jr", "lb", "mr", "mrs", "ms", "mt", "no", "nr", "oz", "sr", "st", "vs"})
UNNAMED_LABEL = "exemplar"
# A box that exceeds its image by at most this fraction of a side is clipped, as annotation tools round outwards.
_MAX_OVERSHOOT = 0.02
_BOX_FORMAT = "Give x1, y1, x2, y2 in pixels."


class Exemplar:
    """An example prompt: finds more objects like the one in `box`.

    Args:
        image: The reference image, which may be the one that is searched.
        box: x1, y1, x2, y2 in pixels of the upright image, or several such boxes of one class, of shape (N, 4).
    """

    def __init__(self, image: ImageSource, box: Any) -> None:
        self.image = normalize_image_source(image)
        self.image_size = read_image_size(self.image)
        try:
            boxes = np.array(box.tolist() if hasattr(box, "tolist") else box, dtype=np.float64, ndmin=2)
        except (TypeError, ValueError):
            boxes = np.empty(0)
        if boxes.shape[1:] != (4,) or not boxes.size or not np.isfinite(boxes).all():
            raise UserError(f"An exemplar's box must be four numbers x1, y1, x2, y2, not {repr(box)[:60]}.")
        limits = np.array(self.image_size * 2)
        self.boxes = boxes.clip(0, limits)
        for given, clipped in zip(boxes, self.boxes):
            name = f"The exemplar's box [{', '.join(f'{value:g}' for value in given)}]"
            if (abs(given - clipped) > _MAX_OVERSHOOT * limits).any():
                raise UserError(f"{name} is outside its image of {limits[0]} x {limits[1]} pixels. {_BOX_FORMAT}")
            if (clipped[2:] - clipped[:2] < 1).any():
                raise UserError(f"{name} is empty or smaller than a pixel. {_BOX_FORMAT}")


class Query(NamedTuple):
    """A prompt with options. Unlike a plain string, its text may contain any periods.

    Attributes:
        text: A class name or a referring expression. It may be empty if there are exemplars.
        style: "literal" if the text names the thing itself ("red shirt" is a shirt), or "referring" if it picks out
            an object as a person would ("red shirt" is its wearer). With None, the wording decides.
        group: `best_of_image` ranks the queries of each group separately, and skips those of group None.
        exemplars: Examples of the class. Several queries with exemplars on one image are taken as distinct classes.
    """

    text: str = ""
    style: Style | None = None
    group: Hashable = 0
    exemplars: Sequence[Exemplar] = ()


type Prompt = str | Query | Exemplar


class RoutedQuery(NamedTuple):
    """A validated query. `label` is its text as it was given, and `text` is normalized."""

    label: str
    text: str
    is_literal: bool
    group: Hashable
    head_set: str
    exemplars: tuple[Exemplar, ...] = ()


def route_prompts(prompts: Iterable[Prompt], router: HeadRouter) -> list[RoutedQuery]:
    """Validate one image's prompts, and decide the style and the head set of each."""
    if isinstance(prompts, str | Query | Exemplar):
        raise UserError(f"Each image needs a list of prompts, not {prompts!r}.")
    return [_route_text(each, router) if isinstance(each, str) else _route_query(each, router) for each in prompts]


def _route_query(prompt: Any, router: HeadRouter) -> RoutedQuery:
    query = Query(exemplars=[prompt]) if isinstance(prompt, Exemplar) else prompt
    if not isinstance(query, Query) or not isinstance(query.text, str):
        raise UserError(f"A prompt must be a string, a deixis.Query or a deixis.Exemplar, not {repr(prompt)[:60]}.")
    if not query.exemplars:
        return _route_text(query if query.exemplars == () else query._replace(exemplars=()), router)
    exemplars = tuple(query.exemplars) if isinstance(query.exemplars, Iterable) else (query.exemplars,)
    if not all(isinstance(each, Exemplar) for each in exemplars):
        raise UserError("The exemplars of a query must be a list of deixis.Exemplar.")
    text = query.text and validate_text(query.text, "Prompt")
    is_literal = query.style != "referring"
    return RoutedQuery(query.text or UNNAMED_LABEL, text, is_literal, query.group, BASE_HEAD_SET, exemplars)


@lru_cache(maxsize=2**14)
def _route_text(prompt: str | Query, router: HeadRouter) -> RoutedQuery:
    query = Query(prompt) if isinstance(prompt, str) else prompt
    text = validate_text(query.text, "Prompt")
    if isinstance(prompt, str) and len(names := _split_names(text)) > 1:
        raise UserError(
            f"{text!r} reads as {len(names)} names separated by periods. Pass the list {names!r} for one prediction "
            f"each, or deixis.Query({text!r}) if it is one text."
        )
    if query.style not in (None, "literal", "referring"):
        raise UserError(f"style must be 'literal', 'referring' or None, not {query.style!r}.")
    style = query.style or classify_text_style(text)
    return RoutedQuery(query.text, text, style == "literal", query.group, router.route_text(text))


def split_prompts(texts: Iterable[str]) -> list[str]:
    """Split each text in Grounding DINO's style ("cat . dog .") into its names.

    Any other text, such as "St. Bernard" or "a 2.5 m pole.", stays whole.
    """
    return [name for text in texts for name in _split_names(text) or [text]]


def _split_names(text: str) -> list[str]:
    text = text.strip()
    if _SPACED_PERIOD.search(text):
        return _strip_parts(_SPACED_PERIOD.split(text.removesuffix(".")))
    # A period without a following space separates names only in "cat.dog.", and never inside a number.
    names = _strip_parts(re.split(r"\.(?!\d)" if text.endswith(".") else r"\.\s", text))
    are_short = all(len(name.split()) <= _MAX_NAME_WORDS for name in names)
    return names if len(names) > 1 and are_short and not any(map(_ends_in_abbreviation, names[:-1])) else []


def _strip_parts(parts: Iterable[str]) -> list[str]:
    return [part.strip() for part in parts if part.strip()]


def _ends_in_abbreviation(name: str) -> bool:
    word = re.split(r"[\s.]", name)[-1].lower()
    return word in _ABBREVIATIONS or (len(word) == 1 and word.isascii())
