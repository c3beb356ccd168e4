"""Generates expressions from an image's labels. Each is true of its targets, and of no other salient object."""

import random
from collections.abc import Callable, Mapping
from functools import partial

from deixis_grounding.data.records import Expression, ImageRecord
from deixis_grounding.expressions.config import ExpressionKind
from deixis_grounding.expressions.descriptions import generate_description
from deixis_grounding.expressions.grammar import normalize_articles
from deixis_grounding.expressions.negations import generate_negation
from deixis_grounding.expressions.negatives import generate_absent, generate_hard_negative
from deixis_grounding.expressions.phrases import Phrase, PhraseBuilder
from deixis_grounding.expressions.plurals import generate_class_name, generate_plural
from deixis_grounding.expressions.regions import generate_region
from deixis_grounding.expressions.scene import GeneratedText, Scene
from deixis_grounding.expressions.style import classify_text_style

_MAX_ATTEMPTS = 3
# Further draws make up for kinds that an image does not allow. Unlimited, they would fill it with absent classes.
_DRAWS_PER_EXPRESSION = 2


class ExpressionGenerator:
    def __init__(self, record: ImageRecord, rng: random.Random, is_flipped: bool = False) -> None:
        """With `is_flipped`, the texts are true of the horizontally flipped image. The targets stay the record's."""
        self._builder = PhraseBuilder(Scene(record, is_flipped), rng)

    def generate(self, count: int, kinds: Mapping[ExpressionKind, float]) -> list[Expression]:
        """Return up to `count` distinct expressions, whose kinds are sampled with the weights in `kinds`."""
        builder, found = self._builder, dict[str, Expression]()
        for kind in builder.rng.choices(list(kinds), list(kinds.values()), k=_DRAWS_PER_EXPRESSION * count):
            if len(found) == count:
                break
            if not builder.scene.subjects and kind not in ("absent", "near miss", "region"):
                continue
            for _ in range(_MAX_ATTEMPTS):
                generated = _GENERATORS[kind](builder)
                if generated is None:
                    continue
                text = normalize_articles(generated.text)
                # Texts that differ only in their article teach the same thing.
                if (key := text.removeprefix("the ").removeprefix("an ").removeprefix("a ")) not in found:
                    targets = tuple(each.annotation.target for each in generated.targets)
                    style, is_exhaustive = classify_text_style(text), generated.is_exhaustive
                    found[key] = Expression(text, targets, kind=kind, style=style, is_exhaustive=is_exhaustive)
                    break
        return list(found.values())


def _generate_attribute(builder: PhraseBuilder) -> GeneratedText | None:
    subject = builder.sample_subject()
    if not subject.attribute_indices:
        return None
    phrase = builder.sample_noun(subject)
    phrase = builder.add_attribute(phrase) or phrase
    if phrase.distractors or builder.draw_bernoulli(0.1):
        phrase = builder.add_attribute(phrase) or phrase
    if phrase.distractors and builder.draw_bernoulli(0.4):
        phrase = builder.add_position(phrase, "position") or phrase
    return _build_text(builder, phrase) if phrase.attribute_types else None


def _generate_position(builder: PhraseBuilder, kind: str) -> GeneratedText | None:
    subject = builder.sample_subject()
    # The position of an object that is alone in its class is true but not needed, so it is stated less often.
    min_count = 3 if kind == "order" else 1 if kind == "position" and builder.draw_bernoulli(0.2) else 2
    if len(builder.scene.salient[subject.category]) < min_count:
        return None
    phrase = builder.sample_noun(subject)
    if builder.draw_bernoulli(0.1):
        phrase = builder.add_attribute(phrase) or phrase
    positioned = builder.add_position(phrase, kind)
    if positioned and kind == "depth" and builder.draw_bernoulli(0.2):
        # The depth has excluded the distractors, so the side only needs to be true.
        positioned = builder.add_position(positioned, "position")
    return positioned and _build_text(builder, positioned, ("", "", "the"))


def _generate_relation(builder: PhraseBuilder) -> GeneratedText | None:
    phrase = builder.sample_noun(builder.sample_subject())
    if builder.draw_bernoulli(0.15):
        phrase = builder.add_attribute(phrase) or phrase
    predicate = None if phrase.distractors else builder.sample_annotated_relation(phrase.subject)
    if predicate is None and (relation := builder.sample_relation(phrase)):
        predicate = builder.format_relation(relation)
    if predicate is None:
        return None
    return _build_text(builder, phrase._replace(text=f"{phrase.text} {predicate}", distractors=[]), ("", "the"))


def _build_text(
    builder: PhraseBuilder, phrase: Phrase, articles: tuple[str, ...] = ("", "", "", "the", "the", "a")
) -> GeneratedText | None:
    return None if phrase.distractors else GeneratedText(builder.add_article(phrase, articles), [phrase.subject])


_GENERATORS: dict[str, Callable[[PhraseBuilder], GeneratedText | None]] = {
    "class": generate_class_name,
    "plural": generate_plural,
    "attribute": _generate_attribute,
    **{kind: partial(_generate_position, kind=kind) for kind in ("position", "order", "depth", "size")},
    "relation": _generate_relation,
    "region": generate_region,
    "negation": generate_negation,
    "description": generate_description,
    "absent": generate_absent,
    "near miss": generate_hard_negative,
}
