"""Chooses the training texts for one view of an image, and how often an epoch shows the image."""

import random
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from typing import Any

from deixis_grounding.data.records import Annotation, Expression, ImageRecord, Style
from deixis_grounding.expressions import nouns
from deixis_grounding.expressions.classes import PERSON_NOUNS
from deixis_grounding.expressions.config import ExpressionsConfig
from deixis_grounding.expressions.flipping import flip_sentence
from deixis_grounding.expressions.generator import ExpressionGenerator
from deixis_grounding.expressions.scene import (
    compute_box_area,
    group_by_category,
    group_regions_by_name,
    select_salient,
)
from deixis_grounding.expressions.style import classify_text_style

# The fraction of `per_image` that sentences take in an image that also has detection labels.
_SENTENCE_FRACTION = 0.6
_LITERAL_SENTENCE_PROBABILITY = 0.5
_RESAMPLING_DRAWS = 3
_VOCABULARY_IMAGES = 2000
_MAX_PRESENT_FRACTION = 0.75
_MAX_PSEUDO_NEGATIVES = 12
# As a fraction of the image.
_MIN_DISTRACTOR_AREA = 0.025


def sample_expressions(
    record: ImageRecord,
    config: ExpressionsConfig,
    rng: random.Random,
    is_flipped: bool = False,
    resample_rng: random.Random | None = None,
    cached_texts: Collection[str] = (),
) -> list[Expression]:
    """Return some of the record's sentences and caption phrases, filled up with generated expressions.

    Args:
        record: The unflipped image, after any crop or mosaic. The targets returned are its own.
        is_flipped: Whether the texts must be true of the horizontally flipped image.
        resample_rng: Varies the sentences between calls that repeat `rng`'s state, as a cached augmentation does.
        cached_texts: Texts whose embeddings are cached. `resample_rng` varies the generated expressions among these.

    Returns:
        Up to `config.per_image + config.more_sentences` expressions, each with its `style`.
    """
    resample_rng = resample_rng or rng
    if record.objects is None:
        return _sample_sentences(record, config.per_image + config.more_sentences, resample_rng, is_flipped)
    quota = round(_SENTENCE_FRACTION * config.per_image)
    sentences = _sample_sentences(record, quota + config.more_sentences, resample_rng, is_flipped)
    remaining = config.per_image - min(quota, len(sentences))
    phrases = rng.sample(record.phrases, min(config.caption_phrases, len(record.phrases), remaining))
    generated = ExpressionGenerator(record, rng, is_flipped).generate(remaining - len(phrases), config.kinds)
    if generated and cached_texts:
        generated = _resample_cached(generated, ExpressionGenerator(record, resample_rng, is_flipped), cached_texts)
    return sentences + phrases + generated


def _sample_sentences(record: ImageRecord, count: int, rng: random.Random, is_flipped: bool) -> list[Expression]:
    shuffled = rng.sample(record.expressions, len(record.expressions))
    pairs = ((each, flip_sentence(each.text) if is_flipped else each.text) for each in shuffled)
    usable = islice(((each, text) for each, text in pairs if text is not None), count)
    return [replace(each, text=text, style=_sample_style(record, each, rng)) for each, text in usable]


def _sample_style(record: ImageRecord, sentence: Expression, rng: random.Random) -> Style:
    """Return the sentence's style. "White umbrella", said of an umbrella, is also taught as the literal text it is."""
    inferred = classify_text_style(sentence.text)
    if sentence.style is None or sentence.style == inferred:
        return inferred
    if inferred == "literal" and len(sentence.targets) == 1 and rng.random() < _LITERAL_SENTENCE_PROBABILITY:
        words, box = sentence.text.lower().split(), sentence.targets[0].box
        heads = [" ".join(words[-2:]), *words[-1:]]
        named = {"person" if head in PERSON_NOUNS else nouns.find_noun(head) for head in heads}
        for annotation in record.objects or ():
            if annotation.category in named and max(abs(a - b) for a, b in zip(annotation.target.box, box)) < 1:
                return "literal"
    return sentence.style


