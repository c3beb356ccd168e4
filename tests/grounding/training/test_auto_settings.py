import shutil
from unittest.mock import patch

import pytest
import torch

from deixis import UserError
from deixis.recipes import load_recipe
from deixis_core.pretrained import hub
from deixis_grounding.data.records import Annotation, Expression, ImageRecord, Target
from deixis_grounding.training import auto_settings


@pytest.fixture(scope="module")
def init(tmp_path_factory):
    """A model directory with only the config of deixis-base, which is all that the settings depend on."""
    directory = tmp_path_factory.mktemp("init")
    shutil.copy(hub.resolve_model("deixis-base") / "config.json", directory)
    return directory


def resolve_recipe(init, image_count, object_side, *, on_gpu=False, expressions=(), **overrides):
    objects = [Annotation(Target((0, 0, object_side, object_side), None, ""), "part")]
    records = [ImageRecord("", "", (1000, 1000), expressions=list(expressions), objects=objects)] * image_count
    recipe = load_recipe("grounding/finetune", {"init": str(init)} | overrides)
    with patch.object(auto_settings, "get_default_device", lambda: torch.device("cuda" if on_gpu else "cpu")):
        return auto_settings.resolve_auto_settings(recipe, records)


@pytest.mark.parametrize(
    ("image_count", "object_side", "side", "variants"),
    [(200, 75, 448, 5), (200, 65, 512, 4), (400, 20, 640, 2), (800, 20, 640, 1), (801, 20, 512, 1), (9, 75, 448, 16)],
)
def test_small_objects_get_more_pixels_and_small_sets_more_variants(init, image_count, object_side, side, variants):
    recipe = resolve_recipe(init, image_count, object_side)
    assert (recipe.resolution.max_pixels, recipe.variants, recipe.specialist) == (side**2, variants, True)


def test_explicit_settings_are_kept_even_if_they_equal_a_default(init):
    resolution = {"min_pixels": 384**2, "max_pixels": 448**2}
    recipe = resolve_recipe(init, 400, 20, resolution=resolution, variants=7, specialist=True, lora={"rank": 2})
    assert (recipe.resolution.max_pixels, recipe.variants, recipe.specialist) == (448**2, 7, True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"specialist": True, "expressions": [Expression("the left part", ())]}, "specialist=true"),
        ({"head": {"width": 64}}, "its own `head`"),
    ],
)
def test_setting_that_cannot_be_honoured_is_an_error(init, options, message):
    with pytest.raises(UserError, match=message):
        resolve_recipe(init, 10, 20, **options)


def test_encoder_trains_by_default_only_on_a_gpu(init):
    assert [resolve_recipe(init, 10, 20, on_gpu=on_gpu).tune_encoder for on_gpu in (False, True)] == [False, True]
