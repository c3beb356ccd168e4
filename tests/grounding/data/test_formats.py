"""The native formats of labelme, CVAT, Label Studio, Open Images, LVIS and Hugging Face."""

import base64
import io
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from label_files import SIZE, XYWH, XYXY, load_objects, load_validated, make_rle, write_coco, write_file, write_image
from PIL import Image
from tiny import write_json_lines

from deixis_core.errors import UserError
from deixis_grounding.data import masks
from deixis_grounding.data.loading import is_annotation_path, is_dataset_root
from deixis_grounding.data.queries import build_class_queries

PERCENT_BOX = {"x": 12.5, "y": 12.5, "width": 37.5, "height": 50}
OPEN_IMAGES_HEADER = "ImageID,Source,LabelName,Confidence,XMin,XMax,YMin,YMax,IsGroupOf"
OPEN_IMAGES_BOX = "xclick,/m/01,1,0.125,0.5,0.125,0.625"


def write_labelme(root, shapes=({"points": [[40, 25], [10, 5]], "shape_type": "rectangle"},), **keys):
    write_image(root / "a.png")
    content = {"shapes": [{"label": "dog"} | each for each in shapes], "imagePath": "..\\old\\stale.png"}
    write_file(root / "a.json", content | {"imageWidth": 80, "imageHeight": 40} | keys)


def write_cvat(root, shapes='<box label="dog" xtl="10" ytl="5.00" xbr="40" ybr="25"/>', subsets=("",)):
    images = ""
    for subset in subsets:
        write_image(root / "images" / subset / "a.png")
        images += f'<image id="0" name="a.png" subset="{subset}" width="80" height="40">{shapes}</image>'
    labels = "<label><name>dog</name></label><label><name>cat</name></label>"
    labels += "<label><name>night</name><type>tag</type></label>"
    write_file(
        root / "annotations.xml",
        f"<annotations><meta><job><labels>{labels}</labels></job></meta>{images}</annotations>",
    )


def make_region(**value):
    return {"original_width": 80, "original_height": 40, "value": value}


def write_label_studio(root, regions=(make_region(**PERCENT_BOX, rectanglelabels=["dog"]),)):  # noqa: B008
    write_image(root / "images/a.png")
    annotations = [{"result": list(regions)}, {"result": [], "was_cancelled": True}]
    tasks = [{"data": {"image": "/data/upload/3/unlabeled.png"}, "annotations": []}]
    write_file(
        root / "project.json", [*tasks, {"data": {"img": "/data/upload/3/0a1b2c3d-a.png"}, "annotations": annotations}]
    )


def write_label_studio_min(root):
    write_image(root / "images/a.png")
    region = PERCENT_BOX | {"rectanglelabels": ["dog"], "original_width": 80, "original_height": 40}
    write_file(
        root / "min.json", [{"image": "/data/local-files/?d=images/a.png", "annotation_id": 1, "label": [region]}]
    )


def write_open_images(root):
    write_image(root / "data/a.jpg")
    write_file(root / "labels/detections.csv", f"{OPEN_IMAGES_HEADER}\na,{OPEN_IMAGES_BOX},0\nb,{OPEN_IMAGES_BOX},0")
    write_file(root / "metadata/classes.csv", '/m/01,dog\n/m/02,"cat, wild"\n/m/03,bus')


def write_lvis(root):
    write_image(root / "train2017/a.jpg")
    image = {"id": 1, "coco_url": "http://images.example/train2017/a.jpg", "neg_category_ids": [2]}
    categories = [{"id": key, "name": name} for key, name in enumerate(["dog", "cat", "bus"], 1)]
    annotations = [{"id": 1, "image_id": 1, "category_id": 1, "bbox": XYWH}]
    images = [image | {"not_exhaustive_category_ids": [1]}]
    write_file(root / "lvis.json", {"images": images, "annotations": annotations, "categories": categories})


