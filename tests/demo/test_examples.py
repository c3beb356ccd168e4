"""The real deixis-base on the demo's built-in examples. The test skips until SigLIP2 is downloaded."""

import numpy as np
import pytest
from gradio.media import MEDIA_ROOT
from huggingface_hub import try_to_load_from_cache

import deixis
from deixis_demo.examples import BUILT_IN_EXAMPLES
from deixis_grounding.box_ops import compute_pairwise_iou

BASE_MODEL = "google/siglip2-base-patch16-224"
# Model-labelled boxes of every object that an expression refers to, as fractions of the image size.
EXPECTED_BOXES = {
    "the running cheetah": [(0.16, 0.35, 0.75, 0.69)],
    "rightmost animal": [(0.66, 0.13, 1.0, 0.66)],
    "tower": [(0.08, 0.1, 1.0, 1.0)],
    "cheetah": [(0.09, 0.1, 0.96, 1.0)],
}


def test_built_in_examples_give_exactly_the_expected_objects():
    if not isinstance(try_to_load_from_cache(BASE_MODEL, "config.json"), str):
        pytest.skip(f"needs `hf download {BASE_MODEL}`")
    grounder = deixis.load()
    for name, texts in BUILT_IN_EXAMPLES.items():
        for prediction in grounder.predict(MEDIA_ROOT / "images" / name, texts.splitlines()):
            expected = np.array(EXPECTED_BOXES[prediction.text]) * (prediction.image_size * 2)
            assert len(prediction) == len(expected), prediction
            assert compute_pairwise_iou(expected, prediction.boxes).max(1).min() > 0.7, prediction
