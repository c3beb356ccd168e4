import pickle
import weakref

import numpy as np
import pytest
import tiny
import torch
from PIL import Image
from tiny_grounder import TEXTS, assert_same_prediction, build_region_model, load_voting_model, make_resolution

import deixis
from deixis_grounding.config import MASKED_LOGIT
from deixis_grounding.data import masks
from deixis_grounding.modeling.grounder import GroundingModel

IMAGES = tiny.make_images([(40, 90), (200, 70), (17, 17), (40, 90)], 1)
(SQUARE,) = tiny.make_images([(64, 64)], 1)


@pytest.fixture(scope="module", params=[load_voting_model, build_region_model])
def grounder(request):
    return deixis.Grounder(request.param())


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    path = tmp_path_factory.mktemp("grounder") / "model"
    deixis.Grounder(build_region_model()).save_pretrained(path)
    return path


def count_calls(monkeypatch, name):
    calls, method = [], getattr(GroundingModel, name)
    monkeypatch.setattr(GroundingModel, name, lambda *arguments: calls.append(None) or method(*arguments))
    return calls


@torch.no_grad()
def test_prediction_equals_the_models_forward_pass():
    model = build_region_model()
    output = model(torch.from_numpy(SQUARE).permute(2, 0, 1)[None], **model.tokenize_queries([TEXTS]))
    for index, prediction in enumerate(deixis.Grounder(model).predict(SQUARE, TEXTS, threshold=0)):
        logits, order = output.logits[0, index].sort(descending=True)
        count = min(int((logits > MASKED_LOGIT / 2).sum()), model.config.head.instance_limit)
        np.testing.assert_allclose(prediction.scores, logits[:count].sigmoid(), rtol=1e-3)
        np.testing.assert_allclose(prediction.boxes, 64 * output.boxes[0, index, order[:count]], atol=0.02)
        np.testing.assert_allclose(prediction.instances[0].mask_logits, output.masks[0, index], atol=1e-3)


def test_prediction_does_not_depend_on_other_texts(grounder):
    alone = [grounder.predict(IMAGES[0], text, threshold=0) for text in TEXTS]
    others = [f"cross {'left ' * count}" for count in range(31)]
    for actual, expected in zip(grounder.predict(IMAGES[0], others + TEXTS[::-1], threshold=0)[::-1], alone):
        assert_same_prediction(actual, expected)
    assert alone[0].scores[0] != alone[1].scores[0]


@pytest.mark.parametrize("is_asynchronous", [False, True])
def test_stream_equals_single_images_and_follow_ups(grounder, is_asynchronous, monkeypatch):
    monkeypatch.setattr(grounder._backend, "is_asynchronous", is_asynchronous)
    monkeypatch.setattr(grounder._backend, "max_patches", 40)
    pairs = [(image, TEXTS[index:]) for index, image in enumerate(IMAGES)] * 2
    for (image, texts), predictions in zip(pairs, grounder.predict_each(pairs, threshold=0), strict=True):
        (follow_ups,) = grounder.ask(grounder.look(image), [texts], threshold=0)
        for text, prediction, follow_up in zip(texts, predictions, follow_ups, strict=True):
            assert_same_prediction(prediction, grounder.predict(Image.fromarray(image), text, threshold=0))
            assert_same_prediction(prediction, follow_up)


@pytest.mark.parametrize("size", [(1, 1), (3, 5000), (333, 77)])
def test_coordinates_are_pixels_of_the_original(grounder, size):
    prediction = grounder.predict(Image.new("RGB", size, "red"), "circle", top=1, threshold=0)
    (best,) = prediction
    assert (best.mask.shape, best.mask.dtype) == (size[::-1], bool)
    assert 0 <= best.box[0] <= best.box[2] <= size[0]
    assert 0 <= best.box[1] <= best.box[3] <= size[1]
    assert np.array_equal(masks.decode_mask(best.rle()), best.mask)
    assert prediction.draw().size == size


def test_mask_is_placed_where_its_logits_are_positive():
    logits = np.full((1, 8, 12), -5, np.float32)
    logits[0, 2:4, 6:11] = 5
    expected = np.zeros((400, 300), bool)
    expected[100:200, 150:275] = True
    # Interpolation rounds the corners.
    assert (deixis.Instance((100, 50, 290, 300), 1, (300, 400), logits).mask != expected).sum() < 0.05 * expected.sum()


