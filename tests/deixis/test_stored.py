"""Directories that releases wrote still open. They are never rewritten: a new format adds a directory."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from PIL import Image

import deixis

STORED = Path(__file__).parents[1] / "stored"
VERSIONS = sorted(STORED.glob("format-*"))
(IMAGE,) = tiny.make_images([(5, 7)])


def write_data(directory):
    Image.fromarray(IMAGE).save(directory / "a.png")
    row = {"image": "a.png", "text": "red circle", "boxes": [[2, 3, 20, 15]], "masks": [[[2, 3, 20, 3, 20, 15]]]}
    return tiny.write_json_lines(directory / "data.jsonl", [row])


def compute_outputs(grounder, student):
    def summarize_prediction(text):
        best = grounder.predict(IMAGE, text, threshold=0).instances[0]
        return [*best.box, best.score, float(best.mask_logits.mean())]

    summaries = {name: summary.tolist() for name, summary in student.embed(IMAGE).summary.items()}
    classes = [name for head_set in grounder.config.finetuned_head_sets.values() for name in head_set.classes]
    finetuned = {f"specialist for {name}": summarize_prediction(name) for name in classes}
    return {"grounder": summarize_prediction("red circle")} | finetuned | summaries


@pytest.mark.parametrize("version", VERSIONS, ids=lambda path: path.name)
def test_stored_models_give_their_stored_predictions(version):
    actual = compute_outputs(deixis.load(version / "grounder"), deixis.load(version / "student"))
    for name, expected in json.loads((version / "expected.json").read_text()).items():
        np.testing.assert_allclose(actual[name], expected, atol=1e-3, rtol=1e-2)


@pytest.mark.parametrize("path", sorted(STORED.glob("format-*/compact")), ids=lambda path: path.parent.name)
def test_stored_compact_model_equals_its_complete_form(path):
    actual, expected = (deixis.load(each, "cpu").model.state_dict() for each in (path, path.with_name("grounder")))
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


@pytest.mark.parametrize("version", VERSIONS, ids=lambda path: path.name)
def test_stored_run_resumes(version, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(shutil.copytree(version, tmp_path / "stored"))  # A run may start from the grounder beside it.
    run = Path("run")
    deixis.train(run / "recipe.yaml", write_data(tmp_path), out=run, resume=True)
    assert "after step 2" in capsys.readouterr().err
    assert [json.loads(line)["step"] for line in (run / "metrics.jsonl").read_text().splitlines()] == [2, 4]
    assert deixis.load(run).predict(IMAGE, "red circle", threshold=0).instances


def test_stored_run_with_the_settings_of_the_finetune_recipe_resumes(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / "format-2", tmp_path / "stored"))
    recipe = Path("run/recipe.yaml")
    content = recipe.read_text().replace("specialist: false\nfit_to_data: false", "specialist: true\nfit_to_data: true")
    assert content != recipe.read_text()
    recipe.write_text(content)
    deixis.train(recipe, write_data(tmp_path), out="run", resume=True)
    assert "after step 2" in capsys.readouterr().err


def compute_clip_outputs(model):
    return [model.embed_images(IMAGE).tolist(), model.embed_texts("red circle").tolist()]


@pytest.mark.parametrize("version", sorted(STORED.glob("clip-*")), ids=lambda path: path.name)
def test_stored_clip_student_gives_its_stored_embeddings(version):
    expected = json.loads((version / "expected.json").read_text())
    np.testing.assert_allclose(compute_clip_outputs(deixis.load(version, "cpu")), expected, atol=1e-3)


@pytest.mark.parametrize("version", sorted(STORED.glob("curation-*")), ids=lambda path: path.name)
def test_stored_tree_gives_the_same_selection(version, tmp_path, capsys):
    directory = shutil.copytree(version / "out", tmp_path / "out")
    selection = deixis.curate(version / "vectors.npy", 9, out=directory)
    assert selection.read_text() == (version / "out/selected.txt").read_text()
    assert "Clustering" not in capsys.readouterr().err
