import json

import numpy as np
import pytest
import tiny
import torch
import torch.nn.functional as F
from PIL import Image
from tiny_grounder import assert_same_prediction, build_region_model

import deixis
from deixis import Exemplar, Query
from deixis_grounding.inference.exemplars import ExemplarSettings, _suppress_parts, classify_regions
from deixis_grounding.modeling.exemplar_matcher import _compute_centered_cosines
from deixis_grounding.modeling.grounder import GroundingModel

REFERENCE, TARGET = tiny.make_images([(80, 120), (60, 50)], 1)
BOXES = [(10, 10, 50, 60), (60, 20, 110, 70)]


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    path = tmp_path_factory.mktemp("exemplars") / "model"
    build_region_model([{"classes": ["cross"]}], exemplars=True).save_pretrained(path)
    return path


@pytest.fixture(scope="module")
def grounder(model_directory):
    return deixis.load(model_directory, "cpu")


@torch.no_grad()
def test_best_instance_is_the_region_that_the_matcher_prefers():
    model, images = build_region_model(exemplars=True, fuses_boxes=False), tiny.make_images([(64, 64)] * 2, 1)
    reference, target = (model.encode_images(torch.from_numpy(x).permute(2, 0, 1)[None]) for x in images)
    head, regions = model.head_sets["base"].head, target.head_state
    prototype = head.describe_boxes(reference, torch.tensor([[[8, 4, 40, 60]]]) / 64)
    head.exemplar_matcher.split_descriptors(prototype)[2].div_(1 + ExemplarSettings().background_prior)
    logits = head.exemplar_matcher(prototype, head.describe_boxes(target, regions.boxes_BK4), regions)[0, 0]
    prediction = deixis.Grounder(model).predict(images[1], Exemplar(images[0], (8, 4, 40, 60)), threshold=0)
    assert (prediction.text, prediction.head_set, prediction.masks.shape[1:]) == ("exemplar", "base", (64, 64))
    assert prediction.scores[0] == pytest.approx(
        (logits.max() + ExemplarSettings().logit_bias).sigmoid().item(), rel=1e-3
    )
    np.testing.assert_allclose(prediction.boxes[0], 64 * regions.boxes_BK4[0, logits.argmax()], atol=0.02)


@pytest.mark.parametrize("seed", range(5))
def test_centered_cosines_equal_the_definition_in_float64(seed):
    torch.manual_seed(seed)
    prototypes, units, centers = torch.randn(2, 3, 16), F.normalize(torch.randn(2, 7, 16), dim=2), torch.randn(2, 3, 16)
    first, second = (x.double() - centers[:, :, None].double() for x in (prototypes[:, :, None], units[:, None]))
    expected = F.cosine_similarity(first, second, dim=3).float()
    torch.testing.assert_close(_compute_centered_cosines(prototypes, units, centers), expected)


def test_only_a_box_nested_with_a_better_one_is_penalized():
    whole, part, neighbor = [0, 0, 0.4, 0.4], [0.1, 0.1, 0.2, 0.3], [0.3, 0, 0.7, 0.4]
    logits, settings = torch.tensor([[3.0, 2, 1], [1, 2, 3]]), ExemplarSettings()
    penalties = logits - _suppress_parts(logits, torch.tensor([whole, part, neighbor]), settings)
    assert (penalties / settings.part_penalty).tolist() == [[0, 1, 0], [1, 0, 0]]


def test_several_boxes_equal_several_exemplars_and_ignore_texts_beside_them(grounder):
    separate = Query(exemplars=[Exemplar(REFERENCE, box) for box in BOXES])
    _, actual, _ = grounder.predict(TARGET, ["circle", separate, "cross"], threshold=0)
    assert_same_prediction(actual, grounder.predict(TARGET, Exemplar(REFERENCE, torch.tensor(BOXES)), threshold=0))
    assert actual.scores[0] != grounder.predict(TARGET, Exemplar(REFERENCE, BOXES[0]), threshold=0).scores[0]


def test_a_name_only_adds_evidence(grounder):
    exemplars = [Exemplar(REFERENCE, BOXES)]
    texts = ["", "cross", "circle", "the person", "blue", "a photo of a square"]
    unnamed, *named = (grounder.predict(TARGET, Query(text, exemplars=exemplars), threshold=0) for text in texts)
    assert [(each.text, each.head_set) for each in named] == [(text, "base") for text in texts[1:]]
    assert all(each.scores[0] >= unnamed.scores[0] for each in named)
    assert max(each.scores.sum() for each in named) > unnamed.scores.sum()


