"""tests/deixis/test_stored.py loads and resumes the directories of earlier releases. These tests cover the rules."""

import json
from pathlib import Path

import pytest
import yaml

from deixis_core.errors import UserError
from deixis_core.serialization import migrations
from deixis_core.serialization.weights import read_checkpoint_tensors, read_weights, save_weights

STORED = Path(__file__).parents[2] / "stored"


def test_checkpoint_names_are_migrated_by_the_version_of_their_file(tmp_path):
    (path,) = STORED.glob("format-2/run/checkpoints/*/moments.safetensors")
    old, migrated = read_weights(path), read_checkpoint_tensors(path)
    assert len(migrated) == len(old)
    assert all(name.startswith(("grounder.head_sets.", "grounder.vlm.")) for name in migrated)
    assert any(name.endswith("/exp_avg") and name not in old for name in migrated)
    save_weights(old, tmp_path / "current.safetensors")
    assert read_checkpoint_tensors(tmp_path / "current.safetensors").keys() == old.keys()


@pytest.mark.parametrize("version", [1, 2])
def test_recipe_migration_is_idempotent_and_does_not_modify_its_input(version):
    content = (STORED / f"format-{version}/run/recipe.yaml").read_text()
    migrated = migrations.migrate_recipe(recipe := yaml.safe_load(content), version)
    assert recipe == yaml.safe_load(content) != migrated
    assert migrations.migrate_recipe(migrated, version) == migrated
    assert migrations.migrate_recipe(recipe, migrations.FORMAT_VERSION) == recipe


def test_format_1_distillation_keeps_its_training_behavior():
    train = {"pretrained_lr_scale": 0.1}
    continued = migrations.migrate_recipe({"task": "distill", "init": "student", "train": train}, 1)
    warm_started = migrations.migrate_recipe({"task": "distill", "warm_start": {"source": "a/b"}, "train": train}, 1)
    assert (continued["train"]["pretrained_lr_scale"], warm_started["train"]["pretrained_lr_scale"]) == (1, 0.1)
    assert warm_started["warm_start"] == {"source": "a/b", "experts_norm": False, "train_shortcuts": False}


def test_run_of_a_later_format_is_rejected(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"format_version": migrations.FORMAT_VERSION + 1}))
    with pytest.raises(UserError, match="Upgrade Deixis"):
        migrations.read_run_metadata(tmp_path)
