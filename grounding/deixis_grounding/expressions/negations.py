"""Generates expressions that select objects by what is not true of them."""

from deixis_grounding.expressions import nouns, spatial
from deixis_grounding.expressions.attributes import ATTRIBUTES
from deixis_grounding.expressions.descriptions import sample_relative_pronoun
from deixis_grounding.expressions.grammar import add_article, pluralize_noun
from deixis_grounding.expressions.phrases import GROUP_BY_CLASS, POSITION_PREDICATES, RELATIONS, Phrase, PhraseBuilder
from deixis_grounding.expressions.scene import GeneratedText, SceneObject, select_salient

# Stricter than for a distractor, since the text states the absence.
_MAX_ABSENT_PROBABILITY = 0.1
# An object further than this from the middle is on that side, even if another lies beyond it.
_MAX_SIDE_OFFSET = 0.1

_Result = tuple[str, list[SceneObject]]
"""A negated predicate and its targets."""


def generate_negation(builder: PhraseBuilder) -> GeneratedText | None:
    """Generate "the man who is not sitting", "people without helmets" or "the animal that is not a dog"."""
    subject = builder.sample_subject()
    if builder.draw_bernoulli(0.1):
        return _negate_class(builder, subject)
    phrase = builder.sample_noun(subject)
    # With one candidate the noun alone finds it. A few such texts remain, so that "not" does not imply a pair.
    if not phrase.distractors and builder.draw_bernoulli(0.96):
        return None
    if any(each.annotation.is_crowd for each in phrase.distractors):
        return None
    result = _negate_attribute(builder, phrase) if builder.draw_bernoulli(0.8) else None
    result = result or builder.rng.choice((_negate_position, _negate_relation, _negate_relation))(builder, phrase)
    if result is None:
        return None
    predicate, targets = result
    is_plural = len(targets) > 1
    noun = pluralize_noun(phrase.text) if is_plural else phrase.text
    if phrase.is_bare and len(targets) == 1 and builder.draw_bernoulli(0.08) and builder.is_dominant(subject):
        noun = "one"
    # "The man not sitting" is English, and "the dog not brown" is not.
    is_adjective = not predicate.split()[1].endswith("ing")
    if predicate.startswith("not ") and (is_adjective or builder.draw_bernoulli(0.6)):
        predicate = f"{sample_relative_pronoun(builder, subject, is_plural)} {predicate}"
        if builder.draw_bernoulli(0.15):
            predicate = predicate.replace(" not", "n't", 1)
    text = add_article(builder.rng.choice(("the", "the", "")), f"{noun} {predicate}", subject.category)
    return GeneratedText(text, targets)


def _negate_attribute(builder: PhraseBuilder, phrase: Phrase) -> _Result | None:
    """Negate a value that one candidate has. The targets are the candidates that lack it, and may be none."""
    candidates = [phrase.subject, *phrase.distractors]
    indices = [index for index in builder.rng.choice(candidates).attribute_indices if ATTRIBUTES[index].type.negations]
    builder.rng.shuffle(indices)
    for index in indices:
        others = [each for each in candidates if index not in each.attribute_indices]
        if not all(each.lacks_attribute(index, _MAX_ABSENT_PROBABILITY) for each in others):
            continue
        is_certain = phrase.is_certain or others == [phrase.subject]
        # Without a target, even the objects that are too small to be candidates must be accounted for.
        is_complete = len(candidates) == len(builder.scene.objects[phrase.subject.category])
        if not is_certain or not (others or (is_complete and builder.draw_bernoulli(0.25))):
            continue
        value = ATTRIBUTES[index]
        if not any(_has_garment_region(builder, each, value.labels[0].removeprefix("a ")) for each in others):
            return builder.rng.choice(value.type.negations).replace("#", value.labels[0]), others
    return None


def _has_garment_region(builder: PhraseBuilder, person: SceneObject, name: str) -> bool:
    """Return whether a region contradicts the attribute classifier's finding that `person` wears no `name`."""
    if nouns.NOUN_TYPES.get(name) != "clothing":
        return False
    regions = builder.scene.wrap_all(builder.scene.regions_by_name.get(name, ()))
    return any(each.box.compute_coverage(person.box) > 0.5 for each in regions)


def _swap_with_distractor(phrase: Phrase) -> Phrase | None:
    """Return the phrase for its only distractor. Among three candidates, "not on the left" would fit two."""
    if len(phrase.distractors) != 1:
        return None
    return phrase._replace(subject=phrase.distractors[0], distractors=[phrase.subject])


def _negate_position(builder: PhraseBuilder, phrase: Phrase) -> _Result | None:
    other = _swap_with_distractor(phrase)
    position = other and builder.sample_position(other, "position", "depth")
    if not position or position.name == "corner" or phrase.subject.box.offsets.get(position.name, 0) > _MAX_SIDE_OFFSET:
        return None
    return f"not {POSITION_PREDICATES[position.name][0]}", [phrase.subject]


def _negate_relation(builder: PhraseBuilder, phrase: Phrase) -> _Result | None:
    other = _swap_with_distractor(phrase)
    if not (relation := other and builder.sample_relation(other)):
        return None
    name, landmark = relation
    if name in spatial.SIDES or (
        name == "near" and phrase.subject.box.compute_gap(landmark.subject.box) < spatial.MAX_NEAR_GAP
    ):
        return None
    # "Not holding a cup" would be false if the subject held a smaller one.
    is_only_one = len(builder.scene.objects.get(landmark.subject.category, ())) == 1
    is_indefinite = is_only_one and name in ("with", "wearing", "holding", "riding")
    landmark_text = builder.add_article(landmark, ("a", "a", "the") if is_indefinite else ("the",))
    if name == "with" or (name in ("wearing", "holding") and builder.draw_bernoulli(0.4)):
        return f"without {landmark_text}", [phrase.subject]
    return f"not {RELATIONS[name][0]} {landmark_text}", [phrase.subject]


def _negate_class(builder: PhraseBuilder, subject: SceneObject) -> GeneratedText | None:
    if (group := GROUP_BY_CLASS.get(builder.scene.get_coco_class(subject.category))) is None:
        return None
    members = builder.scene.wrap_all(select_salient([each.annotation for each in builder.list_group_members(group)]))
    others = [each for each in members if each.category != subject.category]
    if len(others) != 1 or others[0].annotation.is_crowd:
        return None
    return GeneratedText(f"the {group} that is not a {subject.category}", others)
