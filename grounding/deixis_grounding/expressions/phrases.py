"""Builds noun phrases step by step, and tracks the distractors that each step leaves."""

import random
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from deixis_grounding.expressions import nouns, spatial
from deixis_grounding.expressions.attributes import ATTRIBUTES, VALUE_INDICES
from deixis_grounding.expressions.classes import CLASS_GROUPS
from deixis_grounding.expressions.grammar import add_article, escape_articles
from deixis_grounding.expressions.scene import Scene, SceneObject, select_salient
from deixis_grounding.expressions.spatial import Position
from deixis_grounding.expressions.vocabulary import load_table, load_vocabulary, split_list


def _load_templates(key: str) -> dict[str, tuple[str, ...]]:
    table = load_table("templates", key)
    return table | {"right": tuple(form.replace("left", "right") for form in table["left"])}


POSITION_PREDICATES, RELATIONS = _load_templates("position_predicates"), _load_templates("relations")
_POSITIONS = _load_templates("positions")
_ORDINALS = [split_list(names) for names in load_vocabulary("templates")["ordinals"]]
_POSITION_FINDERS = {
    "position": spatial.find_positions,
    "order": spatial.find_orders,
    "depth": spatial.find_depths,
    "size": spatial.find_sizes,
}
GROUP_BY_CLASS = {member: group for group, members in CLASS_GROUPS.items() for member in members}
_MAX_LANDMARK_ATTEMPTS = 4
_MIN_LANDMARK_AREA = 0.005


class Phrase(NamedTuple):
    """A text for `subject`, and the other objects that it may still refer to."""

    subject: SceneObject
    text: str
    distractors: list[SceneObject]
    is_certain: bool = True
    """Whether the text is known to fit every distractor, as counting among them requires."""
    is_bare: bool = True
    """Whether the text is the noun alone."""
    attribute_types: frozenset[str] = frozenset()


class Relation(NamedTuple):
    """How a phrase's subject, and none of its distractors, relates to a landmark that has a unique phrase."""

    name: str
    landmark: Phrase


