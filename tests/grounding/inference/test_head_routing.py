import pytest
from hypothesis import given
from hypothesis import strategies as st

from deixis_grounding.expressions.nouns import COCO_CLASSES
from deixis_grounding.inference.head_routing import HeadRouter

FINETUNED = [
    ("pets", ("dog", "person", "hot rod")),
    ("chess", ("white-queen", "Black_King", "A", "狗狗", "+")),
    ("cells", ("RBC", "Platelets", "gasket", "lion", "no-helmet")),
]
CASES = {
    "pets": """dog, Dogs, the dog, A DOG., all the dogs, a photo of a dog, puppy, the puppies, people, persons, human,
        hotrod""",
    "chess": """white queen, WhiteQueen, white_queens, the black king, a, 狗狗, +, the white queen on the left,
        leftmost white queen, the black king next to the dog, one of the white queens, white queen left""",
    "cells": """rbc, RBCs, red blood cells, platelet, the damaged gasket, the gasket that is torn, no helmet,
        big leaking gasket, the gasket lying on the table, the man's gasket, the largest of the gaskets""",
    "base": """hot dog, hot dogs, hotdog, the man holding a dog, the person on the left, the dog's ear, dog bed,
        brown dog, woman, underdog, queen, the pawn next to the white queen, man holding gasket, man holds gasket,
        the man holding a gasket, gasket box, left of the gasket, the gasket's edge, helmet, a cat, no gasket,
        the mechanic fitting a gasket, dog and gasket""",
}


@pytest.mark.parametrize("head_set", CASES)
def test_texts_are_routed_by_meaning(head_set):
    router, texts = HeadRouter(FINETUNED, COCO_CLASSES), [text.strip() for text in CASES[head_set].split(",")]
    assert {text: router.route_text(text) for text in texts} == dict.fromkeys(texts, head_set)


def test_descriptions_are_routed_if_the_base_does_not_know_the_class():
    router = HeadRouter(FINETUNED, ["circle"])
    assert {router.route_text(text) for text in ("the brown dog on the left", "sleeping puppy")} == {"pets"}
    assert {router.route_text(text) for text in ("hot dog", "a big hot dog", "the man holding a dog")} == {"base"}


def test_own_name_takes_precedence_over_a_synonym():
    router = HeadRouter([("first", ["dog"]), ("second", ["puppy"])], [])
    assert [router.route_text(text) for text in ("dogs", "puppies", "pup")] == ["first", "second", "first"]
    assert HeadRouter([("first", ["puppy"])], []).route_text("dog") == "base"


@given(st.lists(st.text(min_size=1, max_size=12).filter(str.strip), min_size=1, max_size=3), st.text(max_size=30))
def test_every_class_name_is_routed_and_any_text_gets_a_head_set(classes, text):
    router = HeadRouter([("tuned", classes)], classes[:1])
    assert {router.route_text(name) for name in classes} == {"tuned"}
    assert router.route_text(text) in ("tuned", "base")
