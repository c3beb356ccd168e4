"""Labels as annotation tools export them."""

import json

import numpy as np
import pytest
from label_files import (
    SIZE,
    TRIANGLE,
    XYXY,
    YOLO_BOX,
    build_training_data,
    load_objects,
    load_validated,
    make_rle,
    write_coco,
    write_file,
    write_image,
)
from PIL import Image, ImageOps
from tiny import write_json_lines

from deixis_core.errors import UserError
from deixis_grounding.data import masks
from deixis_grounding.data.loading import is_dataset_root
from deixis_grounding.data.preview import show_samples
from deixis_grounding.expressions.config import ExpressionsConfig

SPLITS = {"train": 3, "valid": 2, "test": 1}


def list_frames(count):
    return [f"frame {n}.jpg" for n in range(count)]


def write_voc_file(path, name="Dog", filename="stale.jpg", extra_xml=""):
    box = "".join(f"<{key}> {value}.0</{key}>" for key, value in zip(("xmin", "ymin", "xmax", "ymax"), XYXY))
    part = "<part><name>head</name><bndbox><xmin>1</xmin></bndbox></part>"
    label = f"<object><name>{name}</name>{part}<bndbox>{box}</bndbox>{extra_xml}</object>"
    size = "<size><width>0</width><height>0</height></size>"
    return write_file(path, f"<annotation><filename>{filename}</filename>{size}{label}</annotation>")


def write_split_images(root, images, write_labels):
    """Every split uses the same file names."""
    for split, count in SPLITS.items():
        for name in list_frames(count):
            write_image(root / images.format(split) / name)
            write_labels(split, name[:-4])


def write_roboflow_coco(root):
    for split, count in SPLITS.items():
        write_coco(root / split / "_annotations.coco.json", list_frames(count))


def write_cvat_coco(root):
    for subset, count in zip(("Train", "Validation", "Test"), SPLITS.values()):
        write_coco(
            root / f"annotations/instances_{subset}.json", list_frames(count), image_directory=root / "images" / subset
        )


def write_plain_coco(root):
    for split, count in SPLITS.items():
        write_coco(
            root / f"annotations/instances_{split}2017.json", list_frames(count), image_directory=root / f"{split}2017"
        )
        write_coco(root / f"annotations/person_keypoints_{split}2017.json", image_directory=False)


def write_roboflow_yolo(root):
    write_split_images(root, "{}/images", lambda split, stem: write_file(root / f"{split}/labels/{stem}.txt", YOLO_BOX))
    write_file(root / "data.yaml", "train: ../train/images\nval: ../valid/images\nnames: [cat, Dog]")


def write_ultralytics_yolo(root):
    write_split_images(
        root, "images/{}", lambda split, stem: write_file(root / f"labels/{split}/{stem}.txt", f"\n{YOLO_BOX} 0.9\r\n")
    )
    write_file(root / "pets.yml", "path: C:\\sets\\pets\ntrain: /content/pets/images/train\nnames:\n  0: cat\n  1: Dog")


def write_darknet_yolo(root):
    write_split_images(
        root, "obj_{}_data", lambda split, stem: write_file(root / f"obj_{split}_data/{stem}.txt", YOLO_BOX)
    )
    write_file(root / "obj.names", "cat\nDog\n")
    write_file(root / "train.txt", "\n".join(f"data/obj_train_data/{name}" for name in list_frames(3)))


def write_roboflow_voc(root):
    write_split_images(root, "{}", lambda split, stem: write_voc_file(root / f"{split}/{stem}.xml"))


def write_odvg(root):
    for split, count in SPLITS.items():
        instances = [{"bbox": XYXY, "label": 0, "category": "Dog"}]
        rows = [
            {"filename": write_image(root / split / n).name, "detection": {"instances": instances}}
            for n in list_frames(count)
        ]
        write_json_lines(root / f"{split}_odvg.jsonl", rows)


ROOTS = [
    write_roboflow_coco,
    write_cvat_coco,
    write_plain_coco,
    write_roboflow_yolo,
    write_ultralytics_yolo,
    write_darknet_yolo,
    write_roboflow_voc,
    write_odvg,
]


