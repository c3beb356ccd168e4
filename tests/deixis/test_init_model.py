"""A run with `init` applies each key of its recipe, or rejects it."""

import pytest
from safetensors.torch import load_file

import deixis


def read_weights(run):
    return load_file(run / "model/model.safetensors")


def test_distillation_trains_inherited_weights_at_pretrained_rate(run, recipes, tmp_path):
    train = {"steps": 1, "optimizer": "adamw", "lr": 0.01, "pretrained_lr_scale": 0.02, "weight_decay": 0}
    overrides = {"encoder": None, "init": run / "student", "train": train}
    deixis.train(recipes["student"], run / "scenes/test", out=tmp_path, overrides=overrides)
    before, after = (read_weights(path)["encoder.patch_projection.weight"] for path in (run / "student", tmp_path))
    # AdamW's first step changes a weight by the learning rate.
    assert float((after - before).abs().max()) == pytest.approx(0.01 * 0.02, rel=0.01)


def test_warm_start_normalizes_experts_and_trains_other_teachers_shortcut(run, recipes, pretrained, tmp_path):
    overrides = {"encoder": None, "warm_start": {"source": str(pretrained / "siglip")}, "train.pretrained_lr_scale": 0}
    for steps in (1, 3):
        directory = tmp_path / str(steps)
        deixis.train(
            recipes["student"], run / "scenes/test", out=directory, overrides=overrides | {"train.steps": steps}
        )
    early, late = read_weights(tmp_path / "1"), read_weights(tmp_path / "3")
    trained = {name for name in early if ".shortcut." in name and not early[name].equal(late[name])}
    assert trained == {"heads.dinov2.shortcut.weight"}
    assert deixis.load(tmp_path / "3").config.encoder.experts_norm


def test_fine_tuning_uses_recipe_resolution(run, recipes, tmp_path):
    overrides = [f"init={run}", "train.steps=1", "resolution={min_pixels: 0, max_pixels: 1111}"]
    deixis.train(recipes["grounder"], run / "scenes/train.json", out=tmp_path, overrides=overrides)
    assert deixis.load(tmp_path).config.resolution.max_pixels == 1111


def test_fine_tuning_rejects_different_head(run, recipes, tmp_path):
    overrides = [f"init={run}", "head.candidates=7"]
    with pytest.raises(deixis.UserError, match="has its own `head`"):
        deixis.train(recipes["grounder"], run / "scenes/train.json", out=tmp_path, overrides=overrides)
