import errno
import shutil

import numpy as np
import pytest
import yaml
from PIL import Image, ImageFilter
from pycocotools import mask as coco
from pycocotools.coco import COCO

from deixis_core.serialization.files import lock_output
from deixis_grounding.auto_label import polygons
from deixis_grounding.auto_label.runner import LabelSettings, build_labeled_image
from deixis_grounding.data import masks
from deixis_grounding.data.splits import load_dataset
from deixis_grounding.inference.results import Instance, Prediction

ARGUMENTS = ("circle . cross .", "--top", 2, "--threshold", 0)


@pytest.fixture
def images(scenes, tmp_path):
    directory = shutil.copytree(scenes / "test", tmp_path / "photos")
    Image.open(directory / "00001.png").save(directory / "00000.JPG")
    for name in ("broken.jpg", "a.CR2", "b.cr2", "notes.txt"):
        (directory / name).write_text("not an image")
    return directory


def compute_mask_iou(mask, rings):
    rle = coco.merge(coco.frPyObjects([ring.ravel().tolist() for ring in rings], *mask.shape))
    return coco.iou([rle], [masks.encode_mask(mask)], [0])[0, 0]


@pytest.mark.parametrize("seed", range(6))
def test_polygons_cover_a_mask_with_holes_and_islands(seed):
    noise = Image.fromarray(np.random.default_rng(seed).integers(0, 256, (9, 12), dtype=np.uint8))
    mask = np.asarray(noise.resize((320, 240), Image.BICUBIC).filter(ImageFilter.GaussianBlur(2))) > 70 + 15 * seed
    rings = polygons.extract_polygons(mask)
    assert compute_mask_iou(mask, rings) > 0.97
    assert compute_mask_iou(mask, [polygons.merge_polygons(rings)]) > 0.97


