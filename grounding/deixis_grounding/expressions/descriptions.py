"""Generates long expressions that state several facts about one object."""

from collections import defaultdict

from deixis_grounding.expressions import nouns
from deixis_grounding.expressions.attributes import ATTRIBUTES
from deixis_grounding.expressions.grammar import add_article, is_plural
from deixis_grounding.expressions.phrases import Phrase, PhraseBuilder, apply_attribute
from deixis_grounding.expressions.regions import list_adjectives, list_clothing
from deixis_grounding.expressions.scene import GeneratedText, SceneObject

_MIN_WORDS, _MAX_WORDS = 8, 15

_Facts = dict[str, list[str]]
"""By role: "the [adjective] man with [feature] in [worn] and [accessory] [position] who is [action] [relation]"."""


def generate_description(builder: PhraseBuilder) -> GeneratedText | None:
    """Generate "the woman in a blue jacket who is standing next to a bus"."""
    phrase, facts = builder.sample_noun(builder.sample_subject()), defaultdict[str, list[str]](list)
    for _ in range(builder.rng.choice((1, 2, 2))):
        phrase = _add_attribute(builder, phrase, facts)
    if not facts["accessory"] and builder.draw_bernoulli(0.4):
        _add_clothing(builder, phrase.subject, facts)
    if builder.draw_bernoulli(0.7):
        phrase = _add_relation(builder, phrase, facts)
    # The position comes last, because it only has to exclude the distractors that the other facts leave.
    needs_position = phrase.distractors or sum(map(len, facts.values())) < 2 or builder.draw_bernoulli(0.15)
    if needs_position and (position := builder.sample_position(phrase, "position", "depth", "order")):
        facts["position"].append(builder.format_position(position))
    elif phrase.distractors:
        return None
    text = _format_sentence(builder, phrase, facts)
    return GeneratedText(text, [phrase.subject]) if _MIN_WORDS <= len(text.split()) <= _MAX_WORDS else None


def sample_relative_pronoun(builder: PhraseBuilder, subject: SceneObject, has_several: bool = False) -> str:
    """Return the start of a relative clause, such as "who is" or "that are"."""
    is_person = builder.scene.get_coco_class(subject.category) == "person"
    pronoun = builder.rng.choice(("who", "who", "who", "that") if is_person else ("that", "that", "that", "which"))
    return f"{pronoun} {'are' if has_several or is_plural(subject.category) else 'is'}"


def _add_attribute(builder: PhraseBuilder, phrase: Phrase, facts: _Facts) -> Phrase:
    if (index := builder.sample_attribute(phrase)) is None:
        return phrase
    value = ATTRIBUTES[index]
    # One fact for each role: "a red shirt and a jacket" would be two garments where the classifier saw one.
    if facts[value.type.role]:
        return phrase
    fact = value.type.fact.replace("#", value.labels[0])
    facts[value.type.role].append(fact.format(top=builder.sample_top(phrase.subject)))
    return apply_attribute(phrase, index, phrase.text)


def _add_clothing(builder: PhraseBuilder, person: SceneObject, facts: _Facts) -> None:
    """Add a garment from the regions. It excludes no distractor, since theirs may be unlabeled."""
    if builder.scene.get_coco_class(person.category) != "person" or not (clothing := list_clothing(builder, person)):
        return
    garment = builder.rng.choice(clothing)
    noun = garment.category
    is_top = noun == "shirt" or noun in nouns.CONFUSABLE_NOUNS["shirt"]
    if is_top and facts["worn"]:
        return
    if noun in ("shoe", "sneaker", "boot", "sandal", "sock", "glove"):
        noun += "s"
    adjectives = [ATTRIBUTES[index].labels[0] for index in list_adjectives(garment)[:1]]
    facts["worn" if is_top else "accessory"].append(add_article("a", " ".join([*adjectives, noun]), noun))


def _add_relation(builder: PhraseBuilder, phrase: Phrase, facts: _Facts) -> Phrase:
    predicate = builder.sample_annotated_relation(phrase.subject)
    if predicate is None and (relation := builder.sample_relation(phrase)):
        predicate, phrase = builder.format_relation(relation), phrase._replace(distractors=[])
    if predicate is not None:
        verb, _, remainder = predicate.partition(" ")
        role = {"with": "feature", "wearing": "accessory"}.get(verb, "relation")
        facts[role] = [predicate] if role == "relation" else list(dict.fromkeys([*facts[role], remainder]))
    return phrase


def _format_sentence(builder: PhraseBuilder, phrase: Phrase, facts: _Facts) -> str:
    rng, subject = builder.rng, phrase.subject
    modifiers = [f"with {' and '.join(facts['feature'])}"] if facts["feature"] else []
    predicates = list(facts["action"])
    if predicates and facts["relation"]:
        # "Standing next to a bus", but "standing and holding a kite", and never "standing sitting on a bench".
        verb = facts["relation"][0].split()[0]
        if verb in ("sitting", "standing", "walking", "lying", "riding", predicates[0]):
            predicates = []
        elif verb.endswith("ing") or verb == "held":
            predicates.append("and")
    predicates += facts["relation"]
    if clothes := " and ".join(facts["worn"] + facts["accessory"]):
        if predicates or builder.draw_bernoulli(0.4):
            modifiers.append(f"{rng.choice(('in', 'wearing'))} {clothes}")
        else:
            predicates.append(f"wearing {clothes}")
    # After a relation, a position would seem to be the landmark's.
    (modifiers if predicates else predicates).extend(facts["position"])
    connector = sample_relative_pronoun(builder, subject) if predicates else ""
    # Without a connector, a preposition would attach to the last modifier: "in a hat next to a bus".
    if predicates and (not modifiers or predicates[0].split()[0].endswith("ing")) and builder.draw_bernoulli(0.5):
        connector = ""
    noun_phrase = builder.add_article(
        phrase._replace(text=" ".join([*facts["adjective"], phrase.text])), ("the", "the", "a")
    )
    return " ".join([noun_phrase, *modifiers, connector, *predicates])