@pytest.mark.parametrize("write_dataset", ROOTS)
def test_dataset_root_is_read_with_its_splits(write_dataset, tmp_path):
    write_dataset(tmp_path)
    data = load_validated(tmp_path)
    assert is_dataset_root(tmp_path)
    assert {split: len(data.select_records([split])) for split in data.splits} == {"train": 3, "val": 2, "test": 1}
    assert len({record.name for record in data.records}) == len({record.path for record in data.records}) == 6
    for record in data.records:
        assert record.split in str(record.path.relative_to(tmp_path)).lower()
        assert [(label.category, label.target.box) for label in record.objects] == [("Dog", XYXY)]
    assert data.select_evaluation_splits() == ["val", "test"]
    assert data.select_evaluation_splits(["Validation"]) == ["val"]
    assert [record.split for record in build_training_data(tmp_path).sets[0]] == ["train"] * 3


def test_file_names_set_splits_of_separate_data_arguments(tmp_path):
    write_roboflow_coco(tmp_path)
    assert [len(records) for records in build_training_data(*(tmp_path / split for split in SPLITS)).sets] == [3, 0, 0]
    val = write_coco(tmp_path / "instances_val.json", ["b.jpg"])
    rows = write_json_lines(tmp_path / "test.jsonl", [{"image": "b.jpg", "text": "dog", "boxes": [XYXY]}])
    assert [len(records) for records in build_training_data(write_coco(tmp_path / "a.json"), val, rows).sets] == [
        1,
        0,
        0,
    ]
    with pytest.raises(UserError, match=r"only the splits val.*split_from_name"):
        build_training_data(val)
    assert len(build_training_data(val, split_from_name=False).sets[0]) == 1


def test_each_cvat_file_finds_its_image_directory(tmp_path):
    write_cvat_coco(tmp_path)
    default = write_coco(
        tmp_path / "annotations/instances_default.json", list_frames(3), image_directory=tmp_path / "images/default"
    )
    for file in (default, default.with_name("instances_Validation.json")):
        assert {record.path.parent.name for record in load_validated(file).records} == {
            file.stem.removeprefix("instances_")
        }


def test_versions_of_one_file_are_refused(tmp_path):
    write_coco(tmp_path / "labels.json"), write_coco(tmp_path / "labels_old.json")
    with pytest.raises(UserError, match=r"Name one: labels\.json, labels_old\.json"):
        load_validated(tmp_path)


def test_yolo_yaml_with_polygons_and_backgrounds(tmp_path, capsys):
    write_roboflow_yolo(tmp_path)
    write_file(tmp_path / "data.yaml", "train: train/images\nval: train/images\nnames: [no, 007]")
    write_file(tmp_path / "train/labels/frame 0.txt", "0 0.125 0.125 0.5 0.125 0.5 0.625")
    (tmp_path / "train/labels/frame 1.txt").rename(tmp_path / "train/labels/gone.txt")
    first, second, third = load_validated(tmp_path / "data.yaml").select_records(["train"])
    assert (first.objects[0].target.box, [*first.objects[0].target.mask[0]]) == (XYXY, TRIANGLE)
    assert (first.categories, second.objects, third.objects[0].category) == (("no", "007"), [], "007")
    assert "label files without an image, skipped: 1" in capsys.readouterr().err


def test_all_invalid_yolo_lines_are_reported_together(tmp_path):
    write_roboflow_yolo(tmp_path)
    write_file(tmp_path / "train/labels/frame 0.txt", "2 0.5 0.5 0.1 0.1\n0 25 15 30 20\n0 0.5 0.5")
    with pytest.raises(UserError, match=r"(?s)3 problems.*line 1: class 2 has no name.*2: YOLO's coord.*3: write a"):
        load_validated(tmp_path)
    (tmp_path / "data.yaml").unlink()
    with pytest.raises(UserError, match="no class names"):
        load_validated(tmp_path)


def test_voc_reads_splits_from_image_sets(tmp_path):
    root = tmp_path / "VOC2007"
    for stem in "abcd":
        write_voc_file(root / f"Annotations/{stem}.xml", filename=write_image(root / f"JPEGImages/{stem}.JPG").stem)
        write_image(root / f"SegmentationClass/{stem}.png")
    for name, stems in {"trainval": "a\nb", "val": "b", "test": "c", "dog_train": "c -1\nd 1"}.items():
        write_file(root / f"ImageSets/Main/{name}.txt", stems)
    for path in (tmp_path, root, root / "Annotations"):
        splits = {record.path.name: record.split for record in load_validated(path).records}
        assert splits == {"a.JPG": "train", "b.JPG": "val", "c.JPG": "test"}


