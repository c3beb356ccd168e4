"""Generates expressions that have no target."""

from deixis_grounding.expressions import nouns, spatial
from deixis_grounding.expressions.attributes import ATTRIBUTES, VALUE_INDICES
from deixis_grounding.expressions.classes import list_attribute_types
from deixis_grounding.expressions.grammar import add_article, escape_articles, pluralize_noun
from deixis_grounding.expressions.phrases import RELATIONS, Phrase, PhraseBuilder
from deixis_grounding.expressions.scene import GeneratedText
from deixis_grounding.expressions.spatial import Position

_ARTICLES = ("", "", "", "the", "the", "a")
# Stricter than for a distractor, because a false negative teaches the model to miss objects.
_MAX_ABSENT_PROBABILITY = 0.03
_CONTRASTED_TYPES = ("color", "clothing_color", "person", "pose")


def generate_absent(builder: PhraseBuilder) -> GeneratedText | None:
    """Generate an absent class, or a present one with an attribute that none of its objects has."""
    scene, rng = builder.scene, builder.rng
    if scene.subjects and builder.draw_bernoulli(0.4):
        return _generate_wrong_attribute(builder)
    if not (classes := scene.absent_classes):
        return None
    # Most positive texts are about people, so their absence needs a higher rate than other classes'.
    category = "person" if "person" in classes and builder.draw_bernoulli(0.25) else rng.choice(classes)
    text, coco_class = builder.sample_class_name(category), scene.get_coco_class(category)
    # An image without a stop sign may still show a "sign".
    if text not in nouns.SYNONYMS.get(coco_class, ()):
        text = escape_articles(category)
    types = [each.name for each in list_attribute_types(category, coco_class) if each.name in ("person", "color")]
    if types and builder.draw_bernoulli(0.6 if coco_class == "person" else 0.15):
        text = rng.choice(ATTRIBUTES[rng.choice(VALUE_INDICES[types[0]])].forms).format(text)
    elif builder.draw_bernoulli(0.12):
        return GeneratedText(add_article(rng.choice(("", "the")), pluralize_noun(text), category))
    if builder.draw_bernoulli(0.15):
        return GeneratedText(builder.format_position(Position(rng.choice(spatial.SIDES)), text))
    return GeneratedText(add_article(rng.choice(_ARTICLES), text, category))


def _generate_wrong_attribute(builder: PhraseBuilder) -> GeneratedText | None:
    scene, subject = builder.scene, builder.sample_subject()
    types = list_attribute_types(subject.category, scene.get_coco_class(subject.category))
    if not (names := [each.name for each in types if each.name in _CONTRASTED_TYPES]):
        return None
    index = builder.rng.choice(VALUE_INDICES[builder.rng.choice(names)])
    is_absent = all(each.lacks_attribute(index, _MAX_ABSENT_PROBABILITY) for each in scene.objects[subject.category])
    if not is_absent or not scene.is_exhaustive(subject.category):
        return None
    phrase = Phrase(subject, builder.sample_class_name(subject.category), [])
    return GeneratedText(builder.add_article(phrase._replace(text=builder.format_attribute(phrase, index))))


def generate_hard_negative(builder: PhraseBuilder) -> GeneratedText | None:
    """Generate an absent class that resembles a present one, or a noun that the detector judged absent."""
    scene, rng = builder.scene, builder.rng
    if (absent := scene.record.pseudo_negative_categories) and (not scene.subjects or builder.draw_bernoulli(0.45)):
        # The lower of two indices favors the confusable nouns, which come first.
        noun = absent[min(rng.randrange(len(absent)), rng.randrange(len(absent)))]
        name = pluralize_noun(noun) if builder.draw_bernoulli(0.15) else noun
        return None if noun in scene.present_names else GeneratedText(add_article(rng.choice(_ARTICLES), name, name))
    if not scene.subjects:
        return None
    subject = rng.choice(scene.subjects)
    supercategories = scene.record.supercategories
    confusable = nouns.CONFUSABLE_NOUNS.get(nouns.find_noun(subject.category) or "", ())
    supercategory = supercategories.get(subject.category, "")
    similar = [
        name
        for name in scene.absent_classes
        if supercategories.get(name) == supercategory or nouns.find_noun(name) in confusable
    ]
    if not similar:
        return None
    # Every word but the noun is true of the subject, so that only the noun can reject it.
    category = rng.choice(similar)
    phrase = Phrase(subject, escape_articles(category), [], is_bare=False)
    if builder.draw_bernoulli(0.15):
        phrase = builder.add_position(phrase, "position") or phrase
    elif builder.draw_bernoulli(0.15) and (relation := builder.sample_relation(phrase)):
        phrase = phrase._replace(text=f"{phrase.text} {RELATIONS[relation.name][0]} the {relation.landmark.text}")
    return GeneratedText(add_article(rng.choice(_ARTICLES), phrase.text, category))
