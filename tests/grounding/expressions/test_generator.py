import random
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deixis_grounding.data.records import Annotation, ImageRecord, Target
from deixis_grounding.data.synthetic import COLORS, SHAPES, draw_scene
from deixis_grounding.expressions.attributes import ATTRIBUTES, parse_attributes
from deixis_grounding.expressions.config import ExpressionsConfig
from deixis_grounding.expressions.generator import ExpressionGenerator
from deixis_grounding.expressions.nouns import COCO_CLASSES

DEFAULT_KINDS = ExpressionsConfig().kinds
ALL_KINDS = dict.fromkeys(DEFAULT_KINDS, 1)
LEFT, RIGHT = (5, 30, 35, 90), (60, 30, 90, 90)


def make_annotation(name, box, *words, **fields):
    return Annotation(Target(box, None, ""), name, attributes=parse_attributes(list(words)), **fields)


def make_record(*objects, regions=(), categories=("dog", "cat", "person", "frisbee"), size=(100, 100)):
    objects, regions = (
        [each if isinstance(each, Annotation) else make_annotation(*each) for each in group]
        for group in (objects, regions)
    )
    return ImageRecord("a", "", size, objects=objects, regions=regions, categories=categories)


def generate_expressions(record, kinds, count):
    """Generate in small batches, since one batch holds each text with only one of its articles."""
    generator = ExpressionGenerator(record, random.Random(0))
    return [each for _ in range(count // 2) for each in generator.generate(4, kinds)]


def generate_texts(record, kinds=DEFAULT_KINDS, count=500):
    expressions = generate_expressions(record, kinds, count)
    return {each.text: [target.box for target in each.targets] for each in expressions}


def make_scene(rng):
    """Return a synthetic record, and each object's shape, color and box."""
    image, annotations = draw_scene(rng)
    objects = [
        (SHAPES[each["category_id"]], *each["attributes"].values(), (x, y, x + w, y + h))
        for each in annotations
        for x, y, w, h in [each["bbox"]]
    ]
    annotated = ((shape, box, color) for shape, color, box in objects)
    return make_record(*annotated, categories=SHAPES, size=image.size), objects


@settings(max_examples=60)
@given(st.integers(0, 10**6))
def test_targets_match_an_independent_parser(seed):
    record, objects = make_scene(rng := random.Random(seed))
    sort_keys = {
        "left": lambda b: -b[0] - b[2],
        "right": lambda b: b[0] + b[2],
        "top|upper|highest": lambda b: -b[1] - b[3],
        "bottom|lower|lowest": lambda b: b[1] + b[3],
        "big|large": lambda b: b[2] - b[0],
        "small|little": lambda b: b[0] - b[2],
    }
    kinds = dict.fromkeys(["class", "attribute", "position", "size", "plural", "absent"], 1)
    for expression in ExpressionGenerator(record, rng).generate(30, kinds):
        text = expression.text.replace("light", "white").replace("dark", "black")
        shape = next((shape for shape in SHAPES if shape in text), None)
        color = re.search(r"\b(red|green|blue|yellow|purple|white|black|orange|pink|brown|gr[ae]y)", text)
        expected = [box for s, c, box in objects if shape in (s, None) and (not color or c == color[1])]
        keys = [key for words, key in sort_keys.items() if re.search(words, text)]
        if re.search("middle|center", text) or len(keys) > 1 or (not shape and "shape" not in text):
            continue
        if keys and expression.kind == "plural":
            expected = [box for box in expected if (box[0] + box[2] < record.size[0]) == ("left" in text)]
        elif keys and expected:
            expected = [max(expected, key=keys[0])]
        assert sorted(target.box for target in expression.targets) == sorted(expected), expression.text
        for count, words in enumerate(("two|both|pair", "three", "four", "five"), start=2):
            assert not re.search(words, text) or len(expected) == count


@settings(max_examples=40)
@given(st.integers(0, 10**6), st.booleans())
def test_description_fits_only_its_target(seed, is_flipped):
    record, objects = make_scene(rng := random.Random(seed))
    for expression in ExpressionGenerator(record, rng, is_flipped).generate(8, {"description": 1}):
        text, (target,) = expression.text, expression.targets
        assert 8 <= len(text.split()) <= 15
        color, shape, remainder = re.match(rf"\w+ (?:({'|'.join(COLORS)}) )?(\w+)(.*)", text).groups()
        matches = [box for s, c, box in objects if shape in (s, "shape") and color in (c, None)]
        assert target.box in matches, text
        if side := re.fullmatch(r"(?: that| which)?(?: is)? on the (left|right)(?: side.*)?", remainder):
            select = min if (side[1] == "left") != is_flipped else max
            assert target.box == select(matches, key=lambda box: box[0] + box[2]), text


def test_nearly_identical_objects_get_no_singular_expression():
    texts = generate_texts(make_record(("dog", (10, 10, 40, 40)), ("dog", (12, 13, 43, 44))))
    assert {len(boxes) for boxes in texts.values()} == {0, 2}


def test_order_relation_plural_and_absence():
    boxes = [(x, 40, x + 20, 90) for x in (0, 25, 52, 75)]
    record = make_record(*(("person", box) for box in boxes), ("frisbee", (54, 50, 62, 58)))
    texts = generate_texts(record, dict.fromkeys(["order", "relation", "class", "plural", "absent"], 1), 1000)
    assert texts["second person from left"] == [boxes[1]]
    assert texts["person holding a frisbee"] == [boxes[2]]
    assert texts["person"] == texts["all people"] == texts["four people"] == boxes
    assert texts["people on the left"] == boxes[:2]
    assert texts["cat"] == texts["cats"] == []


def test_attribute_is_used_only_if_every_distractor_lacks_it():
    brown, other = ("dog", (10, 10, 40, 40), "Brown"), ("dog", (12, 13, 43, 44))
    texts = generate_texts(make_record(brown, (*other, "white")))
    assert (texts["brown dog"], texts["black dog"]) == ([brown[1]], [])
    assert not any(re.search("brown dog|black dog", text) for text in generate_texts(make_record(brown, other)))


def test_annotated_color_keeps_the_bytes_that_stored_runs_digest():
    expected = np.full(162, np.nan, np.float16)
    expected[91:104] = [0, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 1, 0]
    assert parse_attributes({"Size": "big", "color": " Black"}).tobytes() == expected.tobytes()
    assert parse_attributes({"color": "tartan"}) is parse_attributes(["black", "white"]) is None


def test_crowd_is_neither_a_target_nor_absent():
    crowd = make_annotation("person", (0, 0, 90, 20), is_crowd=True)
    texts = generate_texts(make_record(crowd))
    assert texts
    assert not any(boxes or "person" in text for text, boxes in texts.items())
    record = make_record(crowd, ("person", LEFT), ("person", RIGHT))
    plurals = ExpressionGenerator(record, random.Random(0)).generate(30, {"plural": 1})
    assert {(len(each.targets), each.is_exhaustive, "two" in each.text) for each in plurals} == {(2, False, False)}


def test_coco_synonyms_apply_only_to_coco_classes():
    mice = [("mouse", LEFT), ("mouse", RIGHT)]
    assert "computer mouse" in generate_texts(make_record(*mice, categories=COCO_CLASSES))
    for categories in (("mouse",), ("mouse", "rat"), ("mouse", "cat")):
        texts = generate_texts(make_record(*mice, categories=categories), ALL_KINDS)
        assert "left mouse" in texts
        assert not any("computer" in text for text in texts)
    texts = generate_texts(make_record(("child", LEFT), categories=("person", "child")), ALL_KINDS)
    assert all("person" in text or "people" in text for text, boxes in texts.items() if not boxes)


@pytest.mark.parametrize(
    ("name", "plural"),
    [
        ("gloves", "gloves"),
        ("RBC", "RBCs"),
        ("white-queen", "white-queens"),
        ("no helmet", "no helmet"),
        ("type a cell", "type a cells"),
        ("jellyfish", "jellyfish"),
        ("Lab Mouse", "Lab Mice"),
        ("bus", "buses"),
        ("7", "7"),
        ("{x}", "{x}"),
    ],
)
def test_custom_class_name_is_used_verbatim(name, plural):
    categories = (name, "other")
    present = generate_texts(make_record((name, LEFT), (name, RIGHT), categories=categories), ALL_KINDS, 400)
    absent = generate_texts(make_record(("other", LEFT), categories=categories), {"absent": 1}, 100)
    assert len(present[name]) == len(present[f"all {plural}"]) == 2
    assert absent[name] == []
    assert all(name in text or plural in text for text in absent)
    assert not any(re.search(r"\ba (gloves|no )|\b(the|an?) (on|at|to) |white white", t) for t in present | absent)


def test_negation_selects_the_other_objects():
    texts = generate_texts(make_record(("cat", LEFT, "red"), ("cat", RIGHT, "blue")), {"negation": 1})
    assert {"the cat that is not on the left", "the cat that isn't red"} <= set(texts)
    assert all(boxes == [RIGHT if re.search("left|red", text) else LEFT] for text, boxes in texts.items())

    people = [("person", LEFT, "man", "sitting"), ("person", RIGHT, "man", "standing")]
    texts = generate_texts(make_record(*people, ("frisbee", (10, 50, 20, 60))), {"negation": 1})
    assert texts["the man who is not sitting"] == texts["the man without a frisbee"] == [RIGHT]
    assert generate_texts(make_record(people[0]), {"negation": 1})["the man who is not sitting"] == []

    boxes = [(x, 30, x + 25, 90) for x in (0, 35, 70)]
    assert not generate_texts(make_record(*(("cat", box) for box in boxes)), {"negation": 1}, 100)
    record = make_record(*(("cat", *pair) for pair in zip(boxes, ("red", "blue", "blue"))))
    assert sorted(generate_texts(record, {"negation": 1}, 100)["the cats that are not red"]) == boxes[1:]


def test_negated_garment_must_not_contradict_a_region():
    wearer, other = make_annotation("person", LEFT), make_annotation("person", RIGHT)
    wearer.attributes = np.array([value.labels[0] == "a helmet" for value in ATTRIBUTES], np.float16)
    other.attributes = np.zeros(len(ATTRIBUTES), np.float16)
    text = "the person without a helmet"
    assert generate_texts(make_record(wearer, other), {"negation": 1}, 100)[text] == [RIGHT]
    record = make_record(wearer, other, regions=[("helmet", (70, 30, 80, 40))])
    assert text not in generate_texts(record, {"negation": 1}, 100)


def test_region_by_name_position_host_and_color():
    lamps, cap, heads = [(0, 0, 10, 20), (85, 0, 95, 20)], (15, 30, 25, 36), [(14, 30, 26, 45), (60, 40, 70, 50)]
    regions = [*(("lamp", box) for box in lamps), ("cap", cap, "red"), *(("head", box) for box in heads)]
    record = make_record(("person", LEFT), ("dog", RIGHT), regions=[*regions, ("", (0, 50, 9, 59))])
    texts = generate_texts(record, {"region": 1}, 1000)
    assert texts["lamp"] == texts["the lamps"] == lamps
    assert texts["lamp on the left"] == lamps[:1]
    assert texts["the person's hat"] == texts["cap"] == texts["red hat"] == [cap]
    assert texts["the dog's head"] == texts["head of the dog"] == heads[1:]
    assert {box for boxes in texts.values() for box in boxes} == {*lamps, cap, *heads}
    assert not generate_texts(make_record(("dog", RIGHT)), {"region": 1}, 10)


def test_generated_text_has_its_style_and_exhaustiveness():
    record = make_record(("person", LEFT), ("person", RIGHT), regions=[("shirt", (6, 40, 34, 60), "red")])
    expressions = generate_expressions(record, {"region": 1, "position": 1}, 200)
    fields = {each.text: (each.style, each.is_exhaustive) for each in expressions}
    assert fields["red shirt"] == ("literal", False)
    assert fields["person on the left"] == ("referring", True)


def test_hypernym_covers_regions_and_objects():
    record = make_record(("stop sign", LEFT), regions=[("street sign", RIGHT)], categories=COCO_CLASSES)
    assert sorted(generate_texts(record, {"region": 1, "class": 1}, 100)["sign"]) == [LEFT, RIGHT]


def test_relations_use_landmark_regions_and_annotations():
    record = make_record(("person", LEFT), ("person", RIGHT), regions=[("door", (0, 0, 9, 90))])
    assert generate_texts(record, {"relation": 1})["person next to the door"] == [LEFT]
    chasing = make_annotation("dog", LEFT, relations=(("chasing", "ball"),))
    assert generate_texts(make_record(chasing), {"relation": 1}, 20)["dog chasing the ball"] == [LEFT]
    # The other dog may be chasing it too.
    assert not any("chasing" in text for text in generate_texts(make_record(chasing, ("dog", RIGHT)), {"relation": 1}))


def test_hard_negatives_are_similar_classes_or_pseudo_negatives():
    record = make_record(("dog", (40, 40, 60, 60)), categories=("dog", "cat", "yak", "kettle"))
    record.supercategories = {"dog": "animal", "yak": "animal", "kettle": "kitchen"}

    def collect_nouns():
        texts = generate_texts(record, {"near miss": 1}, 50)
        assert not any(texts.values())
        return {noun for text in texts for noun in re.findall("dog|cat|yak|kettle|wolf", text)}

    assert collect_nouns() == {"cat", "yak"}
    record.pseudo_negative_categories = ("wolf",)
    assert collect_nouns() == {"cat", "yak", "wolf"}


def test_absent_class_never_uses_an_ambiguous_synonym():
    texts = generate_texts(make_record(categories=COCO_CLASSES), {"absent": 1}, 2000)
    assert {"stop sign", "the sofa"} & set(texts)
    assert not {"sign", "bag", "glass", "table"} & set(texts)
