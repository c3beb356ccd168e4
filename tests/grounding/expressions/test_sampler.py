import random
import subprocess
import sys
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from deixis_grounding.data.records import Annotation, Expression, ImageRecord, Target
from deixis_grounding.expressions.config import ExpressionsConfig
from deixis_grounding.expressions.flipping import flip_sentence
from deixis_grounding.expressions.generator import ExpressionGenerator
from deixis_grounding.expressions.sampler import oversample_records, sample_class_queries, sample_expressions
from deixis_grounding.expressions.style import classify_text_style

LEFT, RIGHT = Target((0, 0, 45, 50), None, ""), Target((50, 50, 100, 100), None, "")


def make_record(*objects, **fields):
    annotations = [Annotation(target, name) for name, target in objects]
    return ImageRecord("a", "", (100, 100), objects=annotations, categories=("dog", "cat", "person"), **fields)


def test_style_of_texts():
    literal = """red shirt, the pillows, handle of the cup, the dog's ear, two dogs, Tank Top, red top, license plate,
        wooden cutting board, the woman\u2019s face, black and white cow, all the people, back of the chair,
        tall building, a pair of skis, white-queen, baby elephant, orange ceiling"""
    referring = """left dog, man in red, man blue shirt, the man who is not sitting, dog chasing ball, cat sleeping,
        zebra top, second chair, the cup on the table, head of the man on the left, bigger bus, person without a hat,
        one holding flowers, a player pitching a ball"""
    assert [text for text in literal.split(",") if classify_text_style(text) != "literal"] == []
    assert [text for text in referring.split(",") if classify_text_style(text) != "referring"] == []


def test_style_module_does_not_import_torch():
    code = "import sys, deixis_grounding.expressions.style; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", f"import sys; sys.path = {sys.path}; {code}"]).returncode == 0


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Man on the Left.", "Man on the right."),
        ("rightmost dog left of the chair", "leftmost dog right of the chair"),
        ("guy chompin a bright pizza", "guy chompin a bright pizza"),
        ("woman on the right in blue", "woman on the left in blue"),
        ("2nd cow from left", "2nd cow from right"),
        ("the man right behind the dog", None),
        ("donut at 3 o'clock", None),
        ("sheep at 9pm", None),
        ("player number 28", None),
        ("mann links", None),
        ("pizza a sinistra", None),
        ("左边的狗", None),
        ("dog on lefft", None),
        ("dog on rigth", None),
        ("the bottomleft dog", None),
    ],
)
def test_sentence_is_flipped_only_if_it_stays_true(text, expected):
    assert flip_sentence(text) == expected


@given(st.lists(st.sampled_from(["left", "right", "leftmost", "dog", "of", "the", "light"]), min_size=1).map(" ".join))
def test_flipping_twice_restores_the_sentence(text):
    assert flip_sentence(flip_sentence(text)) == text


def test_flipped_view_gets_only_flippable_sentences():
    sentences = [Expression("left dog", (LEFT,)), Expression("dog at 3pm", (RIGHT,))]
    record = ImageRecord("a", "", (100, 100), expressions=sentences)
    sampled = sample_expressions(record, ExpressionsConfig(), random.Random(0), is_flipped=True)
    assert sampled == [Expression("right dog", (LEFT,), style="referring")]


def test_referring_sentence_is_taught_as_literal_only_if_it_names_its_target():
    sentences = [Expression(text, (LEFT,), style="referring") for text in ("old man", "red shirt", "brown dog")]
    record, rng = make_record(("person", LEFT), ("dog", RIGHT), expressions=sentences), random.Random(0)
    sampled = [each for _ in range(20) for each in sample_expressions(record, ExpressionsConfig(per_image=5), rng)]
    assert {each.text for each in sampled if each.kind is None and each.style == "literal"} == {"old man"}


def test_class_queries_list_present_then_absent_names():
    regions = [Annotation(RIGHT, "lamp"), Annotation(LEFT, "")]
    record = make_record(("dog", LEFT), ("dog", RIGHT), regions=regions, pseudo_negative_categories=("wolf", "lamp"))
    queries = sample_class_queries(record, random.Random(0), 10)
    assert [(each.text, each.targets, each.is_exhaustive) for each in queries] == [
        ("dog", (LEFT, RIGHT), True),
        ("lamp", (RIGHT,), False),
        ("cat", (), True),
        ("person", (), True),
        ("wolf", (), True),
    ]
    assert {each.style for each in queries} == {"literal"}
    assert [bool(each.targets) for each in sample_class_queries(record, random.Random(0), 3)] == [True, True, False]
    record.objects[1].is_crowd = True
    first = sample_class_queries(record, random.Random(0), 10)[0]
    assert (first.targets, first.is_exhaustive) == ((LEFT,), False)


def test_resampling_uses_only_cached_texts():
    config, record = ExpressionsConfig(per_image=4), make_record(("dog", LEFT), ("dog", RIGHT))
    generated = ExpressionGenerator(record, random.Random(5)).generate(200, config.kinds)
    cached = {each.text: each.targets for each in generated}
    original = {each.text for each in sample_expressions(record, config, random.Random(0))}
    resampled = [
        each
        for seed in range(10)
        for each in sample_expressions(record, config, random.Random(0), False, random.Random(seed), cached)
        if each.text not in original
    ]
    assert len({each.text for each in resampled}) > 4
    assert all(each.targets == cached[each.text] for each in resampled)


def test_oversampling_repeats_images_with_distractors_or_sentences():
    records = [make_record(("dog", LEFT)), make_record(("dog", LEFT), ("dog", RIGHT))]
    records += [replace(record, expressions=[Expression("the left dog", (LEFT,))]) for record in records]
    epoch = oversample_records(records, ExpressionsConfig(rivals_weight=2, sentences_weight=3))
    assert [epoch.count(record) for record in records] == [1, 2, 3, 4]


def test_recipe_with_point_grid_keys_still_loads():
    regions = {"segmenter_size": 384, "points_per_side": 8, "namer": "a/b", "namer_size": 320, "crop_size": None}
    assert ExpressionsConfig(regions=regions) == ExpressionsConfig(regions={"segmenter_size": 384})