def test_odvg_phrases_are_expressions(tmp_path):
    regions = [{"bbox": [XYXY, [1, 1, 9, 9]], "phrase": "dogs"}, {"bbox": XYXY, "phrase": ["a pup", "dogs' leader"]}]
    row = {"filename": write_image(tmp_path / "a.jpg").name, "grounding": {"caption": "dogs", "regions": regions}}
    (record,) = load_validated(write_json_lines(tmp_path / "a.jsonl", [row])).records
    assert [(e.text, len(e.targets)) for e in record.expressions] == [("dogs", 2), ("a pup", 1), ("dogs' leader", 1)]


def test_roboflow_augmentations_stay_in_one_split(tmp_path):
    names = [f"p{n}_jpg.rf.{copy}a{n}.jpg" for n in range(21) for copy in range(3)]
    write_coco(tmp_path / "train/_annotations.coco.json", names)
    write_coco(tmp_path / "valid/_annotations.coco.json", ["p20_jpg.rf.ff.jpg"])
    data = build_training_data(tmp_path)
    trained, validated = ({record.name.split("_")[0] for record in each} for each in (data.sets[0], data.validation))
    assert (len(data.sets[0]), len(trained), len(validated)) == (54, 18, 2)
    assert trained.isdisjoint({*validated, "p20"})


def test_numbers_and_ids_may_be_strings(tmp_path):
    label = {"bbox": ["10.00", 5, "30", 20], "category_id": "1", "image_id": "0", "iscrowd": "0"}
    label["segmentation"] = [[*map(str, TRIANGLE)]]
    (loaded,) = load_objects(write_coco(tmp_path / "a.json", labels=[label], image={"width": "80", "height": 40.0}))
    assert (loaded.category, loaded.is_crowd, loaded.target.box, [*loaded.target.mask[0]]) == (
        "Dog",
        False,
        XYXY,
        TRIANGLE,
    )


def test_cvat_masks_are_instances_and_true_crowds_are_kept(tmp_path):
    crowd = {"iscrowd": 1, "segmentation": make_rle()}
    from_cvat = crowd | {"attributes": {"occluded": False}}
    for labels, expected in (([crowd], [False]), ([{}, from_cvat], [False, False]), ([{}, crowd], [False, True])):
        loaded = load_objects(write_coco(tmp_path / "a.json", list_frames(6), labels))
        assert [label.is_crowd for label in loaded] == expected * 6
        assert loaded[-1].target.mask == make_rle()
    ambiguous = write_coco(tmp_path / "a.json", list_frames(6), [{"category_id": 2}, crowd])
    with pytest.raises(UserError, match=r"6 of 12.*labels\.crowds=instances"):
        load_validated(ambiguous)
    assert [sum(o.is_crowd for o in load_objects(ambiguous, crowds=key)) for key in ("crowds", "instances")] == [6, 0]


@pytest.mark.parametrize(
    "written",
    [
        "images/1/a b.jpg",
        "C:\\Users\\me\\media\\upload\\1\\a b.jpg",
        "../../label-studio/media/upload/1/a b.jpg",
        "/data/local-files/?d=set/a%20b.jpg",
        "images/A B.JPG",
    ],
)
def test_foreign_path_is_matched_by_suffix(written, tmp_path):
    record = write_image(tmp_path / "set/images/a b.jpg")
    assert (
        load_validated(write_coco(tmp_path / "set/result.json", [written], image_directory=False)).records[0].path
        == record
    )


def test_same_file_name_does_not_replace_a_missing_image(tmp_path):
    write_image(tmp_path / "one/a.jpg"), write_image(tmp_path / "two/b.jpg"), write_image(tmp_path / "three/a.jpg")
    with pytest.raises(UserError, match=r"one/b\.jpg is not at"):
        load_validated(write_coco(tmp_path / "a.json", ["one/a.jpg", "one/b.jpg"], image_directory=False))
    with pytest.raises(UserError, match="could be"):
        load_validated(write_coco(tmp_path / "a.json", ["/elsewhere/a.jpg"], image_directory=False))