def test_empty_prediction_is_false_and_has_empty_arrays(grounder):
    prediction = grounder.predict(IMAGES[0], "circle", threshold=1)
    assert not prediction
    assert str(prediction) == "circle:\n  not found"
    assert (prediction.boxes.shape, prediction.scores.shape, prediction.masks.shape) == ((0, 4), (0,), (0, 40, 90))
    assert grounder.predict(IMAGES[0], []) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"text": " "}, "non-empty string"),
        ({"text": "x" * 501}, "Shorten it to 500"),
        ({"text": [["cat"]]}, "must be a string"),
        ({"text": 3}, "must be a string"),
        ({"text": "bus . car ."}, r"Pass the list \['bus', 'car'\]"),
        ({"text": deixis.Query("cat", style="plain")}, "style must be"),
        ({"resolution": 10_000}, "Use tiles"),
        ({"tiles": 9}, "between 1 and 8"),
        ({"threshold": 2}, "between 0 and 1"),
        ({"top": 0}, "at least 1"),
    ],
)
def test_invalid_arguments_are_user_errors(grounder, arguments, message):
    with pytest.raises(deixis.UserError, match=message):
        grounder.predict(IMAGES[0], **{"text": "circle"} | arguments)


def test_style_defaults_to_the_wording_and_can_be_set():
    prompts = ["red circle", deixis.Query("red circle", "literal"), deixis.Query("red circle", "referring")]
    default, literal, referring = deixis.Grounder(build_region_model()).predict(SQUARE, prompts, 1, 0)
    assert default.scores == literal.scores != referring.scores


def test_resolution_sets_the_patch_grid(model_directory):
    grounder = deixis.load(model_directory, "cpu")
    assert grounder.predict(IMAGES[0], "circle").heat_map.shape == (4, 4)
    assert grounder.predict(IMAGES[0], "circle", resolution=160).heat_map.shape == (10, 10)


def test_at_limit_is_set_only_when_the_limit_cuts_off_instances(model_directory):
    grounder = deixis.load(model_directory, "cpu")
    full = grounder.predict(IMAGES[0], "circle", threshold=0, resolution=160)
    assert (len(full), full.at_limit, full.to_json("a")["at_limit"]) == (8, True, True)
    assert not grounder.predict(IMAGES[0], "circle", threshold=0, top=3, resolution=160).at_limit
    fewer = grounder.predict(IMAGES[0], "circle", threshold=full.scores[3], resolution=160)
    assert (len(fewer), fewer.at_limit, full.above(full.scores[3]).at_limit) == (4, False, False)


def test_tile_instances_equal_those_of_the_crop(model_directory):
    grounder, image = deixis.load(model_directory, "cpu"), Image.fromarray(tiny.make_images([(140, 280)], 1)[0])
    tiled = grounder.predict(image, "circle", threshold=0, tiles=2, resolution=128)
    cropped = grounder.predict(image.crop((120, 60, 280, 140)), "circle", threshold=0, resolution=128)
    in_tile = [instance for instance in tiled if instance.window[:2] == (120 / 280, 60 / 140)]
    assert in_tile
    for instance in in_tile:
        expected = cropped.instances[np.abs(cropped.scores - instance.score).argmin()]
        assert instance.box == pytest.approx(np.add(expected.box, (120, 60, 120, 60)), abs=0.02)
        assert min(expected.box[:2]) > 0
        assert (instance.mask[60:, 120:] != expected.mask).mean() < 0.01
    assert not grounder.predict(image, "circle", threshold=1, tiles=2)


def test_nan_weights_are_a_user_error():
    model = build_region_model()
    model.head_sets["base"].head.quality.weight.data.fill_(torch.nan)
    with pytest.raises(deixis.UserError, match="not a number"):
        deixis.Grounder(model).predict(IMAGES[0], "circle")


def test_head_sets_have_their_own_resolution_and_share_the_backbone_where_they_can(monkeypatch):
    finetuned = [
        {"classes": ["cross"]},
        {"classes": ["square"], "resolution": make_resolution(96)},
        {"classes": ["triangle"], "has_own_blocks": True},
    ]
    calls = count_calls(monkeypatch, "encode_backbone")
    grounder, texts = deixis.Grounder(build_region_model(finetuned)), ["circle", "cross", "square", "triangle"]
    predictions = grounder.predict(IMAGES[0], texts, threshold=0)
    assert len(calls) == 3
    assert [each.to_json("a")["head_set"] for each in predictions] == ["base", *grounder.config.finetuned_head_sets]
    assert [len(each.heat_map) for each in predictions] == [4, 4, 6, 4]
    for text, prediction in zip(texts, predictions):
        assert_same_prediction(grounder.predict(IMAGES[0], text, threshold=0), prediction)
    assert len(calls) == 3 + len(texts)