def _resample_cached(
    expressions: Sequence[Expression], generator: ExpressionGenerator, cached_texts: Collection[str]
) -> list[Expression]:
    """Replace each expression with another of its kind whose text is cached, where there is one.

    Repeating an image's texts in every epoch overfits, and each new text costs a text-encoder pass (11 GFLOP).
    """
    kinds: Any = Counter(expression.kind for expression in expressions)
    texts, replacements = {expression.text for expression in expressions}, defaultdict(list)
    for each in generator.generate(_RESAMPLING_DRAWS * len(expressions), kinds):
        if each.text in cached_texts and each.text not in texts:
            replacements[each.kind].append(each)
    return [replacements[each.kind].pop() if replacements[each.kind] else each for each in expressions]


def sample_class_queries(record: ImageRecord, rng: random.Random, limit: int) -> list[Expression]:
    """Return up to `limit` literal names for the classification loss: present ones with all targets, then absent ones.

    A region's name is not exhaustive, and neither is a class with a crowd.
    """
    queries = []
    for name, members in group_by_category(record.objects or ()).items():
        is_exhaustive = name not in record.not_exhaustive_categories and not any(each.is_crowd for each in members)
        queries.append(_build_class_query(name, members, is_exhaustive))
    regions_by_name = group_regions_by_name(record)
    categories = dict.fromkeys(each.category for each in record.regions or () if each.category)
    names = list(dict.fromkeys(rng.choice(nouns.list_names(category)) for category in categories))
    rng.shuffle(names)
    queries += [_build_class_query(name, regions_by_name[name], False) for name in names if name in regions_by_name]
    queries = [query for query in queries if query.targets]

    pseudo_negatives = [name for name in record.pseudo_negative_categories if name not in regions_by_name]
    absent = [*record.negative_categories, *_sample_up_to(pseudo_negatives, _MAX_PSEUDO_NEGATIVES, rng)]
    present_limit = max(limit - len(absent), round(_MAX_PRESENT_FRACTION * limit))
    queries = _sample_up_to(queries, present_limit, rng)
    return queries + [_build_absent_query(name) for name in _sample_up_to(absent, limit - len(queries), rng)]


def _sample_up_to[T](items: list[T], limit: int, rng: random.Random) -> list[T]:
    return items if len(items) <= limit else rng.sample(items, limit)


def _build_class_query(name: str, members: Iterable[Annotation], is_exhaustive: bool) -> Expression:
    targets = tuple(each.target for each in members if not each.is_crowd)
    return Expression(name, targets, style="literal", is_exhaustive=is_exhaustive)


@lru_cache(maxsize=8192)
def _build_absent_query(name: str) -> Expression:
    return Expression(name, (), style="literal")


def iterate_training_texts(datasets: Sequence[Sequence[ImageRecord]], config: ExpressionsConfig) -> Iterator[str]:
    """Yield every sentence and class name, and enough generated expressions to cover their words."""
    rng = random.Random(0)
    for records in datasets:
        yield from (each.text for record in records for each in (*record.expressions, *record.phrases))
        if labeled := [record for record in records if record.objects is not None]:
            yield from collect_class_names(labeled)
            for record in rng.choices(labeled, k=_VOCABULARY_IMAGES):
                yield from (each.text for each in sample_expressions(record, config, rng))


def collect_class_names(records: Sequence[ImageRecord]) -> tuple[str, ...]:
    """Return the distinct classes of `records`, in order of first appearance."""
    class_lists = {id(record.categories): record.categories for record in records}
    return tuple(dict.fromkeys(name for names in class_lists.values() for name in names))


def oversample_records(records: Sequence[ImageRecord], config: ExpressionsConfig) -> list[ImageRecord]:
    """Return one epoch's records, repeated according to the weights in `config`."""
    regions_weight = config.regions.weight if config.regions else 1
    return [
        *records,
        *[each for each in records if config.rivals_weight > 1 and _has_distractors(each)] * (config.rivals_weight - 1),
        *[each for each in records if each.regions is not None] * (regions_weight - 1),
        *[each for each in records if each.expressions] * (config.sentences_weight - 1),
    ]


def _has_distractors(record: ImageRecord) -> bool:
    """Return whether two large objects share a class, so that the class name alone identifies neither."""
    groups = [select_salient(group) for group in group_by_category(record.objects or ()).values() if len(group) > 1]
    min_area = _MIN_DISTRACTOR_AREA * record.image_size[0] * record.image_size[1]
    return any(sum(compute_box_area(each) >= min_area for each in group) > 1 for group in groups)