def test_summary_and_sample_sheet_describe_the_data(tmp_path, capsys):
    content = json.loads(
        (path := write_coco(tmp_path / "result.json", list_frames(5), [{}, {"iscrowd": 1}])).read_text()
    )
    write_file(path, content | {"annotations": content["annotations"][:3]})
    data = build_training_data(path)
    show_samples(data.sets, ExpressionsConfig(), tmp_path / "run/samples.jpg")
    logged = capsys.readouterr().err
    for fact in (": COCO", f"images in {tmp_path}", "all 5", "Dog 2, cat 0", "crowds: 1", "without objects: 3 of 5"):
        assert fact in logged
    assert 'Samples: "' in logged
    assert np.asarray(Image.open(tmp_path / "run/samples.jpg")).std() > 10
    assert len(build_training_data(path, empty_photos="skip").sets[0]) == 2


def test_data_without_targets_is_refused(tmp_path):
    with pytest.raises(UserError, match="holds no boxes"):
        build_training_data(write_coco(tmp_path / "a.json", labels=[]))
    negatives = write_json_lines(tmp_path / "a.jsonl", [{"image": "a.jpg", "text": "dog", "boxes": []}])
    for path in (negatives, write_coco(tmp_path / "a.json", labels=[{"iscrowd": 1}])):
        with pytest.raises(UserError, match="No training image has a target"):
            build_training_data(path)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_stored_orientation_rotates_labels_with_the_image(orientation, tmp_path):
    labels = [{"segmentation": make_rle()}, {"segmentation": [[10, 5, 40, 5, 40, 25, 10, 25]]}]
    path = write_coco(tmp_path / "a.json", ["a.png"], labels)
    (exif := Image.Exif())[274] = orientation
    Image.fromarray(masks.decode_mask(make_rle())).convert("L").save(tmp_path / "a.png", exif=exif)
    upright = ImageOps.exif_transpose(Image.open(tmp_path / "a.png"))
    for label in load_objects(path, orientation="stored"):
        assert label.target.box == upright.getbbox()
        assert np.array_equal(
            masks.decode_mask(masks.to_rle(label.target.mask, upright.size, "")), np.asarray(upright) > 0
        )


def test_ambiguous_orientation_error_names_both_settings(tmp_path):
    path = write_coco(tmp_path / "a.json", list_frames(2))
    (exif := Image.Exif())[274] = 6
    for name in list_frames(2):
        write_image(tmp_path / name, exif=exif)
    with pytest.raises(UserError, match=r"frame 0.*frame 1.*labels\.orientation=upright.*labels\.orientation=stored"):
        load_validated(path)
    record = load_validated(path, orientation="upright").records[0]
    assert (record.size, record.objects[0].target.box) == ((40, 80), XYXY)


def test_other_size_scales_or_keeps_labels(tmp_path):
    path = write_coco(tmp_path / "a.json", image={"width": 160, "height": 80})
    with pytest.raises(UserError, match=r"labels\.other_size=scale"):
        load_validated(path)
    assert [load_objects(path, other_size=key)[0].target.box for key in ("scale", "keep")] == [(5, 2.5, 20, 12.5), XYXY]


def test_invalid_boxes_are_repaired_and_counted(tmp_path, capsys):
    boxes = [[40, 25, -30, -20], [60, -10, 40, 30], [200, 5, 9, 9], [5, 5, 0, 9]]
    labels = [{"bbox": box} for box in boxes] + [
        {"bbox": [], "segmentation": each} for each in ([TRIANGLE], make_rle())
    ]
    labels.append({"attributes": {"rotation": 90.0}})
    loaded = [label.target.box for label in load_objects(write_coco(tmp_path / "a.json", labels=labels))]
    np.testing.assert_allclose(loaded, [XYXY, (60, 0, 80, 20), XYXY, XYXY, (15, 0, 35, 30)], atol=1e-9)
    logged = capsys.readouterr().err
    for count in ("flipped: 1", "clipped: 1", "image, skipped: 1", "no area, skipped: 1", "mask: 2", "upright box: 1"):
        assert count in logged


