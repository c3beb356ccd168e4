import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import deixis
from deixis.recipes import load_recipe
from deixis_distill.importer import convert_state_dict

IMAGE_NAMES = ["wide", "tall", "row"]


@pytest.mark.parametrize("order", [["wide"], ["tall"], ["row"], IMAGE_NAMES, IMAGE_NAMES[::-1]], ids="+".join)
@pytest.mark.parametrize("name", ["tiny-moe", "tiny-dense"])
def test_imported_model_matches_reference_outputs(shared, command, tmp_path, name, order):
    directory = shared / "siglino-format"
    torch.save(load_file(directory / f"{name}.safetensors"), tmp_path / "released.pt")
    source = tmp_path / "released.pt" if len(order) > 1 else directory / f"{name}.safetensors"
    assert command("import", source, "--top-k", 3, "--out", tmp_path / "student")[0] == 0
    expected = load_file(directory / f"{name}.expected.safetensors")
    results = deixis.load(tmp_path / "student").embed(
        [directory / f"{image_name}.png" for image_name in order], min_pixels=0
    )
    for image_name, features in zip(order, results):
        for head, reference_name in {"student": "siglino", "dinov3": "dinov3", "siglip2": "siglip2"}.items():
            patches = features.patches[head].reshape(-1, features.patches[head].shape[-1])
            np.testing.assert_allclose(
                patches, expected[f"{image_name}/patch_features/{reference_name}"], atol=1e-4, rtol=0
            )
            np.testing.assert_allclose(
                features.summary[head], expected[f"{image_name}/summary_features/{reference_name}"], atol=1e-4, rtol=0
            )


@pytest.mark.parametrize(
    ("name", "top_k", "recipe"),
    [
        ("siglino-0.3B", 6, "stage1"),
        ("siglino-0.15B", 2, "top2"),
        ("dense-0.6B", None, "dense-0.6b"),
        ("dense-70M", None, "dense-70m"),
        ("dense-30M", None, "dense-30m"),
    ],
)
def test_released_layout_matches_its_recipe(shared, name, top_k, recipe):
    shapes = json.loads((shared / "siglino-format/released-layouts.json").read_text())[name]
    weights = {
        key.replace("layers.0.", f"layers.{layer}."): torch.empty(shape, device="cpu" if "freqs" in key else "meta")
        for key, shape in shapes.items()
        if not key.startswith("_")
        for layer in range(shapes["_layers"])
    }
    with torch.device("meta"):
        student = convert_state_dict(weights, top_k, name)
    assert student.config.encoder == load_recipe(f"distill/paper-{recipe}").encoder


def test_imported_student_initializes_training(shared, command, recipes, pretrained, scenes, tmp_path):
    command("import", shared / "siglino-format/tiny-moe.safetensors", "--top-k", 3, "--out", student := tmp_path / "s")
    options = {"data": scenes / "train.json", "out": tmp_path / "g", "overrides": [f"student={student}"]}
    assert deixis.load(deixis.train(recipes["grounder"], **options)).config.vlm.encoder.experts.count == 7
    teachers = {"encoder": None, "init": str(student), "teachers.dinov2": None}
    out = deixis.train(recipes["student"], scenes / "train", out=tmp_path / "d", overrides=teachers)
    assert set(deixis.load(out).heads) == {"siglip2"}


def test_invalid_checkpoints_are_rejected(shared, command, tmp_path):
    moe = shared / "siglino-format/tiny-moe.safetensors"
    torch.save(load_file(moe) | {"surprise": torch.ones(1)}, tmp_path / "extra.pt")
    torch.save({"cls_token": print}, tmp_path / "code.pt")
    (tmp_path / "cut.safetensors").write_bytes(moe.read_bytes()[:9000])
    cases = {"extra.pt": "surprise", "code.pt": "plain tensors", "cut.safetensors": "Download it again"}
    for name, message in cases.items():
        assert message in command("import", tmp_path / name, "--top-k", 3, "--out", tmp_path / "out")[0]
    assert "Add --top-k" in command("import", moe, "--out", tmp_path / "out")[0]
    assert not (tmp_path / "out").exists()
