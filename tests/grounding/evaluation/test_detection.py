import json
from dataclasses import replace

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from tiny import write_json_lines

import deixis
from deixis_core.data.training_record import TrainingImageRecord
from deixis_grounding.data import masks
from deixis_grounding.data.queries import build_queries
from deixis_grounding.data.records import Annotation, Expression, ImageRecord, Target
from deixis_grounding.data.splits import load_dataset
from deixis_grounding.evaluation import runner
from deixis_grounding.evaluation.samples import Detection, QueryPrediction
from deixis_grounding.evaluation.threshold import fit_threshold
from deixis_grounding.evaluation.validation import run_validation

WIDTH, HEIGHT, NAMES = 48, 40, ("dog", "cat", "bus", "never there")
BOX = (0.0, 0.0, 10.0, 10.0)


def make_random_object(rng, near=None):
    """Whole numbers, so that overlaps tie and fall on the levels exactly."""
    x, y, width, height = rng.integers(4, 18, 4) if near is None else near + rng.integers(-1, 2, 4)
    mask = np.zeros((HEIGHT, WIDTH), bool)
    mask[y : y + height, x : x + width] = rng.random((height, width)) < 0.93
    return {"bbox": [int(x), int(y), int(width), int(height)], "segmentation": masks.encode_mask(mask)}


def make_random_dataset(rng):
    truths, results = [], []
    for image in range(8):
        for category in range(len(NAMES)):
            ids = {"image_id": image, "category_id": category}
            objects = [make_random_object(rng) for _ in range(rng.integers(4) if category < 3 and image else 0)]
            for each in objects:
                is_crowd = int(rng.random() < 0.2)
                truths.append(each | ids | {"id": len(truths) + 1, "iscrowd": is_crowd, "area": 50})
            detections = [make_random_object(rng, each["bbox"]) for each in objects for _ in range(rng.integers(4))]
            detections += [
                make_random_object(rng) for _ in range(130 if (image, category) == (1, 0) else rng.integers(3))
            ]
            results += [each | ids | {"score": round(rng.random(), 1)} for each in detections]
    images = [{"id": number, "file_name": f"{number}.jpg", "width": WIDTH, "height": HEIGHT} for number in range(8)]
    categories = [{"id": number, "name": name} for number, name in enumerate(NAMES)]
    return {"info": {}, "images": images, "categories": categories, "annotations": truths}, results


def score_results(directory, labels, results):
    (directory / "labels.json").write_text(json.dumps(labels))
    lines = {
        (image["id"], category["id"]): {"image": image["file_name"], "text": category["name"], "instances": []}
        for image in labels["images"]
        for category in labels["categories"]
    }
    for result in results:
        x, y, width, height = result["bbox"]
        instance = {"box": [x, y, x + width, y + height], "score": result["score"], "mask": result["segmentation"]}
        lines[result["image_id"], result["category_id"]]["instances"].append(instance)
    file = write_json_lines(directory / "p.jsonl", [line | {"threshold": 0.5} for line in lines.values()])
    [scores] = deixis.score(file, directory / "labels.json").values()
    return scores


@pytest.mark.parametrize("seed", range(4))
def test_average_precision_equals_pycocotools(tmp_path, seed):
    labels, results = make_random_dataset(np.random.default_rng(seed))
    scores = score_results(tmp_path, labels, results)
    assert set(scores["by_class"]) == set(NAMES[:3])
    for prefix, kind in (("", "bbox"), ("mask_", "segm")):
        truth = COCO(tmp_path / "labels.json")
        reference = COCOeval(truth, truth.loadRes([dict(result) for result in results]), kind)
        reference.evaluate(), reference.accumulate(), reference.summarize()
        assert 0.01 < reference.stats[0] < 0.9
        assert [scores[prefix + key] for key in ("ap", "ap50", "ap75")] == pytest.approx(100 * reference.stats[:3])
        by_class = 100 * reference.eval["precision"][:, :, :3, 0, -1].mean(axis=(0, 1))
        assert [scores["by_class"][name][prefix + "ap"] for name in NAMES[:3]] == pytest.approx(by_class)


