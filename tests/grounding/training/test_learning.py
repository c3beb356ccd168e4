"""Training makes predictions depend on the text."""

import json
import random
from statistics import fmean

import numpy as np
import pytest
import tiny

import deixis
from deixis_grounding.box_ops import compute_iou
from deixis_grounding.data import synthetic

KINDS = {"attribute": 3}
SMALL = {
    "encoder": tiny.ENCODER | {"layers": 1, "experts": None, "dense_width": 48, "norm": "layer"},
    "resolution": {"min_pixels": 0, "max_pixels": 96**2},
    "expressions": {"per_image": 6, "rivals_weight": 1, "kinds": KINDS},
    "loss": {"gram": 0},
    "validation_images": 0,
    "train": {"steps": 200, "tokens": 330, "lr": 6e-3, "log_every": 100, "save_every": 500},
}


@pytest.fixture(scope="module")
def many_scenes(tmp_path_factory):
    directory = tmp_path_factory.mktemp("many") / "scenes"
    synthetic.write_scenes(directory, 300, 60, KINDS)
    return directory


@pytest.mark.parametrize("head", ["voting", "regions"])
def test_accuracy_is_higher_with_the_true_texts_than_with_shuffled_ones(
    recipes, pretrained, many_scenes, tmp_path, head
):
    overrides = dict(SMALL)
    if head == "regions":
        overrides |= {
            "head": tiny.REGIONS["head"] | {"layers": 1, "mask_layers": 1, "neck_layers": 1},
            "resolution.square": True,
            "vlm.text_encoder": str(pretrained / "siglip"),
        }
    grounder = deixis.load(
        deixis.train(recipes["grounder"], many_scenes / "train.json", out=tmp_path, overrides=overrides)
    )
    rows = [json.loads(line) for line in (many_scenes / "test.jsonl").read_text().splitlines()]
    rows = [row for row in rows if len(row["boxes"]) == 1]

    def measure_accuracy(texts):
        queries = [(many_scenes / row["image"], [text]) for row, text in zip(rows, texts)]
        boxes = [prediction.instances[0].box for (prediction,) in grounder.predict_each(queries, top=1, threshold=0)]
        return fmean(compute_iou(np.array(boxes), np.array([row["boxes"][0] for row in rows])) >= 0.5)

    texts = [row["text"] for row in rows]
    assert measure_accuracy(texts) > measure_accuracy(random.Random(0).sample(texts, len(texts))) + 0.25


@pytest.mark.parametrize("student", ["siglip", "dinov2-registers"])
def test_stock_vit_serves_as_the_backbone(recipes, scenes, pretrained, tmp_path, student):
    text_encoder = "teacher" if student == "siglip" else str(pretrained / "siglip")
    overrides = tiny.REGIONS | {
        "student": str(pretrained / student),
        "vlm.text_encoder": text_encoder,
        "train.steps": 2,
    }
    grounder = deixis.load(deixis.train(recipes["grounder"], scenes / "train.json", out=tmp_path, overrides=overrides))
    assert (grounder.model.vlm.aligned_head is not None) == (student == "siglip")
    assert grounder.predict(scenes / "test/00000.png", "circle", threshold=0).instances
