import numpy as np
import pytest
import tiny
import torch

import deixis
from deixis.grounder_encoder import load_student
from deixis_core.data.discovery import find_images
from deixis_grounding.modeling.grounder import GroundingModel
from deixis_vlm.backbone import Backbone


def test_features_equal_the_grounders_own(run, tmp_path):
    model = GroundingModel.from_pretrained(run / "grounder", "cpu")
    assert model.config.vlm.fusion.hints
    assert model.config.vlm.fusion.shared_experts
    tiny.perturb_weights(model).save_pretrained(tmp_path / "grounder-model")
    encoder = load_student(tmp_path / "grounder-model", "cpu")
    images = tiny.make_images([(3, 4), (2, 2)], 16)
    for image, features in zip(images, encoder.embed(images, min_pixels=0)):
        encoded = model.vlm.encode_images(torch.from_numpy(image).permute(2, 0, 1)[None])
        expected = model.vlm.add_teacher_features(encoded, embed_patches=False).patches
        assert features.patches.keys() == {"student", "siglip2", "dinov2"}
        for name, patches in features.patches.items():
            np.testing.assert_allclose(patches, expected[name][0].detach(), atol=1e-4)
    with pytest.raises(deixis.UserError, match="Save the grounder"):
        encoder.save_pretrained(tmp_path / "student")


def test_embed_command_accepts_a_grounder(run, scenes, command, tmp_path):
    assert command("embed", run / "grounder", scenes / "test", "--out", tmp_path / "features.npz")[0] == 0
    expected = load_student(run / "grounder").embed(find_images(scenes / "test"))
    actual = np.load(tmp_path / "features.npz")["siglip2"]
    np.testing.assert_allclose(actual, [features.summary["siglip2"] for features in expected], atol=1e-5)


def test_grounder_serves_as_the_student_of_a_new_grounder(run):
    model, backbone = GroundingModel.from_pretrained(run / "grounder", "cpu"), Backbone.load(run / "grounder")
    expected = model.vlm.encoder.state_dict()
    assert backbone.heads.keys() == {"siglip2", "dinov2"}
    assert not any("text_experts" in name for name in backbone.encoder.state_dict())
    for name, weight in backbone.encoder.state_dict().items():
        assert torch.equal(weight, expected[name])
