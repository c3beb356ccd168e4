import json
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image
from pycocotools import mask as coco
from tiny import write_json_lines

import deixis
from deixis_grounding.data import masks
from deixis_grounding.data.loading import read_dataset

A, B, FAR = [0, 0, 10, 10], [20, 0, 40, 10], [0, 15, 5, 20]
SQUARES = [[2, 2, 12, 2, 12, 12, 2, 12], [7, 7, 17, 7, 17, 17, 7, 17]]


def make_box_mask(box):
    mask = np.zeros((20, 40), bool)
    mask[box[1] : box[3], box[0] : box[2]] = True
    return masks.encode_mask(mask)


def encode_uncompressed(mask):
    flat = np.concatenate([[False], mask.flatten("F")])
    edges = np.flatnonzero(flat[1:] != flat[:-1])
    return {"size": list(mask.shape), "counts": np.diff([0, *edges, mask.size]).tolist()}


def score_cases(tmp_path, cases):
    """Each case is the true boxes and the predicted boxes, best first, or None for no prediction."""
    rows, lines = [], []
    for number, (truth, detections) in enumerate(cases):
        rows.append(
            {"image": "a.jpg", "text": f"t{number}", "boxes": truth, "masks": [make_box_mask(box) for box in truth]}
        )
        instances = [
            {"box": box, "score": 1 / (1 + n), "mask": make_box_mask(box)} for n, box in enumerate(detections or [])
        ]
        lines += [{"image": "/x/a.jpg", "text": f"t{number}", "instances": instances[::-1]}] * (detections is not None)
    return deixis.score(write_json_lines(tmp_path / "p.jsonl", lines), write_json_lines(tmp_path / "d.jsonl", rows))[
        "all"
    ]


def test_single_target_scores_match_manual_calculation(tmp_path):
    cases = [([A], [A, B]), ([A], [[0, 0, 10, 5]]), ([B], [[20, 0, 36, 10]]), ([A], [FAR, A]), ([A], []), ([B], None)]
    scores = score_cases(tmp_path, cases)
    expected = {"n": 6, "n_missing": 1, "acc50": 50, "acc75": 100 / 3, "acc90": 100 / 6, "n_acc": None}
    expected |= {"miou": 100 * (1 + 0.5 + 0.8) / 6, "ciou": 100 * 310 / (100 + 100 + 200 + 125 + 100 + 200)}
    assert {key: scores[key] for key in expected} == pytest.approx(expected)


def test_grefcoco_scores_match_manual_calculation(tmp_path):
    cases = [([A, B], [B, A]), ([A, B], [A]), ([A], [A, A]), ([A], []), ([], []), ([], [FAR]), ([], None)]
    scores = score_cases(tmp_path, cases)
    expected = {"giou": 100 * (1 + 1 / 3 + 1 + 1) / 7, "n_acc": 100 / 3, "t_acc": 75, "pr_f1": 200 / 7}
    expected |= {"ciou": 100 * (300 + 100 + 100) / (300 + 300 + 100 + 100 + 25)}
    assert {key: scores[key] for key in expected} == pytest.approx(expected)


@given(arrays(bool, (2, 9, 13)), st.booleans())
def test_overlap_equals_pixel_counts_for_both_rle_forms(pair, compressed):
    first, second = (
        masks.to_rle((masks.encode_mask if compressed else encode_uncompressed)(m), (13, 9), "") for m in pair
    )
    assert masks.compute_overlap([first], [second]) == ((pair[0] & pair[1]).sum(), (pair[0] | pair[1]).sum())


@pytest.mark.parametrize("form", [masks.encode_mask, encode_uncompressed])
def test_overlapping_polygons_score_as_in_pycocotools(tmp_path, form):
    Image.new("RGB", (40, 20)).save(tmp_path / "a.png")
    row = {"image": "a.png", "text": "x", "boxes": [[2, 2, 17, 17]], "masks": [[[0, 0, 3, 3], *SQUARES]]}
    line = row | {"instances": [{"box": A, "score": 1, "mask": form(masks.decode_mask(make_box_mask(A)))}]}
    scores = deixis.score(
        write_json_lines(tmp_path / "p.jsonl", [line]), write_json_lines(tmp_path / "d.jsonl", [row])
    )["all"]
    truth = coco.merge(coco.frPyObjects(SQUARES, 20, 40))
    assert coco.area(truth) == 175
    assert scores["miou"] == scores["ciou"] == pytest.approx(100 * coco.iou([make_box_mask(A)], [truth], [0])[0, 0])


