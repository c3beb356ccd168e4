import random
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from deixis_grounding.data.records import Annotation, ImageRecord, Target
from deixis_grounding.expressions.caption_phrases import extract_phrases
from deixis_grounding.expressions.config import ExpressionsConfig
from deixis_grounding.expressions.nouns import COCO_CLASSES
from deixis_grounding.expressions.sampler import sample_expressions
from deixis_grounding.pseudo_labels.captions import PhraseScorer, ground_captions

LEFT, RIGHT, TINY = (0, 0, 40, 80), (55, 0, 95, 80), (45, 90, 48, 96)
WORDS = ["a", "the", "man", "dog", "hot", "and", "of", "in", "red", "riding", "hat", "left", "is"]


def make_record(caption, *objects):
    annotations = [Annotation(Target(box, None, ""), name, *is_crowd) for name, box, *is_crowd in objects]
    return ImageRecord("a.jpg", "", (100, 100), objects=annotations, categories=COCO_CLASSES, captions=(caption,))


def ground_phrases(record, scorer=None):
    ground_captions([record], scorer)
    return {phrase.text: [target.box for target in phrase.targets] for phrase in record.phrases}


@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        (
            "A lady in a green coat feeding a pony.",
            {("person", "a lady in a green coat"), ("person", "a lady in a green coat feeding a pony")},
        ),
        ("A blurry photo of a cat asleep", set()),
        ("A blurry photo of a cat on a rug", {("cat", "a cat on a rug")}),
        ("Two kids on a spotted horse holding a flag", {("horse", "a spotted horse")}),
        ("A BLACK AND WHITE COW, GRAZING", {("cow", "a black and white cow")}),
        ("A man and a tall woman waving", {("person", "a tall woman")}),
        ("A boy waves while a girl sleeps", {("person", "a boy waves")}),
        ("A hot dog with onions", {("hot dog", "a hot dog with onions")}),
        ("An empty train station at night", set()),
        ("The bus stops near the shops", set()),
        ("A dog to the left of a tree", set()),
        ("Three zebras in a field", set()),
    ],
)
def test_phrase_describes_one_object(caption, expected):
    assert set(extract_phrases(caption, COCO_CLASSES)) == expected


def test_custom_class_has_no_synonyms():
    classes = ("Valve", "mouse")
    assert extract_phrases("A rusty valve on a pipe", classes) == [("Valve", "a rusty valve on a pipe")]
    assert not extract_phrases("A lady with a hat", classes)


@given(st.lists(st.sampled_from(WORDS), max_size=30).map(" ".join))
def test_phrase_is_a_short_substring_of_its_caption(caption):
    for category, text in extract_phrases(caption, COCO_CLASSES):
        assert text in caption
        assert 2 <= len(text.split()) <= 14
        assert category in ("person", "dog", "hot dog")
        assert "left" not in text


def test_phrase_without_distractors_needs_no_scorer():
    caption = "A man on a horse"
    record = make_record(caption, ("horse", LEFT), ("person", RIGHT), ("person", TINY))
    assert ground_phrases(record) == {"a man on a horse": [RIGHT]}
    assert not ground_phrases(make_record(caption, ("person", LEFT), ("person", RIGHT)))
    assert not ground_phrases(make_record(caption, ("person", LEFT, True)))
    assert not ground_phrases(make_record(caption, ("horse", LEFT)))


@pytest.mark.parametrize(("logits", "expected"), [((10, 13), RIGHT), ((13, 10), LEFT), ((10, 12), None)])
def test_scorer_selects_a_candidate_only_if_confident(logits, expected):
    """Logit differences of 3 and 2 are probabilities of 0.95 and 0.88."""
    record = make_record("A man in a hat", ("person", LEFT), ("person", RIGHT))
    crops = {annotation: np.array([logit]) for annotation, logit in zip(record.objects, logits)}
    scorer = PhraseScorer(crops, lambda texts: np.ones((len(texts), 1)))
    assert ground_phrases(record, scorer) == ({"a man in a hat": [expected]} if expected else {})
    assert not ground_phrases(record, replace(scorer, crop_embeddings={}))


def test_phrases_count_towards_the_expressions_per_image():
    record = make_record("A man in a hat on a brown horse", ("horse", LEFT), ("person", RIGHT))
    assert len(ground_phrases(record)) == 3
    kinds = [each.kind for each in sample_expressions(record, ExpressionsConfig(per_image=4), random.Random(0))]
    assert (kinds.count("caption"), len(kinds)) == (2, 4)