def test_ground_truth_scores_100_and_mask_counts_are_reported(tmp_path, command):
    labels, _ = make_random_dataset(np.random.default_rng(0))
    objects = [each for each in labels["annotations"] if not each["iscrowd"]]
    results = [each | {"score": 0.1} for each in objects]
    for each in objects:
        if each["image_id"] > 2:
            each["segmentation"] = []
    scores = score_results(tmp_path, labels, results)
    assert (scores["ap"], scores["mask_ap"], scores["t_acc"]) == (100, 100, 0)
    assert scores["n_objects"] == len(objects)
    assert scores["n_mask_objects"] == sum(each["image_id"] <= 2 for each in objects)

    rows = [{"image": "a.jpg", "text": f"t{n}", "boxes": [BOX], "instances": []} for n in range(5)]
    mask = masks.encode_mask(np.ones((20, 20), bool))
    rows[0] |= {"masks": [mask], "instances": [{"box": BOX, "score": 1, "mask": mask}]}
    file = write_json_lines(tmp_path / "both.jsonl", rows)
    header, _, row = command("score", file, "--data", file)[1].strip().splitlines()
    assert header.split()[4:8] == ["Acc@0.9", "one", "mask", "mIoU"]
    assert row.split()[:7] == ["all", "5", "20.0", "20.0", "20.0", "1", "100.0"]


def test_absent_class_with_present_supercategory_is_related():
    supercategories = {"dog": "animal", "cat": "animal", "bus": "vehicle"}
    dog = Annotation(Target(BOX, None, ""), "dog")
    record = ImageRecord("a", "", objects=[dog], categories=NAMES, supercategories=supercategories)
    assert [query.kind for query in build_queries(record)] == ["alone", "absent, related", "absent", "absent"]


def make_samples(scores, is_present, kind=None):
    targets = (Target(BOX, None, ""),) if is_present else ()
    return [
        (Expression("x", targets, kind=kind), QueryPrediction([Detection(BOX, score, None)], 0, "")) for score in scores
    ]


def test_threshold_balances_sentences_and_rejects_absent_classes():
    present = make_samples(np.linspace(0.305, 0.795, 50), True)
    absent = make_samples(np.linspace(0.005, 0.495, 50), False)
    assert fit_threshold(present + absent, []) == 0.4
    assert fit_threshold([], present + absent) == 0.48
    related = make_samples(np.linspace(0.515, 0.585, 8), False, "absent, related")
    assert fit_threshold([], present + absent * 10 + related) == 0.58


def test_no_threshold_is_fitted_from_too_few_samples():
    present, absent = make_samples([0.3] * 50, True), make_samples([0.1] * 50, False)
    assert fit_threshold(present, present) is None
    assert fit_threshold(present + absent[:2], []) is None
    assert fit_threshold([], present[:3] + absent) is None


def test_eval_streams_and_its_ap_equals_that_of_all_instances(run, scenes, tmp_path, monkeypatch):
    data, grounder = scenes / "train.json", deixis.load(run)
    records = load_dataset(data, None).records
    unreadable = replace(records[0], path=tmp_path / "never read.png")
    monkeypatch.setattr(runner, "_IMAGES_PER_EXCHANGE", 1)
    with monkeypatch.context() as patch:
        predict_each = grounder.predict_each
        patch.setattr(grounder, "predict_each", lambda inputs, **k: (next(predict_each([i], **k)) for i in inputs))
        _, first = next(runner.predict_splits(grounder, [runner.SplitRequest([records[0], unreadable], "none")], 0.5))
    assert first.record is records[0]

    [scores] = deixis.evaluate(run, data, threshold=1, out=tmp_path / "out").values()
    assert [scores] == list(deixis.score(tmp_path / "out/predictions.jsonl", data).values())
    everything = grounder.predict_each(((record.path, record.categories) for record in records), threshold=0)
    lines = [each.to_json(record.name) for record, loaded in zip(records, everything) for each in loaded]
    [plain] = deixis.score(write_json_lines(tmp_path / "all.jsonl", lines), data).values()
    assert plain["ap50"] > 0
    for name, row in plain["by_class"].items():
        assert [scores["by_class"][name][key] for key in ("ap", "mask_ap")] == [row["ap"], row["mask_ap"]]

    result = run_validation(grounder, records)
    assert result.selection_metric == result.scores["ap"] == pytest.approx(scores["ap"])
    assert (result.scores["threshold"], result.image_count) == (result.fitted_threshold, len(records))
    assert result.scores["class_n_acc"] >= 95