def test_masks_are_computed_only_when_read(model_directory, monkeypatch):
    grounder, calls = deixis.load(model_directory, "cpu"), count_calls(monkeypatch, "predict_masks")
    monkeypatch.setattr(grounder._backend, "max_patches", 16)
    assert all(len(each) for (each,) in grounder.predict_each([(SQUARE, ["circle"])] * 9, threshold=0))
    prediction = grounder.predict(SQUARE, "circle", threshold=0)
    assert not calls
    assert "head_set" not in prediction.to_json("a")
    assert len(calls) == 1


def test_kept_predictions_release_their_features(model_directory, monkeypatch):
    grounder, features, encode = deixis.load(model_directory, "cpu"), [], GroundingModel.encode_images

    def encode_images(*arguments):
        encoded = encode(*arguments)
        features.append(weakref.ref(encoded.head_state.patches_BYXC))
        return encoded

    monkeypatch.setattr(GroundingModel, "encode_images", encode_images)
    predictions = [grounder.predict(SQUARE, "circle", threshold=0) for _ in range(9)]
    assert sum(reference() is not None for reference in features) <= 3
    assert_same_prediction(predictions[0], pickle.loads(pickle.dumps(predictions[-1])))


def test_training_the_model_changes_later_predictions_but_not_earlier_ones(model_directory):
    grounder = deixis.load(model_directory, "cpu")
    first, model = grounder.predict(SQUARE, "circle", threshold=0), grounder.model.train()
    second = grounder.predict(SQUARE, "circle", threshold=0)
    assert model.training and model.head_sets["base"].training
    tiny.perturb_weights(model.head_sets)
    for prediction in (first, second):
        assert_same_prediction(prediction, deixis.load(model_directory, "cpu").predict(SQUARE, "circle", threshold=0))
    assert grounder.predict(SQUARE, "circle", threshold=0).scores[0] != first.scores[0]


def test_tensors_bytes_files_and_iterables_are_inputs(model_directory, tmp_path):
    grounder, path = deixis.load(model_directory, "cpu"), tmp_path / "image.png"
    Image.fromarray(IMAGES[0]).save(path)
    expected, tensor = grounder.predict(IMAGES[0], "circle", threshold=0), torch.from_numpy(IMAGES[0]).permute(2, 0, 1)
    with path.open("rb") as file:
        predictions = [
            grounder.predict(x, "circle", threshold=0) for x in (tensor, tensor / 255, path.read_bytes(), file)
        ]
    for batch in (torch.stack([tensor] * 2), np.stack([IMAGES[0]] * 2), tmp_path.glob("*.png")):
        predictions += grounder.predict(batch, "circle", threshold=0)
    assert len(predictions) == 9
    for prediction in predictions:
        assert_same_prediction(prediction, expected)
        assert prediction.draw().size == (90, 40)
    assert [each.text for each in grounder.predict(path, iter(TEXTS))] == TEXTS


def test_supervision_annotates_a_prediction(grounder):
    supervision = pytest.importorskip("supervision")
    prediction = grounder.predict(IMAGES[0], "circle", top=3, threshold=0)
    detections = prediction.to_supervision(class_id=4)
    np.testing.assert_array_equal(detections.xyxy, prediction.boxes)
    assert (list(detections.class_id), list(detections["class_name"])) == (
        [4] * len(prediction),
        ["circle"] * len(prediction),
    )
    assert supervision.MaskAnnotator().annotate(IMAGES[0].copy(), detections).shape == IMAGES[0].shape
    assert prediction.above(1).to_supervision().is_empty()


def test_compact_command_fits_an_approximate_text_tower(model_directory, command, tmp_path):
    words = ["the", "blue", "square", "left", "of", "the", "red", "circle", "above", "a", "green", "cross"]
    lines = [" ".join(words[start : start + count]) for count in range(1, 11) for start in range(12 - count)]
    (texts_path := tmp_path / "texts.txt").write_text("\r\n\r\n".join(lines), encoding="utf-8-sig")
    assert not command("compact", model_directory, "--out", tmp_path / "out", "--calibration-texts", texts_path)[0]
    approximate, exact = deixis.load(tmp_path / "out"), deixis.load(model_directory)
    assert approximate.config.vlm.text_tower.position_budgets and not exact.config.vlm.text_tower.position_budgets
    actual, expected = (each.predict(SQUARE, TEXTS[0], top=1, threshold=0) for each in (approximate, exact))
    np.testing.assert_allclose(actual.scores, expected.scores, atol=0.02)

    texts_path.write_text("")
    message = command("compact", model_directory, "--out", tmp_path / "empty", "--calibration-texts", texts_path)[0]
    assert "needs calibration texts" in message
