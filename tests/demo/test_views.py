"""Views and examples, without a browser."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from tiny_grounder import build_region_model, make_resolution

import deixis
from deixis_demo import examples, uploads, views
from deixis_demo.session import encode_image, run_queries
from deixis_grounding.inference import visualization


@pytest.fixture(scope="module")
def grounder(run):
    return deixis.load(run)


@pytest.fixture(scope="module")
def session(grounder, scenes):
    return run_queries(grounder, encode_image(grounder, scenes / "test/00002.png"), ["cross"])


def test_user_examples_get_their_top_scoring_classes(grounder, scenes, tmp_path):
    directory = shutil.copytree(scenes / "test", tmp_path / "images")
    (directory / "0-broken.png").write_text("not an image")
    rows, classes = examples.list_examples(grounder, directory, tmp_path), list(grounder.config.card.classes)
    assert [path.name for path, _ in rows] == [f"{index:05d}.png" for index in range(6)]
    for path, texts in rows:
        scores = [each.instances[0].score for each in grounder.predict(path, classes, threshold=0)]
        assert texts.splitlines()[0] == classes[np.argmax(scores)]


def test_crowded_prediction_gets_one_label_and_the_limit_warning(session):
    (prediction,) = session.predictions
    crowd = [replace(prediction.instances[0], score=score) for score in np.linspace(0.9, 0.3, 120)]
    session = replace(session, predictions=(replace(prediction, instances=crowd, at_limit=True),))
    html = views.render_predictions(session, 0.2)
    assert "120 found (0.90 to 0.30). This is the model" in html
    assert html.count('class="tag"') == 1
    assert "instance limit" not in views.render_predictions(session, 0.5)


@pytest.mark.parametrize("grid_side", [6, 8])
def test_expert_map_covers_the_patch_grid_of_a_windowed_model_with_two_resolutions(scenes, grid_side):
    model = build_region_model([{"classes": ["circle"], "resolution": make_resolution(96)}], window=3)
    model.config = model.config.model_copy(update={"resolution": make_resolution(16 * grid_side)})
    session = encode_image(deixis.Grounder(model), scenes / "test/00000.png")
    assert {route.shape for route in session.routes.values()} == {session.patch_features["grounder"].shape[:2]}


def test_dense_layer_shows_message(session):
    assert "has no experts" in views.render_expert_map(replace(session, routes={2: session.routes[1]}), 1)


def test_label_without_a_font_is_replaced_by_its_number(monkeypatch):
    def render_label(label):
        return visualization.draw_shapes(
            Image.new("RGB", (200, 99)), [visualization.Shape((9, 30, 90, 90), None, label, 1)]
        ).tobytes()

    if len(visualization._load_fonts(9)) > 1:
        assert len({render_label("señora 0.93"), render_label("seöora 0.93"), render_label("#2 0.93")}) == 3
    monkeypatch.setattr(visualization, "_load_fonts", lambda size, fonts=visualization._load_fonts: fonts(size)[:1])
    assert render_label("长椅 0.93") == render_label("#2 0.93")


@pytest.mark.parametrize("path", [r"\\localhost\share\a.png", "//localhost/share/a.png", "{}/../a.png", "a.png"])
def test_path_outside_the_upload_directory_is_rejected_without_file_system_access(path, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        for function in ("os.stat", "os.lstat", "os.path.isfile", "os.path.realpath"):
            patch.setattr(function, None)
        with pytest.raises(deixis.UserError, match="Upload the image again"):
            uploads.resolve_upload(path.format(tmp_path), tmp_path)
