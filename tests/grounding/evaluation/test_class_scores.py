"""Federated labels, dense images, precision and recall, and several datasets in one evaluation."""

import json
import re
from dataclasses import replace

import pytest
from label_files import write_coco
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from tiny import write_json_lines

import deixis
from deixis.evaluation import score_predictions
from deixis_grounding.data.splits import load_dataset
from deixis_grounding.data.validation import validate_records
from deixis_grounding.evaluation.tables import describe_provenance
from deixis_grounding.evaluation.validation import run_validation


def make_box(index):
    return [index % 20 * 4, index // 20 * 4, index % 20 * 4 + 3, index // 20 * 4 + 3]


def score_detections(directory, objects, detections, classes=("Dog", "cat"), image=(), threshold=0.5):
    """`objects` are pairs of a class id and a box index. `detections` maps a text to pairs of an index and a score."""
    labels = [
        {"category_id": key, "bbox": [*make_box(index)[:2], 3, 3], "iscrowd": 0, "area": 9} for key, index in objects
    ]
    categories = [{"id": key, "name": name} for key, name in enumerate(classes, 1)]
    data = write_coco(directory / "labels.json", labels=labels, categories=categories, image=image)
    lines = [
        {
            "image": "a.jpg",
            "text": text,
            "threshold": threshold,
            "instances": [{"box": make_box(i), "score": s} for i, s in pairs],
        }
        for text, pairs in detections.items()
    ]
    return score_predictions(write_json_lines(directory / "p.jsonl", lines), data, (), None)


def test_precision_recall_and_confusions_are_at_the_threshold(tmp_path):
    detections = {"Dog": [(0, 0.9), (0, 0.8), (3, 0.7), (1, 0.4)], "cat": [(4, 0.6)]}
    result = score_detections(tmp_path, [(1, 0), (1, 1), (1, 2), (2, 3), (2, 4)], detections)
    scores = result.results["all"]
    rows = [[row[key] for key in ("precision", "recall")] for row in (*scores["by_class"].values(), scores)]
    assert rows == [pytest.approx(row) for row in ([100 / 3, 100 / 3], [100, 50], [200 / 3, 250 / 6])]
    expected = {("Dog", "Dog"): 1, (None, "Dog"): 1, ("cat", "Dog"): 1, ("Dog", None): 2, ("cat", "cat"): 1}
    assert result.combined.detection.confusion == expected
    assert result.build_tables()[0][0] == ["class", "objects", "AP", "AP50", "AP75", "precision", "recall"]


@pytest.mark.parametrize(
    ("negative", "not_exhaustive", "ap", "precision"), [([], [], 50, 50), ([], [1], 100, 100), ([2], [1], 100, 100)]
)
def test_federated_labels_ignore_unchecked_and_unlabeled_objects(tmp_path, negative, not_exhaustive, ap, precision):
    image = {"neg_category_ids": negative, "not_exhaustive_category_ids": not_exhaustive}
    result = score_detections(tmp_path, [(1, 0)], {"Dog": [(1, 0.9), (0, 0.8)], "cat": [(2, 0.9)]}, image=image)
    scores = result.results["all"]
    assert (scores["ap"], scores["precision"], scores["n_no_target"]) == (ap, precision, len(negative))
    assert result.combined.detection.confusion[None, "cat"] == len(negative)


@pytest.mark.parametrize("text", ["red_disc", "red disc", "RED_DISC"])
def test_predictions_may_spell_a_class_as_the_label_file_does(tmp_path, text):
    scores = score_detections(tmp_path, [(1, 0)], {text: [(0, 0.9)]}, classes=["Red_disc"]).results["all"]
    assert (scores["ap"], scores["n_missing"]) == (100, 0)


def test_dense_images_raise_the_detection_limit_and_say_so(tmp_path):
    objects, perfect = [(1, index) for index in range(150)], [(index, 1 - index / 1000) for index in range(150)]
    results = score_detections(tmp_path, objects, {"Dog": perfect, "cat": []}).results
    assert (results["all"]["ap"], results["all"]["max_detections"]) == (100, 300)
    assert "up to 300 detections instead of COCO's 100" in describe_provenance(results)[1]

    noisy = [((index * 7) % 200, 1 - index / 1000) for index in range(200)]
    scores = score_detections(tmp_path, objects, {"Dog": noisy, "cat": []}).results["all"]
    truth = COCO(tmp_path / "labels.json")
    rows = [{"image_id": 0, "category_id": 1, "bbox": [*make_box(i)[:2], 3, 3], "score": score} for i, score in noisy]
    reference = COCOeval(truth, truth.loadRes(rows), "bbox")
    reference.params.maxDets = [300]
    reference.evaluate(), reference.accumulate()
    assert scores["ap"] == pytest.approx(100 * reference.eval["precision"][:, :, 0, 0].mean())


def test_several_datasets_share_image_encodings_and_score_as_they_do_alone(run, scenes, tmp_path, command, monkeypatch):
    rows = [
        json.loads(line) | {"masks": None, "dataset": "refcoco"}
        for line in (scenes / "test.jsonl").read_text().splitlines()
    ]
    parts = {"b_test": rows[::2], "a+_val": [row | {"split": "val"} for row in rows[1::2]], "a+_test": rows[::3]}
    paths = [write_json_lines(tmp_path / f"{name}.jsonl", part) for name, part in parts.items()]
    alone = [deixis.evaluate(run, path, images=scenes, out=tmp_path / path.stem) for path in paths]

    predictor_class, images = type(deixis.load(run)), []
    predict_each = predictor_class.predict_each

    def record_images(self, inputs, **options):
        return predict_each(self, (images.append(each) or each for each in inputs), **options)

    monkeypatch.setattr(predictor_class, "predict_each", record_images)
    code, output = command(
        "eval", run, "--data", *paths[:2], "--data", paths[2], "--images", scenes, "--out", tmp_path / "all"
    )
    assert (code, len(images)) == (0, len({row["image"] for row in rows}))
    assert {prompt.style for _, prompts in images for prompt in prompts} == {"referring"}
    assert output.split()[:4] == ["metric", "a+/val", "a+/test", "b/test"]
    results = json.loads((tmp_path / "all/scores.json").read_text())
    assert [results[key] for key in ("b/test", "a+/val", "a+/test")] == [next(iter(each.values())) for each in alone]
    predictions = tmp_path / "all/predictions-b_test.jsonl"
    assert deixis.score(predictions, paths[0], images=scenes) == alone[0]
    assert '"mask"' not in predictions.read_text()

    options = {"images": scenes, "threshold": 0, "save_masks": True, "out": tmp_path / "masks"}
    assert list(deixis.evaluate(run, paths, splits=["val"], **options)) == ["a+/val"]
    assert '"mask"' in (tmp_path / "masks/predictions-a+_val.jsonl").read_text()
    with pytest.raises(deixis.UserError, match="no split 'testA'"):
        deixis.evaluate(run, paths, splits=["testA"], images=scenes)


def test_validation_shows_each_class_before_and_after(run, scenes):
    grounder, records = deixis.load(run), load_dataset(scenes / "train.json", None).records[:6]
    validate_records(records)
    records = [replace(record, categories=(*record.categories, "Staph. aureus")) for record in records]
    result = run_validation(grounder, records, fit=False)
    assert (result.fitted_threshold, result.scores["threshold"]) == (None, grounder.config.threshold)
    assert list(result.scores)[:5] == ["ap", "ap50", "ap75", "precision", "recall"]
    name, row = next(iter(result.class_scores.items()))
    page = "".join(result.render_sections({f"class/{name}/recall": 12.3}))
    assert f"12.3 → {row['recall']:.1f}" in page
    headings = ["Classes", "Precision-recall curves", "Confusion matrix", "Sample predictions"]
    assert re.findall("<h2>(.*?)</h2>", page) == headings
    assert run_validation(grounder, []).scores == {}


def test_ap_does_not_depend_on_other_datasets_of_the_same_images(run, scenes, tmp_path):
    rows = [{"image": f"train/{n:05d}.png", "text": f"the {text}", "boxes": []} for n in range(30) for text in "abcd"]
    sentences = write_json_lines(tmp_path / "sentences.jsonl", rows)
    alone = deixis.evaluate(run, scenes / "train.json", out=tmp_path / "alone")["train"]
    shared = deixis.evaluate(
        run, [sentences, scenes / "train.json"], images=scenes, include_trained=True, out=tmp_path / "b"
    )
    assert shared["train/train"]["ap"] == pytest.approx(alone["ap"], abs=0.05)