def write_parquet(root, boxes=(XYWH,), count=1):
    rows = []
    for index in range(count):
        Image.new("RGB", SIZE, (index, 0, 0)).save(buffer := io.BytesIO(), "PNG")
        objects = {"bbox": list(boxes), "category": [1] * len(boxes)}
        rows.append({"image": {"bytes": buffer.getvalue(), "path": "same.png"}, "objects": objects})
    features = {"objects": {"feature": {"category": {"names": ["cat", "dog"], "_type": "ClassLabel"}}}}
    table = pyarrow.Table.from_pylist(rows, metadata={"huggingface": json.dumps({"info": {"features": features}})})
    (root / "data").mkdir(exist_ok=True)
    pyarrow.parquet.write_table(table, root / "data/train-00000-of-00001.parquet")


def write_metadata(root, category="dog"):
    write_image(root / "train/a.png")
    write_json_lines(
        root / "train/metadata.jsonl", [{"file_name": "a.png", "objects": [{"bbox": XYWH, "category": category}]}]
    )


WRITERS = [write_labelme, write_cvat, write_label_studio, write_label_studio_min, write_open_images, write_lvis]


@pytest.mark.parametrize("is_from_windows", [False, True])
@pytest.mark.parametrize("write_dataset", [*WRITERS, write_parquet, write_metadata])
def test_every_format_gives_the_same_object(tmp_path, write_dataset, is_from_windows):
    write_dataset(tmp_path)
    for file in tmp_path.rglob("*") if is_from_windows else ():
        if file.suffix in (".json", ".jsonl", ".xml", ".csv"):
            file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n\r\n") + b"\r\n")
    [record] = load_validated(tmp_path).records
    assert is_dataset_root(tmp_path) or is_annotation_path(tmp_path)
    assert (record.size, [(each.category, each.target.box) for each in record.objects]) == (SIZE, [("dog", XYXY)])


def test_labelme_shapes_groups_and_embedded_images(tmp_path):
    Image.new("L", (30, 20), 1).save(buffer := io.BytesIO(), "PNG")
    shapes = [
        {"points": [[10, 5], [20, 5], [20, 15]], "group_id": 0},
        {"points": [[30, 15], [40, 15], [40, 25]], "group_id": 0, "shape_type": "polygon"},
        {"points": [[50, 20], [53, 24]], "shape_type": "Circle"},
        {"points": [[10, 5], [39, 24]], "shape_type": "mask", "mask": base64.b64encode(buffer.getvalue()).decode()},
        {"points": [[1, 1]], "shape_type": "point"},
        {"points": [[1, 1], [9, 9]], "shape_type": "rectangle", "label": "__ignore__"},
    ]
    content = write_image(tmp_path / "a.png").read_bytes()
    write_labelme(tmp_path, shapes, imageData=base64.b64encode(content).decode())
    (tmp_path / "a.png").unlink()
    parts, circle, bitmap = (each.target for each in load_objects(tmp_path))
    assert (parts.box, len(parts.mask), circle.box) == (XYXY, 2, pytest.approx((45, 15, 55, 25)))
    assert (bitmap.box, bitmap.mask) == (XYXY, make_rle())


def test_cvat_shapes_subsets_and_classes(tmp_path):
    shapes = (
        '<box label="dog" xtl="10" ytl="5" xbr="40" ybr="25" rotation="90"/><tag label="night"/>'
        '<box label="dog" xtl="9" ytl="4" xbr="41" ybr="26" group_id="1"/>'
        '<polygon label="dog" points="10,5;40,5;40,25" group_id="1"/><polyline label="dog" points="1,1;5,5"/>'
        '<ellipse label="dog" cx="50" cy="20" rx="10" ry="5" rotation="90"/>'
        '<mask label="dog" rle="1, 4, 1" left="3" top="7" width="3" height="2"/>'
    )
    write_cvat(tmp_path, shapes, ("Train", "Validation"))
    train, val = load_validated(tmp_path).records
    assert [(r.split, r.path.parent.name) for r in (train, val)] == [("train", "Train"), ("val", "Validation")]
    assert train.categories == ("dog", "cat")
    expected = [(15, 0, 35, 30), XYXY, (45, 10, 55, 30), (3, 7, 6, 9)]
    np.testing.assert_allclose([each.target.box for each in train.objects], expected, atol=1e-9)
    assert masks.decode_mask(train.objects[3].target.mask)[7:9, 3:6].tolist() == [[0, 1, 1], [1, 1, 0]]
    write_file(tmp_path / "annotations.xml", '<annotations><track id="0" label="dog"/></annotations>')
    with pytest.raises(UserError, match="video tracks"):
        load_validated(tmp_path)