def test_polygons_of_nested_tiny_and_noisy_masks():
    distance = np.hypot(*np.ogrid[-100:100, -100:100])
    rings = polygons.extract_polygons(target := (distance < 96) & (distance // 24 % 2 == 1))
    assert len(rings) == 2
    assert compute_mask_iou(target, rings) > 0.98
    assert sum(map(len, rings)) < 150
    assert polygons.extract_polygons(np.zeros((3, 3), bool)) == []
    rng = np.random.default_rng(0)
    for mask in [np.ones((1, 1), bool), np.eye(4, dtype=bool), *(rng.random((200, 7, 9)) < 0.6)]:
        for ring in polygons.extract_polygons(mask):
            assert len(ring) >= 3
            assert ((ring >= 0) & (ring <= mask.shape[::-1])).all()


def test_yolo_polygons_and_previews_match_coco(run, images, command, tmp_path):
    def run_label(name, *options):
        assert command("label", run, images, *ARGUMENTS, "--out", tmp_path / name, *options)[0] == 0
        return tmp_path / name

    plain, outlined = COCO(run_label("rle.json")), COCO(run_label("polygons.json", "--polygons"))
    boxes = run_label("boxes", "--format", "yolo", "--previews", tmp_path / "previews")
    shapes = run_label("shapes", "--format", "yolo", "--polygons")
    settings = yaml.safe_load((boxes / "data.yaml").read_text())
    assert settings == {"train": "images/train", "val": "images/val", "nc": 2, "names": ["circle", "cross"]}
    files = sorted(boxes.glob("labels/*/*.txt"))
    assert [file.stem for file in files] == [file.stem for file in sorted(boxes.glob("images/*/*"))]
    assert len(files) == len(plain.imgs) == len(list((tmp_path / "previews").iterdir())) == 7

    for image, file in zip(plain.imgs.values(), files):
        size = np.array([image["width"], image["height"]])
        outlines = (shapes / file.relative_to(boxes)).read_text().splitlines()
        for expected, row, outline in zip(
            plain.imgToAnns[image["id"]], np.loadtxt(file, ndmin=2), outlines, strict=True
        ):
            assert row[0] == expected["category_id"] - 1
            assert [*(row[1:3] - row[3:] / 2) * size, *row[3:] * size] == pytest.approx(expected["bbox"], abs=0.02)
            if expected["area"] > 400:
                mask, parts = masks.decode_mask(expected["segmentation"]), outlined.anns[expected["id"]]["segmentation"]
                assert compute_mask_iou(mask, list(map(np.array, parts))) > 0.85
                assert compute_mask_iou(mask, [np.array(outline.split()[1:], float).reshape(-1, 2) * size]) > 0.85
    assert max(each["area"] for each in plain.anns.values()) > 400


def test_skipped_files_are_counted(run, images, command, tmp_path, monkeypatch):
    monkeypatch.setattr("deixis.labeling.log_info", (logged := []).append)
    command("label", run, images, *ARGUMENTS, "--out", tmp_path / "labels.json")
    assert "cannot be read: 1." in logged[0]
    assert "3 (2 .cr2, 1 .txt)" in logged[0]


def test_label_refuses_locked_and_existing_outputs(run, images, command, tmp_path):
    arguments = ("label", run, images, *ARGUMENTS, "--out", tmp_path / "labels.json")
    with lock_output(tmp_path / "labels.json"):
        assert "Another job is writing" in command(*arguments)[0]
    assert "exists already" in command(*arguments, "--previews", images)[0]
    assert list(tmp_path.iterdir()) == [images]


def test_classes_compete_for_an_object():
    def make_prediction(text, *pairs):
        return Prediction(text, [Instance(box, score, (99, 99), None) for box, score in pairs], "a", (99, 99), None)

    dog, nearly_dog, cat, collar = (0, 0, 40, 40), (1, 1, 41, 40), (50, 50, 70, 70), (5, 5, 20, 10)
    predictions = [
        make_prediction("cat", (nearly_dog, 0.7), (cat, 0.6)),
        make_prediction("dog", (dog, 0.9)),
        make_prediction("collar", (collar, 0.5)),
    ]
    texts = ["cat", "dog", "collar"]
    image = build_labeled_image("a", predictions, LabelSettings(texts, top=1))
    assert [(label.category, label.box) for label in image.labels] == [(0, cat), (1, dog), (2, collar)]
    assert image.outscored == 1
    assert len(build_labeled_image("a", predictions, LabelSettings(texts, compete=False)).labels) == 4

    # Two texts of one class label an object once, and an instance below its class's threshold suppresses nothing.
    settings = LabelSettings(texts, compete=False, class_names={"cat": "pet", "dog": "pet"})
    labels = build_labeled_image("a", predictions, settings).labels
    assert [(label.category, label.box) for label in labels] == [(0, dog), (0, cat), (1, collar)]
    settings = LabelSettings(texts, threshold=0.55, class_thresholds={"dog": 0.95, "collar": 0.4})
    labels = build_labeled_image("a", predictions, settings).labels
    assert [(label.category, label.box) for label in labels] == [(0, nearly_dog), (0, cat), (2, collar)]


@pytest.mark.parametrize("options", [(), ("--polygons",)])
def test_yolo_output_is_read_as_data(run, images, command, tmp_path, options):
    command("label", run, images, *ARGUMENTS, "--format", "yolo", "--out", tmp_path / "yolo", *options)
    data = load_dataset(tmp_path / "yolo", None)
    assert [len(data.select_records([split])) for split in ("train", "val")] == [6, 1]
    assert {record.categories for record in data.records} == {("circle", "cross")}
    assert any(target.mask for record in data.records for target in record.iterate_targets()) == bool(options)


def test_class_options_rename_texts_and_set_thresholds(run, images, command, tmp_path):
    arguments = ("label", run, images, "--class", "red circle=ball", "--class", "cross=x", "--threshold", 1, "--top", 1)
    assert command(*arguments, "--class-threshold", "ball=0", "--out", tmp_path / "a.json")[0] == 0
    labels = COCO(tmp_path / "a.json")
    assert [each["name"] for each in labels.cats.values()] == ["ball", "x"]
    assert [each["category_id"] for each in labels.anns.values()] == [1] * 7
    for option, message in [
        ("cross=0.5", "the classes are: ball, x"),
        ("x=2", "between 0 and 1"),
        ("x", "CLASS=SCORE"),
    ]:
        assert message in command(*arguments, "--class-threshold", option, "--out", tmp_path / "b.json")[0]


def test_outputs_load_in_supervision_and_as_data(run, images, command, tmp_path):
    supervision = pytest.importorskip("supervision")
    original = Image.open(images / "00002.png")
    original.save(images / "00002b.gif")
    (exif := Image.Exif())[274] = 6
    original.crop((0, 0, 100, 60)).save(images / "00002c.jpg", exif=exif)
    options = {"a.json": (), "splits": ("--format", "coco-splits"), "yolo": ("--format", "yolo", "--polygons")}
    for name, extra in options.items():
        assert command("label", run, images, *ARGUMENTS, "--out", tmp_path / name, *extra)[0] == 0
    reference = COCO(tmp_path / "a.json")
    counts = [len(reference.imgToAnns[image_id]) for image_id in reference.imgs]

    whole = supervision.DetectionDataset.from_coco(str(images), str(tmp_path / "a.json"), force_masks=True)
    masks_ = [mask for each in whole.annotations.values() for mask in each.mask]
    assert [int(mask.sum()) for mask in masks_] == [each["area"] for each in reference.anns.values()]

    directories = [tmp_path / "splits" / split for split in ("train", "valid", "test")]
    splits = [supervision.DetectionDataset.from_coco(str(d), str(d / "_annotations.coco.json")) for d in directories]
    yolo_paths = [
        [tmp_path / "yolo" / path for path in (f"images/{s}", f"labels/{s}", "data.yaml")] for s in ("train", "val")
    ]
    yolo = [supervision.DetectionDataset.from_yolo(*map(str, paths)) for paths in yolo_paths]
    assert ([len(each) for each in splits], yolo[0].classes) == ([7, 1, 1], ["circle", "cross"])
    for parts in (splits, yolo):
        items = sorted((item for part in parts for item in part), key=lambda item: item[0].rpartition("/")[2].lower())
        assert [pixels.shape[1::-1] for _, pixels, _ in items] == [
            (i["width"], i["height"]) for i in reference.imgs.values()
        ]
        assert [len(detections) for _, _, detections in items] == counts
    dataset = load_dataset(tmp_path / "splits", None)
    assert (dataset.splits, dataset.records[0].categories) == (["val", "test", "train"], ("circle", "cross"))


def test_yolo_output_of_one_image_has_a_val_key(run, images, command, tmp_path):
    command("label", run, images / "00001.png", *ARGUMENTS, "--format", "yolo", "--out", tmp_path / "yolo")
    assert yaml.safe_load((tmp_path / "yolo/data.yaml").read_text())["val"] == "images/train"
    assert load_dataset(tmp_path / "yolo", None).splits == ["train"]


def test_full_disk_error_names_the_output(run, images, command, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("deixis.labeling.write_coco", fail)
    message = command("label", run, images, *ARGUMENTS, "--out", tmp_path / "a.json")[0]
    assert f"{tmp_path / 'a.json'}: No space left" in message
