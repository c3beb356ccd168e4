import math
import random

import numpy as np
import pytest
from label_files import XYXY, YOLO_BOX, load_objects, load_validated, write_file, write_image

from deixis_core.errors import UserError
from deixis_grounding.data.loading import is_dataset_root

GEOMETRY = YOLO_BOX[2:]


def write_batch(directory, rows, names=None):
    for index, row in enumerate(rows):
        write_image(directory / f"{index}.png")
        write_file(directory / f"{index}.txt", row)
    if names:
        write_file(directory / "classes.txt", "\r\n".join(names))
    return directory


@pytest.mark.parametrize("directories", [("train", "valid"), ("batch_a", "batch_b")])
@pytest.mark.parametrize("root_file", [None, ("data.yaml", "names: [cat, dog]"), ("classes.txt", "cat\ndog")])
def test_each_directory_uses_its_own_class_order(tmp_path, directories, root_file):
    write_batch(tmp_path / directories[0], [YOLO_BOX], ["cat", "dog"])
    write_batch(tmp_path / directories[1], [YOLO_BOX], ["dog", "cat"])
    if root_file:
        write_file(tmp_path / root_file[0], root_file[1])
    records = load_validated(tmp_path).records
    assert is_dataset_root(tmp_path)
    assert [(record.name, record.objects[0].category) for record in records] == [
        (f"{directories[0]}/0.png", "dog"),
        (f"{directories[1]}/0.png", "cat"),
    ]
    assert {record.categories for record in records} == {("cat", "dog")}


def test_batches_use_the_root_class_list_and_unlabeled_ones_are_skipped(tmp_path):
    for name in ("monday", "tuesday"):
        write_batch(tmp_path / name, [YOLO_BOX])
    write_image(tmp_path / "wednesday/0.png")
    write_file(tmp_path / "classes.txt", "cat\ndog")
    assert [each.category for each in load_objects(tmp_path)] == ["dog", "dog"]


def test_class_list_that_contradicts_the_yaml_is_refused(tmp_path):
    write_batch(tmp_path / "train", [YOLO_BOX], ["cat", "dog"])
    write_file(tmp_path / "data.yaml", "names: [kitten, puppy]")
    assert load_objects(tmp_path)[0].category == "puppy"
    write_file(tmp_path / "data.yaml", "names: [dog, cat]")
    with pytest.raises(UserError, match=r"classes\.txt and .*data\.yaml number the classes differently"):
        load_validated(tmp_path)


@pytest.mark.parametrize("extra", ["0.91", "0.91 7", "0.2 0.2 2", "0.2 0.2 2 0.3 0.4 1", "0.2 0.2 1 0 0 0 0.3 0.3 1"])
def test_confidences_track_ids_and_keypoints_after_a_box_are_ignored(tmp_path, extra):
    [annotation] = load_objects(write_batch(tmp_path, [f"0 {GEOMETRY} {extra}"], ["dog"]))
    assert (annotation.target.box, annotation.target.mask) == (XYXY, None)


@pytest.mark.parametrize("extra", ["0.91 1", "0.2 0.2", "0.2 0.4 0.4 0.2", "0.2 0.2 0.9 0.3 0.4 0.8"])
def test_rows_that_could_be_polygons_or_boxes_are_refused(tmp_path, extra):
    write_batch(tmp_path, [f"0 0.3 0.3 0.6 0.6 {extra}", f"0 0.25 0.3 0.5 0.3 {extra}"], ["dog"])
    with pytest.raises(UserError, match=r"line 1: .*keypoints.*labels\.yolo_rows=box"):
        load_validated(tmp_path)
    assert load_objects(tmp_path, yolo_rows="box")[0].target.box == pytest.approx((0, 0, 48, 24))
    assert load_objects(tmp_path, yolo_rows="polygon")[0].target.mask


@pytest.mark.parametrize("point_count", [3, 4, 5, 8])
def test_polygons_are_not_mistaken_for_keypoints(tmp_path, point_count):
    rng, rows = random.Random(point_count), []
    for _ in range(12):
        x, y, radius = rng.uniform(0.1, 0.9), rng.uniform(0.1, 0.9), rng.uniform(0.02, 0.1)
        angles = np.linspace(0, math.tau, point_count, endpoint=False)
        rows.append("0 " + " ".join(f"{x + radius * math.cos(a):.4f} {y + radius * math.sin(a):.4f}" for a in angles))
    objects = load_objects(write_batch(tmp_path, ["\n".join(rows)], ["dog"]))
    assert [len(each.target.mask[0]) for each in objects] == [2 * point_count] * 12


def test_oriented_box_in_the_image_center_is_a_polygon(tmp_path):
    [annotation] = load_objects(write_batch(tmp_path, ["0 0.5 0.4 0.6 0.5 0.5 0.6 0.4 0.5"], ["ship"]))
    assert annotation.target.box == (32, 16, 48, 24)


@pytest.mark.parametrize(("unit", "angle"), [("degrees", 90), ("radians", -math.pi / 2)])
def test_angle_column_is_refused_until_its_unit_is_given(tmp_path, unit, angle):
    write_batch(tmp_path, [f"0 {GEOMETRY} {angle}"], ["bar"])
    with pytest.raises(UserError, match=rf"line 1: the sixth column.*angle.*labels\.yolo_rows={unit}"):
        load_validated(tmp_path)
    assert load_objects(tmp_path, yolo_rows=unit)[0].target.box == pytest.approx((15, 0, 35, 30))


def test_yaml_paths_match_in_any_case_and_must_match_something(tmp_path):
    for site in ("site_a", "site_b"):
        write_image(tmp_path / f"images/{site}/0.png")
        write_file(tmp_path / f"labels/{site}/0.txt", YOLO_BOX)

    def load_splits(text):
        write_file(tmp_path / "data.yaml", f"{text}\nnames: [cat, dog]")
        return [record.split for record in load_validated(tmp_path).records]

    assert load_splits("train: Images\\Site_A\nval: IMAGES/site_b\ntest: ../test/images") == ["train", "val"]
    for text in ("val: images/site_c", "val: valid/images", "test: images/site_c"):
        with pytest.raises(UserError, match=f"{text.partition(' ')[2]}, matches nothing"):
            load_splits(f"train: images/site_a\n{text}")
