import json
import shutil

import pytest
from PIL import Image
from safetensors.torch import load_file, save_file

import deixis
from benchmarks.synthetic import generate_image
from deixis_core.serialization.job_identity import JobIdentity

SCENES = {"scenes": {"train": 30, "test": 6}}


def perturb_weight(model):
    weights = load_file(model / "model.safetensors")
    weights[min(weights)] += 1
    save_file(weights, model / "model.safetensors")


def test_difference_names_the_key_or_input():
    job = JobIdentity({"train": {"lr": 1, "workers": 2}, "texts": ("a",)}, {"data": "x", "weights": "y"})
    stored = JobIdentity({"train": {"lr": 1, "workers": 3}, "texts": ["a"]}, {"data": "x"})
    assert job.describe_difference(stored) == "its train.workers is 3, not 2"
    assert job.describe_difference(stored, ignored_keys={"train.workers"}) is None
    assert job.describe_difference(JobIdentity(job.settings, {"weights": "z"})) == "it was made with other weights"


def test_grounder_is_refused_when_its_student_is_missing(run, recipes, tmp_path):
    output_directory = shutil.copytree(run, tmp_path / "run")
    shutil.rmtree(output_directory / "student")
    with pytest.raises(deixis.UserError, match="built on a model that is no longer"):
        deixis.train(
            recipes["pipeline"], out=output_directory, overrides=SCENES | {"student.train.lr": 0.5}, resume=True
        )
    assert not (output_directory / "student").exists()


@pytest.mark.parametrize("dry_run", [False, True])
def test_grounder_is_refused_when_its_student_has_changed(run, recipes, tmp_path, dry_run):
    output_directory = shutil.copytree(run, tmp_path / "run")
    perturb_weight(output_directory / "student/model")
    with pytest.raises(deixis.UserError, match="other starting weights"):
        deixis.train(recipes["pipeline"], out=output_directory, overrides=SCENES, dry_run=dry_run)


def test_initial_model_is_identified_by_content(run, recipes, tmp_path, capsys):
    def train(student):
        overrides = [f"student={student}", "train.steps=1"]
        deixis.train(
            recipes["grounder"], run / "scenes/train.json", out=output_directory, overrides=overrides, resume=True
        )

    output_directory = tmp_path / "out"
    train(first := shutil.copytree(run / "student/model", tmp_path / "first"))
    shutil.rmtree(output_directory / "model")
    train(renamed := first.rename(tmp_path / "renamed"))
    assert "after step 1" in capsys.readouterr().err
    perturb_weight(renamed)
    with pytest.raises(deixis.UserError, match="other starting weights"):
        train(renamed)


@pytest.mark.parametrize("key", ["teachers.dinov2", "warm_start.source"])
def test_teacher_is_identified_by_content(key, run, pretrained, tmp_path, capsys):
    def train(model):
        recipe = {
            "task": "distill",
            "teachers": {"dinov2": str(pretrained / "dinov2-registers")},
            "warm_start": {"source": str(pretrained / "dinov2-registers"), "experts": {"count": 2, "active": 1}},
            "sizes": [{"min_pixels": 0, "max_pixels": 56**2}],
            "calibration_images": 4,
            "train": {"steps": 1, "tokens": 64},
        }
        (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
        overrides = [f"{key}={model}"]
        deixis.train(tmp_path / "recipe.yaml", run / "scenes/train.json", out=tmp_path / "out", overrides=overrides)

    train(first := shutil.copytree(pretrained / "dinov2-registers", tmp_path / "first"))
    perturb_weight(changed := shutil.copytree(first, tmp_path / "changed"))
    renamed = first.rename(tmp_path / "renamed")
    with pytest.raises(deixis.UserError, match=f"other weights in {key}"):
        train(changed.rename(first))
    train(renamed)
    assert "has finished" in capsys.readouterr().err


def test_resume_is_refused_when_an_exif_orientation_changes(recipes, tmp_path):
    def train(orientation):
        exif[0x0112] = orientation
        generate_image((200, 200), 0).save(tmp_path / "images/a.jpg", exif=exif, quality=95)
        options = {"out": tmp_path / "run", "overrides": ["train.steps=1"], "resume": True}
        deixis.train(recipes["student"], tmp_path / "images", **options)

    exif = Image.Exif()
    (tmp_path / "images").mkdir()
    train(1)
    train(1)
    with pytest.raises(deixis.UserError, match="other data"):
        train(3)