def test_commands_accept_resolution_and_tiles_and_report_the_limit(run, scenes, tmp_path, command, monkeypatch):
    grounder, image = deixis.load(run), scenes / "test/00001.png"
    row = {"image": str(image), "text": "cross", "boxes": [BOX]}
    options = ("--resolution", 96, "--tiles", 2, "--threshold", 0)
    expected = grounder.predict(image, "cross", threshold=0, resolution=96, tiles=2)
    assert expected.at_limit
    assert len(expected.instances) > len(grounder.predict(image, "cross", threshold=0).instances)
    scores = pytest.approx([instance.score for instance in expected.instances], abs=1e-4)

    line = json.loads(command("predict", run, image, "cross", "--json", *options)[1])
    assert ([each["score"] for each in line["instances"]], line["at_limit"]) == (scores, True)
    command("eval", run, "--data", write_json_lines(tmp_path / "d.jsonl", [row]), "--out", tmp_path / "eval", *options)
    line = json.loads((tmp_path / "eval/predictions.jsonl").read_text())
    assert ([each["score"] for each in line["instances"]], line["at_limit"]) == (scores, True)
    assert "1 queries reached" in (tmp_path / "eval/report.html").read_text()
    monkeypatch.setattr("deixis.labeling.log_info", (logged := []).append)
    command("label", run, image, "cross", "--out", tmp_path / "labels.json", *options)
    assert [each["score"] for each in json.loads((tmp_path / "labels.json").read_text())["annotations"]] == scores
    assert "limit on instances" in logged[0]


def test_eval_refuses_unwritable_output_before_loading_the_model(run, scenes, tmp_path, command, monkeypatch):
    monkeypatch.setattr("deixis.models.load_model", None)
    (tmp_path / "file").touch()
    assert "Cannot write" in command("eval", run, "--data", scenes / "test.jsonl", "--out", tmp_path / "file/a")[0]


def test_eval_and_score_exclude_training_images(run, scenes, tmp_path, command):
    grounder, data = deixis.load(run), scenes / "test.jsonl"
    images = sorted((scenes / "test").iterdir())
    for name, trained in (("some", images[:2]), ("all", images)):
        grounder.model.training_image_record = TrainingImageRecord.from_images(trained, len(trained)).to_bytes()
        grounder.save_pretrained(tmp_path / name)
    scores = deixis.evaluate(tmp_path / "some", data, out=tmp_path / "out")
    assert (scores["test"]["photos"], scores["test"]["trained_on"], scores["test"]["n_missing"]) == (4, 2, 0)
    assert deixis.score(tmp_path / "out/predictions.jsonl", data) == scores
    assert "2 more are excluded" in (tmp_path / "out/report.html").read_text()

    arguments = ("eval", tmp_path / "all", "--data", data, "--out", tmp_path / "other", "--json")
    assert "trained on all 6 images" in command(*arguments)[0]
    assert json.loads(command(*arguments, "--include-trained")[1])["test"]["photos"] == 6


def test_score_accepts_labels_keys(tmp_path, command):
    labels = {
        "images": [{"id": 1, "file_name": "a.jpg", "width": 99, "height": 99}],
        "categories": [{"id": 1, "name": "Dog"}],
        "annotations": [{"id": 1, "image_id": 1, "category_id": 1, "bbox": [20, 20, 30, 30]}],
    }
    data = write_json_lines(tmp_path / "labels.json", [labels])
    line = {"image": "a.jpg", "text": "dog", "instances": [{"box": [20, 20, 30, 30], "score": 1}]}
    arguments = ("score", write_json_lines(tmp_path / "p.jsonl", [line]), "--data", data, "--json")
    assert json.loads(command(*arguments)[1])["all"]["ap"] == 0
    assert json.loads(command(*arguments, "labels.box_format=xyxy")[1])["all"]["ap"] == 100
    assert "labels.box_format" in command(*arguments, "labels.box_format=corners")[0]
