"""Generates expressions for regions: parts, clothing, stuff, and objects outside the dataset's classes.

Region labels are incomplete, so none of these expressions is exhaustive.
"""

from deixis_grounding.expressions import nouns
from deixis_grounding.expressions.attributes import ATTRIBUTES
from deixis_grounding.expressions.grammar import add_article, is_countable, pluralize_noun
from deixis_grounding.expressions.phrases import Phrase, PhraseBuilder, split_by_attribute
from deixis_grounding.expressions.plurals import add_quantifier
from deixis_grounding.expressions.scene import GeneratedText, SceneObject
from deixis_grounding.expressions.vocabulary import load_list

_POSSESSIVES, _PART_FORMS, _CLOTHING_FORMS = (
    load_list("templates", key) for key in ("possessives", "parts", "clothing")
)
_TYPE_WEIGHTS = {"object": 4, "part": 3, "clothing": 2.5, "stuff": 2}

_Result = tuple[str, list[SceneObject]]


def generate_region(builder: PhraseBuilder) -> GeneratedText | None:
    """Generate a region's name, alone or with its host, color, position or relation."""
    scene, rng = builder.scene, builder.rng
    if not scene.regions:
        return None
    # Sampling the type and then the noun keeps twenty windows from crowding out one sky.
    # Weighting by the score favors human labels, which have 1.
    by_type = scene.region_scores_by_type
    noun_type = rng.choices(list(by_type), [_TYPE_WEIGHTS[each] for each in by_type])[0]
    noun = rng.choices(list(by_type[noun_type]), [0.1 + score for score in by_type[noun_type].values()])[0]
    name = sample_region_name(builder, noun)
    members = scene.wrap_all(scene.regions_by_name[name])
    region = rng.choice([each for each in members if each.category == noun])

    result = None
    if noun in nouns.HOSTS and builder.draw_bernoulli(0.55 if noun_type == "part" else 0.35):
        result = _add_host(builder, name, region, members)
    elif region.attribute_indices and builder.draw_bernoulli(0.25 if noun_type == "stuff" else 0.6):
        result = _add_color(builder, name, region, members)
    elif noun_type != "stuff" and builder.draw_bernoulli(0.25):
        result = _add_location(builder, name, region, members)
    text, targets = result or (_add_determiner(builder, name, name, len(members)), members)
    return GeneratedText(text, targets, is_exhaustive=False)


def sample_region_name(builder: PhraseBuilder, noun: str) -> str:
    """Return `noun`, a synonym or a hypernym."""
    name = builder.rng.choice(nouns.list_names(noun)) if builder.draw_bernoulli(0.7) else noun
    return name if name in builder.scene.regions_by_name else noun


def _add_determiner(builder: PhraseBuilder, text: str, name: str, count: int) -> str:
    """Inflect `text`, which ends in `name`, for `count` targets. A singular may also mean all of them."""
    is_stuff = nouns.NOUN_TYPES.get(nouns.find_noun(name) or "") == "stuff"
    if count > 1 and is_countable(name) and builder.draw_bernoulli(0.15 if is_stuff else 0.6):
        return add_quantifier(builder, pluralize_noun(text), count if count <= 4 and not is_stuff else None)
    articles = ("", "the") if is_stuff else ("", "", "", "the", "the", "the", "a")
    return add_article(builder.rng.choice(articles), text, name)


def _add_host(builder: PhraseBuilder, name: str, region: SceneObject, members: list[SceneObject]) -> _Result | None:
    """Return "the dog's ear" or "the hat on the man on the left"."""
    scene = builder.scene
    if (host := scene.find_host(region)) not in scene.subjects or host is None:
        return None
    phrase = builder.sample_noun(host)
    noun_text = phrase.text
    if phrase.distractors and builder.draw_bernoulli(0.7):
        phrase = builder.add_position(phrase._replace(is_bare=False), "position") or phrase
    if phrase.distractors:
        phrase = builder.add_attribute(phrase) or phrase
    # Where the host's phrase still fits several objects, the expression means the parts of all of them.
    if phrase.distractors and (phrase.text != noun_text or not phrase.is_certain):
        return None
    hosts = [host, *phrase.distractors]
    targets = [each for each in members if scene.find_host(each) in hosts]
    if len(targets) > 1 and builder.draw_bernoulli(0.6):
        name = pluralize_noun(name)
    forms = _CLOTHING_FORMS if nouns.NOUN_TYPES[region.category] == "clothing" else _PART_FORMS
    if phrase.text.endswith(noun_text) and not noun_text.endswith("s"):
        is_compound = scene.get_coco_class(host.category) != "person" and phrase.is_bare
        forms += _POSSESSIVES + (("{host} {}",) if is_compound else ())
    return builder.rng.choice(forms).format(name, host=phrase.text), targets


def _add_color(builder: PhraseBuilder, name: str, region: SceneObject, members: list[SceneObject]) -> _Result | None:
    """Return "red scarf" or "the wooden shelves", unless a region of that name has an unknown color or material."""
    if not (adjectives := list_adjectives(region)):
        return None
    index = builder.rng.choice(adjectives)
    matching, lacking = split_by_attribute(members, index)
    if len(matching) + len(lacking) < len(members):
        return None
    return _add_determiner(builder, f"{ATTRIBUTES[index].labels[0]} {name}", name, len(matching)), matching


def list_adjectives(region: SceneObject) -> list[int]:
    """Return the indices of the region's color and material."""
    return [index for index in region.attribute_indices if ATTRIBUTES[index].type.role == "adjective"]


def _add_location(builder: PhraseBuilder, name: str, region: SceneObject, members: list[SceneObject]) -> _Result | None:
    """Return "the lamp on the left" or "pillow on the bed"."""
    # Some instances may be unlabeled, so no position that needs counting is used.
    phrase = Phrase(region, name, [each for each in members if each is not region], is_certain=False, is_bare=False)
    predicate = None if phrase.distractors else builder.sample_annotated_relation(region)
    if predicate is None and region.category not in nouns.HOSTS and builder.draw_bernoulli(0.4):
        relation = builder.sample_relation(phrase)
        predicate = relation and builder.format_relation(relation)
    located = phrase._replace(text=f"{name} {predicate}") if predicate else builder.add_position(phrase, "position")
    return located and (builder.add_article(located, ("", "the")), [region])


def list_clothing(builder: PhraseBuilder, person: SceneObject) -> list[SceneObject]:
    """Return the clothing regions that `person` wears."""
    scene = builder.scene
    clothing = scene.wrap_all(each for each in scene.regions if nouns.NOUN_TYPES.get(each.category) == "clothing")
    return [each for each in clothing if each.box.compute_coverage(person.box) and scene.find_host(each) is person]