def test_systematically_invalid_boxes_are_refused(tmp_path):
    corners = write_coco(tmp_path / "a.json", list_frames(5), [{"bbox": [40, 10, 70, 35]}])
    with pytest.raises(UserError, match=r"labels\.box_format=xyxy"):
        load_validated(corners)
    assert load_objects(corners, box_format="xyxy")[0].target.box == (40, 10, 70, 35)
    for box, message in (([0.1, 0.1, 0.5, 0.5], "fractions"), ([300, 200, 50, 50], "5 of 5 boxes exceed")):
        with pytest.raises(UserError, match=message):
            load_validated(write_coco(tmp_path / "a.json", list_frames(5), [{"bbox": box}]))


def test_degenerate_polygons_are_dropped_and_point_pairs_are_read(tmp_path):
    pairs = [[10, 5], [40, 5], [40, 25]]
    empty = [[[]], [[10, 5, 40, 25]], [[1, 1, 2, 2, 3, 3]], make_rle((0, 0, 0, 0))]
    labels = [{"segmentation": mask} for mask in (*empty, [pairs], pairs, TRIANGLE, [[], TRIANGLE])]
    loaded = [label.target.mask for label in load_objects(write_coco(tmp_path / "a.json", labels=labels))]
    assert [mask and [[*polygon] for polygon in mask] for mask in loaded] == [None] * 4 + [[TRIANGLE]] * 4


@pytest.mark.parametrize("value", [1e12, -1e12, float("nan")])
def test_out_of_range_polygon_is_refused(value, tmp_path):
    with pytest.raises(UserError, match="annotation 2: the mask"):
        build_training_data(
            write_coco(tmp_path / "a.json", labels=[{}, {"segmentation": [[10, 5, 40, value, 40, 25]]}])
        )


def test_placeholder_classes_are_dropped_and_spelling_is_unified(tmp_path):
    names = ["_background_", "hard_hat", "site_workers", 7, "RBC", "rbc", "background"]
    categories = [{"id": key, "name": name, "supercategory": "site_workers"} for key, name in enumerate(names)]
    labels = [{"category_id": key} for key in (0, 1, 3, 5)]
    (record,) = load_validated(write_coco(tmp_path / "a.json", labels=labels, categories=categories)).records
    assert record.categories == tuple(label.category for label in record.objects) == ("hard hat", "7", "RBC")


def test_noun_phrases_are_expressions_and_captions_keep_classes(tmp_path):
    labels = [{"noun_phrase": "a pup"}, {"noun_phrase": "a pup", "bbox": [1, 1, 5, 5]}, {"category_id": 2}]
    (record,) = load_validated(write_coco(tmp_path / "a.json", labels=labels, image={"caption": "Some pets."})).records
    assert [label.category for label in record.objects] == ["Dog", "Dog", "cat"]
    assert [(e.text, e.targets) for e in record.expressions] == [("a pup", tuple(o.target for o in record.objects[:2]))]


def test_training_digest_covers_masks_crowds_and_pixels_but_not_paths(tmp_path):
    def compute_digest(directory, label=()):
        path = write_coco(tmp_path / directory / "x/y/z/a.json", labels=[{}, dict(label)])
        return build_training_data(path).compute_digest()

    changes = [{}, {"segmentation": [TRIANGLE]}, {"segmentation": [TRIANGLE[::-1]]}, {"segmentation": make_rle()}]
    digests = [compute_digest("a", change) for change in (*changes, {"iscrowd": 1})]
    assert len(set(digests)) == 5
    assert compute_digest("b") == digests[0]
    Image.new("RGB", SIZE).save(tmp_path / "b/x/y/z/a.jpg")
    assert build_training_data(tmp_path / "b/x/y/z/a.json").compute_digest() != digests[0]


@pytest.mark.parametrize(
    ("name", "sizes", "classes"),
    [("aquarium", (448, 127, 63), 7), ("chess", (202, 58, 29), 13), ("bccd", (205, 87, 72), 3)],
)
def test_real_datasets_have_their_published_sizes(name, sizes, classes, shared):
    data = load_validated(shared / "data" / name)
    assert tuple(len(data.select_records([split])) for split in ("train", "val", "test")) == sizes
    assert {len(record.categories) for record in data.records} == {classes}
