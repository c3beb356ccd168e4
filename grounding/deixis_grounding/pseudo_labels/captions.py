"""Grounds the phrases of an image's captions to its labeled objects, which makes expressions of them."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from deixis_grounding.data.records import Annotation, Expression, ImageRecord
from deixis_grounding.expressions.caption_phrases import extract_phrases
from deixis_grounding.expressions.scene import compute_box_area, group_by_category, select_salient
from deixis_grounding.expressions.style import classify_text_style

_MIN_PROBABILITY = 0.9


@dataclass(frozen=True)
class PhraseScorer:
    """Decides which of several objects a phrase means."""

    crop_embeddings: Mapping[Annotation, np.ndarray]
    embed_texts: Callable[[list[str]], np.ndarray]
    """Returns embeddings that are scaled so that their products with the crops' are logits."""


def ground_captions(records: Sequence[ImageRecord], scorer: PhraseScorer | None) -> None:
    """Set each record's `phrases`. One with several candidate objects is kept only if `scorer` is confident."""
    crops = scorer.crop_embeddings if scorer else {}
    found = [
        (record, text, candidates)
        for record in records
        for text, candidates in _iterate_candidates(record)
        if len(candidates) == 1 or all(each in crops for each in candidates)
    ]
    ambiguous = sorted({text for _, text, candidates in found if len(candidates) > 1})
    text_embeddings = dict(zip(ambiguous, scorer.embed_texts(ambiguous))) if scorer and ambiguous else {}
    phrases = defaultdict(list)
    for record, text, candidates in found:
        match = candidates[0] if len(candidates) == 1 else _select_match(candidates, crops, text_embeddings[text])
        if match is not None and not match.is_crowd:
            phrases[record].append(Expression(text, (match.target,), kind="caption", style=classify_text_style(text)))
    for record in records:
        record.phrases = tuple(phrases.get(record, ()))


def _iterate_candidates(record: ImageRecord) -> Iterator[tuple[str, list[Annotation]]]:
    """Yield each distinct phrase with the objects that it may mean."""
    if not record.captions or not record.objects:
        return
    by_category, categories_by_text = group_by_category(record.objects), defaultdict[str, dict[str, None]](dict)
    for caption in record.captions:
        for category, text in extract_phrases(caption, record.categories):
            if category in by_category:
                categories_by_text[text][category] = None
    for text, categories in categories_by_text.items():
        yield text, select_salient([each for category in categories for each in by_category[category]])


def _select_match(
    candidates: Sequence[Annotation], crops: Mapping[Annotation, np.ndarray], text_embedding: np.ndarray
) -> Annotation | None:
    # Captions tend to describe large objects, so the area is the prior.
    log_priors = np.log([compute_box_area(each) for each in candidates])
    logits = np.array([crops[each] for each in candidates], np.float32) @ text_embedding + log_priors
    return candidates[logits.argmax()] if 1 / np.exp(logits - logits.max()).sum() >= _MIN_PROBABILITY else None