class PhraseBuilder:
    """Samples the parts of an expression. A method returns None if the scene does not allow its part."""

    def __init__(self, scene: Scene, rng: random.Random) -> None:
        self.scene, self.rng = scene, rng
        # People mostly refer to large objects, and need a description mostly where a class has several.
        weights = (
            min(each.box.area, 0.1) * (5 if len(scene.salient[each.category]) > 1 else 1) for each in scene.subjects
        )
        self._cumulative_weights = list(accumulate(weights))

    def draw_bernoulli(self, probability: float) -> bool:
        return self.rng.random() < probability

    def sample_subject(self) -> SceneObject:
        return self.rng.choices(self.scene.subjects, cum_weights=self._cumulative_weights)[0]

    def sample_class_name(self, category: str, synonym_probability: float = 0.35) -> str:
        """Return the class's name, or a synonym that refers to nothing else in the image."""
        scene = self.scene
        if (synonyms := scene.get_synonyms(category)) and self.draw_bernoulli(synonym_probability):
            synonym = self.rng.choice(synonyms)
            is_shared = any(synonym in (name, *scene.get_synonyms(name)) for name in scene.objects if name != category)
            if not is_shared and synonym not in scene.regions_by_name:
                return synonym
        return escape_articles(category)

    def list_group_members(self, group: str) -> list[SceneObject]:
        """Return the objects of every class in a group, such as "animal"."""
        names = [name for name in self.scene.objects if GROUP_BY_CLASS.get(self.scene.get_coco_class(name)) == group]
        return [each for name in names for each in self.scene.objects[name]]

    def sample_noun(self, subject: SceneObject) -> Phrase:
        """Start a phrase with the subject's class, its group ("animal") or its subtype ("woman")."""
        scene, category = self.scene, subject.category
        if (group := GROUP_BY_CLASS.get(scene.get_coco_class(category))) and self.draw_bernoulli(0.05):
            members = scene.wrap_all(select_salient([each.annotation for each in self.list_group_members(group)]))
            if subject in members:
                return Phrase(subject, group, [each for each in members if each is not subject])
        distractors = [each for each in scene.salient[category] if each is not subject]
        phrase = Phrase(subject, self.sample_class_name(category), distractors)
        subtypes = [index for index in subject.attribute_indices if ATTRIBUTES[index].type.is_noun]
        if subtypes and self.draw_bernoulli(0.7):
            index = self.rng.choice(subtypes)
            return apply_attribute(phrase, index, self.rng.choice(ATTRIBUTES[index].forms))
        return phrase

    def sample_attribute(self, phrase: Phrase) -> int | None:
        """Return the index of a value of an unused type, preferring those that exclude every distractor."""
        indices, weights = [], []
        for index in phrase.subject.attribute_indices:
            attribute_type = ATTRIBUTES[index].type
            if not attribute_type.is_noun and attribute_type.name not in phrase.attribute_types:
                is_distinctive = all(each.lacks_attribute(index) for each in phrase.distractors)
                indices.append(index)
                weights.append(attribute_type.weight * (4 if is_distinctive else 1))
        return self.rng.choices(indices, weights)[0] if indices else None

    def add_attribute(self, phrase: Phrase) -> Phrase | None:
        index = self.sample_attribute(phrase)
        return None if index is None else apply_attribute(phrase, index, self.format_attribute(phrase, index))

    def format_attribute(self, phrase: Phrase, index: int) -> str:
        form = self.rng.choice(ATTRIBUTES[index].forms)
        return form.format(phrase.text, top=self.sample_top(phrase.subject) if "{top}" in form else "")

    def sample_top(self, person: SceneObject) -> str:
        """Return a noun for what `person` wears above the waist."""
        tops = [ATTRIBUTES[index].labels[0] for index in person.attribute_indices if index in VALUE_INDICES["top"]]
        return tops[0] if tops else self.rng.choice(("shirt", "shirt", "shirt", "top"))

    def is_dominant(self, subject: SceneObject) -> bool:
        """Return whether no object of another class is large enough to be meant by "the one"."""
        others = (each for each in self.scene.subjects if each.category != subject.category)
        return all(each.box.area < subject.box.area / 2 for each in others)

    def sample_position(self, phrase: Phrase, *kinds: str) -> Position | None:
        """Return a position that excludes every distractor. `kinds` are "position", "order", "depth" and "size"."""
        boxes = [each.box for each in phrase.distractors]
        positions = [each for kind in kinds for each in _POSITION_FINDERS[kind](phrase.subject.box, boxes)]
        positions = [each for each in positions if phrase.is_certain or each.name not in ("order", "middle")]
        return self.rng.choice(positions) if positions else None

    def add_position(self, phrase: Phrase, kind: str) -> Phrase | None:
        if (position := self.sample_position(phrase, kind)) is None:
            return None
        omits_noun = phrase.is_bare and phrase.distractors and self.draw_bernoulli(0.1)
        noun = "one" if omits_noun and self.is_dominant(phrase.subject) else phrase.text
        # "Leftmost" and "lower" imply another instance, and "on the left" does not.
        text = (
            self.format_position(position, noun) if phrase.distractors else f"{noun} {self.format_position(position)}"
        )
        return phrase._replace(text=text, distractors=[], is_bare=False)

    def format_position(self, position: Position, noun: str | None = None) -> str:
        """Return `noun` with its position, or without `noun` a predicate such as "on the left"."""
        forms = (POSITION_PREDICATES if noun is None else _POSITIONS)[position.name]
        y = {"top": "upper", "bottom": "lower"}[position.y] if position.y and self.draw_bernoulli(0.3) else position.y
        nth = self.rng.choice(_ORDINALS[position.rank]) if position.name == "order" else ""
        return self.rng.choice(forms).format(noun, x=position.x, y=y, nth=nth)

    def sample_relation(self, phrase: Phrase) -> Relation | None:
        """Relate the subject to a labeled object, or at times to a region."""
        scene, subject = self.scene, phrase.subject
        uses_regions = scene.regions and self.draw_bernoulli(0.3)
        candidates = scene.regions if uses_regions else [each.annotation for each in scene.subjects]
        boxes = [each.box for each in phrase.distractors]
        for other in scene.wrap_all(self.rng.sample(candidates, min(len(candidates), _MAX_LANDMARK_ATTEMPTS))):
            if other is subject or other in phrase.distractors:
                continue
            classes = (scene.get_coco_class(subject.category), scene.get_coco_class(other.category))
            if names := spatial.find_relations(subject.box, boxes, other.box, classes):
                landmark = self._describe_region(other) if uses_regions else self._describe_object(other)
                if landmark is not None:
                    return Relation(self.rng.choice(names), landmark)
        return None

    def _describe_object(self, landmark: SceneObject) -> Phrase | None:
        phrase = self.sample_noun(landmark)
        if phrase.distractors or self.draw_bernoulli(0.1):
            phrase = self.add_attribute(phrase) or phrase
        return None if phrase.distractors else phrase

    def _describe_region(self, landmark: SceneObject) -> Phrase | None:
        name = landmark.category
        is_standalone = nouns.NOUN_TYPES.get(name) == "object" and self.scene.find_host(landmark) is None
        is_distinct = len(self.scene.regions_by_name[name]) == 1 and landmark.box.area > _MIN_LANDMARK_AREA
        return Phrase(landmark, name, []) if is_standalone and is_distinct else None

    def format_relation(self, relation: Relation) -> str:
        """Return a predicate such as "holding a cup"."""
        articles = ("a", "a", "the") if relation.name in ("holding", "wearing", "riding") else ("the", "the", "a")
        return f"{self.rng.choice(RELATIONS[relation.name])} {self.add_article(relation.landmark, articles)}"

    def sample_annotated_relation(self, subject: SceneObject) -> str | None:
        """Return a predicate from the annotation's own relations. Distractors may share it without saying so."""
        if not subject.annotation.relations:
            return None
        predicate, name = self.rng.choice(subject.annotation.relations)
        article = "a" if predicate in ("wearing", "holding", "carrying", "riding", "with") else "the"
        return f"{predicate} {add_article(article, name, name)}"

    def add_article(self, phrase: Phrase, articles: Sequence[str] = ("", "", "", "the", "the", "a")) -> str:
        return add_article(self.rng.choice(articles), phrase.text, phrase.subject.category)


def apply_attribute(phrase: Phrase, index: int, text: str) -> Phrase:
    """Return `phrase` reworded as `text`, without the distractors that lack attribute value `index`."""
    distractors = [each for each in phrase.distractors if not each.lacks_attribute(index)]
    is_certain = phrase.is_certain and all(index in each.attribute_indices for each in distractors)
    attribute_types = phrase.attribute_types | {ATTRIBUTES[index].type.name}
    return Phrase(phrase.subject, text, distractors, is_certain, False, attribute_types)


def split_by_attribute(objects: Sequence[SceneObject], index: int) -> tuple[list[SceneObject], list[SceneObject]]:
    """Return the objects that have attribute value `index`, and those that lack it. Uncertain ones are in neither."""
    matching = [each for each in objects if index in each.attribute_indices]
    return matching, [each for each in objects if each.lacks_attribute(index)]
