"""Generates expressions whose targets are all matching objects: class names, plurals and counts."""

from deixis_grounding.expressions.attributes import ATTRIBUTES
from deixis_grounding.expressions.grammar import add_article, is_countable, pluralize_noun
from deixis_grounding.expressions.phrases import GROUP_BY_CLASS, Phrase, PhraseBuilder, split_by_attribute
from deixis_grounding.expressions.scene import GeneratedText, SceneObject
from deixis_grounding.expressions.vocabulary import load_list

_PLURALS, _COUNTS, _PAIRS = (load_list("templates", key) for key in ("plurals", "counts", "pairs"))
_NUMBERS = dict(enumerate(load_list("grammar", "numbers"), start=2))
# An object whose center is nearer than this to the middle is on neither side.
_MIN_SIDE_OFFSET = 0.1


def generate_class_name(builder: PhraseBuilder) -> GeneratedText | None:
    """Generate a singular name, such as "dog" or "woman", for all objects that it fits."""
    category = builder.rng.choice(list(builder.scene.objects))
    if (found := _sample_noun_with_members(builder, category)) is None:
        return None
    noun, members, is_exhaustive = found
    articles = ("", "", "the", "the", "a") if len(members) == 1 else ("", "", "", "", "", "a")
    return GeneratedText(add_article(builder.rng.choice(articles), noun, noun), members, is_exhaustive)


def generate_plural(builder: PhraseBuilder) -> GeneratedText | None:
    """Generate a plural, such as "two dogs", "the white sheep" or "people on the left"."""
    categories = [name for name, members in builder.scene.objects.items() if len(members) > 1]
    if not categories or (found := _sample_noun_with_members(builder, builder.rng.choice(categories))) is None:
        return None
    noun, members, is_exhaustive = found
    text = pluralize_noun(noun)
    if builder.draw_bernoulli(0.3):
        subject = builder.rng.choice(members)
        if (index := builder.sample_attribute(Phrase(subject, text, []))) is not None:
            matching, lacking = split_by_attribute(members, index)
            is_exhaustive &= len(matching) + len(lacking) == len(members)
            text = builder.format_attribute(Phrase(subject, text, []), index)
            text, members = text.replace(" who is ", " who are ").replace(" that is ", " that are "), matching
    elif builder.draw_bernoulli(0.15) and all(abs(each.box.offsets["left"]) > _MIN_SIDE_OFFSET for each in members):
        side = builder.rng.choice(("left", "right"))
        text, members = f"{text} on the {side}", [each for each in members if each.box.offsets[side] > 0]
    if len(members) < 2:
        return None
    count = len(members) if is_exhaustive and is_countable(noun) else None
    return GeneratedText(add_quantifier(builder, text, count), members, is_exhaustive)


def add_quantifier(builder: PhraseBuilder, plural: str, count: int | None) -> str:
    """Return `plural` bare, with an article, or with its `count` if that is known."""
    forms = _PLURALS
    if count in _NUMBERS and builder.draw_bernoulli(0.4):
        forms = _PAIRS if count == 2 and builder.draw_bernoulli(0.25) else _COUNTS
    return builder.rng.choice(forms).format(plural, count=_NUMBERS.get(count or 0))


def _sample_noun_with_members(builder: PhraseBuilder, category: str) -> tuple[str, list[SceneObject], bool] | None:
    """Return the name of the class, its group or a subtype, the objects that it fits, and whether those are all."""
    scene = builder.scene
    members = [each for each in scene.objects[category] if not each.annotation.is_crowd]
    if not members:
        return None
    if (group := GROUP_BY_CLASS.get(scene.get_coco_class(category))) and builder.draw_bernoulli(0.06):
        # A group also has members outside the dataset's classes.
        return group, [each for each in builder.list_group_members(group) if not each.annotation.is_crowd], False
    subtypes = [index for index in builder.rng.choice(members).attribute_indices if ATTRIBUTES[index].type.is_noun]
    if subtypes and builder.draw_bernoulli(0.5):
        index = builder.rng.choice(subtypes)
        noun = builder.rng.choice(ATTRIBUTES[index].forms)
        # "Player" is a form of several values, so its targets could be incomplete.
        if noun != "player":
            matching, lacking = split_by_attribute(members, index)
            return noun, matching, scene.is_exhaustive(category) and len(matching) + len(lacking) == len(members)
    return builder.sample_class_name(category, 0.25), members, scene.is_exhaustive(category)