def test_label_studio_rotation_polygons_and_separate_labels(tmp_path):
    regions = [
        make_region(x="50", y=12.5, width="25", height=75, rotation=90, rectanglelabels=["dog"]),
        make_region(points=[[12.5, 12.5], [50, 12.5], [50, 62.5]], polygonlabels=["dog"]),
        make_region(**PERCENT_BOX) | {"id": "r"},
        make_region(**PERCENT_BOX, labels=["cat"]) | {"id": "r"},
        make_region(x=5, y=5, width=0.3, keypointlabels=["nose"]),
        {"value": {"choices": ["sunny"]}},
    ]
    write_label_studio(tmp_path, regions)
    objects = load_objects(tmp_path)
    assert [each.category for each in objects] == ["dog", "dog", "cat"]
    np.testing.assert_allclose([each.target.box for each in objects], [XYXY] * 3)
    write_label_studio(tmp_path, [make_region(rle=[1, 2], brushlabels=["dog"])])
    with pytest.raises(UserError, match="region 1 is a brush mask"):
        load_validated(tmp_path)


def test_open_images_is_federated_and_groups_are_crowds(tmp_path):
    write_open_images(root := tmp_path / "validation")
    write_file(root / "labels/detections.csv", f"sep=,\n{OPEN_IMAGES_HEADER}\na,{OPEN_IMAGES_BOX},1".replace(",", ";"))
    write_file(root / "labels/classifications.csv", "ImageID,Source,LabelName,Confidence\na,v,/m/02,0\na,v,/m/01,1")
    [record] = load_validated(tmp_path).records
    assert (record.split, record.categories, record.objects[0].is_crowd) == ("val", ("dog", "cat, wild"), True)
    (root / "metadata/classes.csv").unlink()
    with pytest.raises(UserError, match="class /m/01 has no name"):
        load_validated(tmp_path)


def test_unchecked_lvis_classes_are_not_negatives(tmp_path):
    write_lvis(tmp_path)
    [record] = load_validated(tmp_path).records
    queries = [(query.text, len(query.targets), query.is_exhaustive) for query in build_class_queries(record)]
    assert (queries, record.negative_categories) == ([("dog", 1, False), ("cat", 0, True)], ("cat",))


def test_hugging_face_corner_boxes_and_unnamed_classes_are_refused(tmp_path):
    write_parquet(tmp_path, [[40, 10, 70, 35]], count=5)
    with pytest.raises(UserError, match=r"labels\.box_format=xyxy"):
        load_validated(tmp_path)
    records = load_validated(tmp_path, box_format="xyxy").records
    assert [[each.target.box for each in record.objects] for record in records] == [[(40, 10, 70, 35)]] * 5
    write_metadata(root := tmp_path / "other", category=1)
    with pytest.raises(UserError, match=r"class numbers but no names.*classes\.txt"):
        load_validated(root)
    write_file(root / "classes.txt", "cat\nStaph. aureus")
    assert load_objects(root)[0].category == "Staph. aureus"


def test_batches_of_one_format_are_one_dataset_and_others_are_not(tmp_path):
    write_labelme(tmp_path / "monday"), write_labelme(tmp_path / "tuesday")
    assert [record.name for record in load_validated(tmp_path).records] == ["monday/a.png", "tuesday/a.png"]
    write_coco(tmp_path / "other/labels.json")
    with pytest.raises(UserError, match="Name one in it: monday, other, tuesday"):
        load_validated(tmp_path)