@pytest.mark.parametrize(
    "mask",
    [
        {"size": [20, 40], "counts": "zz"},
        {"size": [20, 40], "counts": [5, 9000]},
        make_box_mask(A) | {"size": [40, 20]},
        [[1, 2, 3]],
    ],
)
def test_invalid_mask_is_named(mask):
    with pytest.raises(deixis.UserError, match="line 4: the mask"):
        masks.to_rle(mask, (40, 20), "line 4")


def test_boxes_need_no_images_and_get_no_mask_score(tmp_path):
    row = {"image": "a.png", "text": "x", "boxes": [A], "masks": [SQUARES], "instances": [{"box": A, "score": 1}]}
    scores = deixis.score(*[write_json_lines(tmp_path / "both.jsonl", [row])] * 2)["all"]
    assert (scores["acc50"], scores["miou"], scores["ciou"]) == (100, None, None)


def test_lines_are_paired_by_file_name_and_text(tmp_path):
    rows = [
        {"image": name, "text": "x", "boxes": [box]} for name, box in [("a/1.jpg", A), ("a/1.jpg", A), ("b/1.jpg", B)]
    ]
    lines = [
        {"image": f"/data/{r['image']}", "text": "x", "instances": [{"box": r["boxes"][0], "score": 1}]} for r in rows
    ]
    data = write_json_lines(tmp_path / "d.jsonl", rows)
    scores = deixis.score(write_json_lines(tmp_path / "p.jsonl", lines[1:]), data)["all"]
    assert (scores["n"], scores["acc50"], scores["miou"]) == (3, 100, None)
    for wrong, message in [
        ([*lines, lines[2] | {"instances": []}], "line 4 predicts 'x' on b/1.jpg again"),
        ([lines[0] | {"image": "1.jpg"}], "could be a/1.jpg or b/1.jpg"),
        ([lines[0] | {"instances": [{"box": A, "score": float("nan")}]}], "line 1 .* must be finite"),
        ([lines[0] | {"instances": [{"box": ["0", 0, 1, 1], "score": 1}]}], "line 1 is not a valid record"),
        ([lines[0] | {"text": "y"}], "No line of"),
    ]:
        with pytest.raises(deixis.UserError, match=message):
            deixis.score(write_json_lines(tmp_path / "p.jsonl", wrong), data)


@pytest.mark.parametrize("name", ["refcoco_testA.json", "unc_testA.pth"])
def test_ground_truth_scores_100_on_real_test_a_without_images(shared, tmp_path, name):
    data = shared / "data/layouts" / name
    lines = [
        {"image": record.name, "text": e.text, "instances": [{"box": e.targets[0].box, "score": 1}]}
        for record in read_dataset(data).records
        for e in record.expressions
    ]
    scores = deixis.score(write_json_lines(tmp_path / "p.jsonl", lines), data)["testA"]
    assert (scores["n"], scores["acc90"], scores["official"]) == (5657, 100, "RefCOCO (unc) testA")


def test_eval_and_score_agree_and_report_escapes_text(run, scenes, tmp_path, command):
    rows = [json.loads(line) for line in (scenes / "test.jsonl").read_text().splitlines()]
    data = write_json_lines(tmp_path / "d.jsonl", [row | {"text": row["text"] + " <script>"} for row in rows])
    code, output = command("eval", run, "--data", data, "--images", scenes, "--out", tmp_path / "out", "--json")
    assert code == 0
    assert json.loads(output)["test"]["n"] == len(rows)
    assert json.loads(output) == deixis.score(tmp_path / "out/predictions.jsonl", data, images=scenes)
    report = (tmp_path / "out/report.html").read_text()
    assert "&lt;script&gt;" in report
    assert "<script>" not in report
    assert "data:image/jpeg" in report


def test_scoring_and_recipes_import_no_torch():
    code = "import sys, deixis.cli, deixis.evaluation, deixis.pipeline; print('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"
