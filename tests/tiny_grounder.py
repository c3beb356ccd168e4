"""Tiny random grounders that need no training run."""

from pathlib import Path

import numpy as np
import pytest
import tiny
import torch

from deixis_core.serialization.model_directory import ModelDirectory
from deixis_grounding.config import GrounderConfig
from deixis_grounding.modeling.grounder import GroundingModel
from deixis_vlm.build import rebuild_vlm

STORED = Path(__file__).parent / "stored"
TEXTS = ["the red circle", "left square", "all the blue triangles above a cross"]


def make_resolution(side):
    return {"max_pixels": side**2, "square": True}


def build_region_model(finetuned=(), window=None, **head):
    """`finetuned` holds the `HeadSetConfig` fields of each fine-tuned head set."""
    directory = ModelDirectory.open(STORED / "format-2/grounder")
    head = tiny.HEAD | tiny.REGIONS["head"] | {"text_styles": True, "exemplars": False} | head
    defaults = {"head": head | {"exemplars": False}, "resolution": make_resolution(64)}
    head_sets = {f"finetuned-{number}": defaults | fields for number, fields in enumerate(finetuned, 1)}
    settings = directory.settings | {"head": head, "finetuned_head_sets": head_sets, "prior_share": 0.3}
    settings["vlm"]["fusion"]["window"] = window
    config = GrounderConfig.model_validate(settings)
    torch.manual_seed(0)
    model = GroundingModel(config, rebuild_vlm(config.vlm, directory.path))
    weights = directory.load_weights()
    model.load_state_dict({name: weight for name, weight in weights.items() if name.startswith("vlm.")}, strict=False)
    for head_set in model.head_sets.values():
        head_set.head.classifier.vocabulary.copy_(weights["head_sets.base.head.classifier.vocabulary"])
        if head_set.blocks:
            head_set.copy_blocks(model.vlm.fusion_blocks)
    tiny.perturb_weights(model.head_sets, 0.03)
    return model.eval()


def load_voting_model():
    return GroundingModel.from_pretrained(STORED / "format-1/grounder", "cpu")


def assert_same_prediction(actual, expected):
    assert (actual.text, actual.head_set, actual.at_limit) == (expected.text, expected.head_set, expected.at_limit)
    assert len(actual) == len(expected) > 0
    np.testing.assert_allclose(actual.boxes, expected.boxes, atol=0.02)
    np.testing.assert_allclose(actual.heat_map, expected.heat_map, atol=1e-3)
    assert actual.scores == pytest.approx(expected.scores, rel=1e-3)
    for a, b in zip(actual, expected):
        np.testing.assert_allclose(a.mask_logits, b.mask_logits, atol=5e-3)