def test_reference_is_encoded_once_for_a_stream_that_equals_single_images(grounder, monkeypatch):
    prompts = [Query("circle", exemplars=[Exemplar(REFERENCE, BOXES[0])]), Exemplar(REFERENCE, BOXES[1])]
    pairs = [(TARGET, prompts), (REFERENCE, prompts[1:]), (TARGET, ["circle"]), (REFERENCE, prompts[::-1])]
    counts, encode = [], GroundingModel.encode_images
    monkeypatch.setattr(GroundingModel, "encode_images", lambda *x: counts.append(len(x[1])) or encode(*x))
    for pair, predictions in zip(pairs, list(grounder.predict_each(pairs, threshold=0)), strict=True):
        for actual, expected in zip(predictions, grounder.predict(*pair, threshold=0), strict=True):
            assert_same_prediction(actual, expected)
    assert sum(counts) == 1 + 2 * len(pairs)


def test_with_tiles_the_example_is_described_in_its_tile(grounder):
    whole, cropped = Exemplar(REFERENCE, (10, 5, 40, 30)), Exemplar(REFERENCE[:46, :69], (10, 5, 40, 30))
    in_tile = [each for each in grounder.predict(TARGET, whole, threshold=0, tiles=2) if each.window == (0, 0, 1, 1)]
    expected = grounder.predict(TARGET, cropped, threshold=0).scores
    assert in_tile
    assert all(np.abs(expected - instance.score).min() < 1e-5 for instance in in_tile)


def test_class_scores_equal_primal_ridge_regression():
    examples, regions = [torch.randn(count, 20) + 3 for count in (1, 5, 3)], torch.randn(7, 20) + 3
    center = torch.cat(examples).mean(0)
    x, queries = (
        torch.nn.functional.normalize(each - center).double().numpy() for each in (torch.cat(examples), regions)
    )
    weights = np.linalg.solve(x.T @ x + 0.3 * np.eye(20), x.T @ np.eye(3).repeat([1, 5, 3], axis=0))
    expected = (queries @ weights).T
    np.testing.assert_allclose(classify_regions(regions, examples, 0.3), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("box", "message"),
    [
        ((10, 10, 10, 40), "is empty"),
        ((50, 40, 20, 10), "is empty"),
        ((0.1, 0.1, 0.6, 0.7), "in pixels"),
        ((130, 10, 150, 40), "outside its image of 120 x 80"),
        ((100, 10, 150, 40), "outside"),
        ((-20, 10, 50, 40), "outside"),
        ((1, 2, 3), "four numbers"),
        ((1, 2, float("nan"), 4), "four numbers"),
        ([], "four numbers"),
        ("left", "four numbers"),
    ],
)
def test_invalid_box_is_a_user_error(box, message):
    with pytest.raises(deixis.UserError, match=message):
        Exemplar(REFERENCE, box)


def test_model_without_a_matcher_refuses():
    with pytest.raises(deixis.UserError, match="cannot take example prompts"):
        deixis.Grounder(build_region_model()).predict(TARGET, Exemplar(REFERENCE, BOXES[0]))


def test_commands_take_exemplars(grounder, model_directory, command, tmp_path):
    (tmp_path / "images").mkdir()
    reference, target = tmp_path / "a=b.png", tmp_path / "images/target.png"
    Image.fromarray(REFERENCE).save(reference)
    Image.fromarray(TARGET).save(target)
    options = [f"--exemplar=circle={reference}:{','.join(map(str, box))}" for box in BOXES]
    options += ["--threshold", 0, "--top", 1]
    expected = grounder.predict(TARGET, Query("circle", exemplars=[Exemplar(REFERENCE, BOXES)]), 1, 0)
    line = json.loads(command("predict", model_directory, target, *options, "--json")[1])
    assert (line["text"], line["instances"][0]["score"]) == ("circle", pytest.approx(expected.scores[0], abs=1e-4))
    command("label", model_directory, target.parent, *options, "--out", tmp_path / "labels.json")
    labels = json.loads((tmp_path / "labels.json").read_text())
    assert labels["categories"][0]["name"] == "circle"
    assert labels["annotations"][0]["score"] == pytest.approx(expected.scores[0], abs=1e-3)
    assert "exemplar" in command("predict", model_directory, target, "--exemplar", f"{reference}:1,2,30,40")[1]
    assert "outside" in command("predict", model_directory, target, "--exemplar", f"{reference}:1,2,300,40")[0]
    assert "must have the form" in command("predict", model_directory, target, "--exemplar", "1,2,30,40")[0]
    assert "at least one" in command("predict", model_directory, target)[0]
