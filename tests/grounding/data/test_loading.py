import io
import json
import os
import pickle

import pyarrow
import pyarrow.parquet
import pytest
import torch
from PIL import Image
from tiny import write_json_lines

from deixis_core.data.discovery import get_file_name
from deixis_core.errors import UserError
from deixis_grounding.data.loading import read_dataset
from deixis_grounding.data.records import compute_label_digest
from deixis_grounding.data.splits import load_dataset, select_training_records
from deixis_grounding.data.validation import validate_records

NAME = "COCO_train2014_000000000007.jpg"
IMAGE = {"id": 7, "file_name": NAME, "width": 100, "height": 60}
XYWH, XYXY, POLYGON = [10, 20, 50, 15], [10, 20, 60, 35], [10, 20, 60, 20, 60, 35]
LABEL = {"id": 3, "image_id": 7, "category_id": 1, "bbox": XYWH, "segmentation": [POLYGON], "iscrowd": 0}
COCO = {"images": [IMAGE], "annotations": [LABEL], "categories": [{"id": 1, "name": "Dog"}, {"id": 2, "name": "cat"}]}
TEXTS = ["left dog", "café dog"]
SENTENCES = [{"sent": text, "raw": text.upper()} for text in TEXTS]
REF = {"ann_id": 3, "image_id": 7, "file_name": NAME[:-4] + "_3.jpg", "split": "val", "sentences": SENTENCES}


def write_json(path, content):
    path.write_text(json.dumps(content))
    return path


def write_original(directory):
    write_json(directory / "instances.json", COCO)
    (directory / "refs(unc).p").write_bytes(pickle.dumps([REF], protocol=0))
    (directory / "refs(google).p").write_bytes(pickle.dumps([REF | {"split": "train"}], protocol=2))
    return directory


def write_grefs(directory, refs=(REF | {"ann_id": [3]},)):
    write_json(
        directory / "instances.json",
        COCO | {"annotations": [LABEL, LABEL | {"id": 4}, LABEL | {"id": 5, "iscrowd": 1}]},
    )
    write_json(directory / "grefs(unc).json", refs)
    return directory


def write_mdetr(directory):
    images = [IMAGE | {"id": n, "original_id": 7, "caption": text} for n, text in enumerate(TEXTS)]
    labels = [{"id": n, "image_id": n, "bbox": XYWH, "category_id": 18} for n in range(2)]
    return write_json(directory / "finetune_refcoco_val.json", {"images": images, "annotations": labels})


def write_minigpt(directory):
    rows = [{"img_id": NAME[:-4] + "_1", "sents": text, "bbox": XYWH, "width": 100, "height": 60} for text in TEXTS]
    return write_json(directory / "refcoco_val.json", rows)


def write_transvg(directory):
    torch.save([(NAME, "3.pth", XYWH, text, [("r1", ["dog"])]) for text in TEXTS], directory / "unc_val.pth")
    return directory / "unc_val.pth"


def write_legacy_transvg(directory):
    torch.save(torch.load(path := write_transvg(directory)), path, _use_new_zipfile_serialization=False)
    return path


def write_internvl(directory):
    rows = [
        {"image": f"data/coco/train2014/{NAME}", "sent": t, "bbox": XYXY, "width": 100, "height": 60} for t in TEXTS
    ]
    return write_json_lines(directory / "refcoco_val.jsonl", rows)


def write_parquet(directory, row):
    (directory / "data").mkdir()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), directory / "data/validation-00000-of-00001.parquet")
    return directory


def write_jxu124(directory):
    raw = {"raw_anns": json.dumps(LABEL), "raw_image_info": json.dumps(IMAGE)}
    return write_parquet(directory, {"ann_id": 3, "split": "val", "sentences": SENTENCES, "bbox": [0, 0, 5, 5], **raw})


def write_lmms(directory):
    Image.new("RGB", (100, 60)).save(content := io.BytesIO(), "JPEG")
    row = {"question_id": "3", "image": {"bytes": content.getvalue()}, "answer": TEXTS, "segmentation": POLYGON}
    return write_parquet(directory, row | {"bbox": XYWH, "file_name": REF["file_name"]})


def write_native(directory):
    rows = [{"image": f"train2014/{NAME}", "text": text, "boxes": [XYXY], "split": "val", "other": 1} for text in TEXTS]
    return write_json_lines(directory / "mine.jsonl", rows)


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "set/train2014").mkdir(parents=True)
    Image.new("RGB", (100, 60)).save(tmp_path / "set/train2014" / NAME)
    return tmp_path / "set"


@pytest.mark.parametrize(
    "write_dataset",
    [
        write_original,
        write_grefs,
        write_mdetr,
        write_minigpt,
        write_transvg,
        write_legacy_transvg,
        write_internvl,
        write_jxu124,
        write_lmms,
        write_native,
    ],
)
def test_every_refcoco_format_gives_the_same_records(write_dataset, directory):
    (record,) = load_dataset(write_dataset(directory), None).records
    validate_records([record])
    assert (get_file_name(record.name), record.size) == (NAME, (100, 60))
    split = "lmms-val" if write_dataset is write_lmms else "val"
    assert [(e.text, e.split, e.targets[0].box) for e in record.expressions] == [(t, split, tuple(XYXY)) for t in TEXTS]
    assert {e.style for e in record.expressions} == {None if write_dataset is write_native else "referring"}


def test_grefcoco_has_zero_or_several_targets_and_no_crowds(directory):
    data = read_dataset(write_grefs(directory, [REF | {"ann_id": [-1]}, REF | {"ann_id": [3, 4, 5]}]))
    assert [len(e.targets) for e in data.records[0].expressions] == [0, 0, 2, 2]


def test_json_lines_style_comes_from_the_row_the_dataset_or_the_file_name(directory):
    keys = [{}, {"dataset": "RefCOCO+"}, {"dataset": "mine"}, {"dataset": "grefcoco", "style": "literal"}]
    rows = [{"image": "a.jpg", "text": "red shirt", "boxes": [XYXY]} | each for each in keys]
    for name, default in (("mine.jsonl", None), ("refcocog.jsonl", "referring")):
        [record] = read_dataset(write_json_lines(directory / name, rows)).records
        assert [each.style for each in record.expressions] == [default, "referring", None, "literal"]


def test_pickle_runs_no_code(directory):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(directory / "ran"),)

    (directory / "refs(unc).p").write_bytes(pickle.dumps([Payload()]))
    torch.save([Payload()], directory / "val.pth")
    torch.save([Payload()], directory / "old.pth", _use_new_zipfile_serialization=False)
    for name in ("refs(unc).p", "val.pth", "old.pth"):
        with pytest.raises(UserError, match="Cannot read"):
            read_dataset(directory / name)
    assert not (directory / "ran").exists()


def test_bom_crlf_and_blank_lines_are_accepted(directory):
    clean = write_native(directory)
    (directory / "MINE.TXT").write_bytes(b"\xef\xbb\xbf\r\n" + clean.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert compute_label_digest(read_dataset(directory / "MINE.TXT").records) == compute_label_digest(
        read_dataset(clean).records
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"boxes": [[110, 20, 160, 35]]}, "lies outside"),
        ({"boxes": [[50, 20, 10, 15]]}, "has no area"),
        ({"boxes": [[0.1, 0.2, 0.5, 0.6]]}, "fractions"),
        ({"boxes": XYXY}, "list of boxes"),
        ({"boxes": [["ten", 20, 60, 35]]}, "four numbers"),
        ({"masks": [[POLYGON], [POLYGON]]}, "one mask for each"),
        ({"image": "gone.jpg"}, "gone.jpg is not at"),
        ({"text": "  "}, "the text must be"),
        ({"split": 3}, "must be a name"),
        ({"style": "loose"}, "`style` must be"),
    ],
)
def test_invalid_row_is_named(directory, change, message):
    row = {"image": f"train2014/{NAME}", "text": "dog", "boxes": [XYXY]}
    with pytest.raises(UserError, match=f"rows.jsonl, line 2.*{message}"):
        validate_records(load_dataset(write_json_lines(directory / "rows.jsonl", [row, row | change]), None).records)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"images": [IMAGE | {"width": 60, "height": 100}]}, "image 7 gives the size 60x100.*is 100x60.*upright"),
        ({"annotations": [LABEL | {"bbox": [90, 20]}]}, "annotation 3: a box is four numbers"),
        ({"annotations": [LABEL | {"image_id": 8}]}, "annotation 3 is of image 8"),
        ({"annotations": [LABEL | {"category_id": 9}]}, "annotation 3: category 9"),
        ({"annotations": [{"id": 1, "image_id": 7, "caption": "a dog"}]}, "holds no boxes"),
    ],
)
def test_invalid_coco_record_is_named(directory, change, message):
    with pytest.raises(UserError, match=message):
        validate_records(load_dataset(write_json(directory / "instances.json", COCO | change), None).records)


def test_split_names_match_exactly(directory):
    data = read_dataset(write_grefs(directory, [REF | {"split": "testA"}]))
    with pytest.raises(UserError, match=r"no split 'test'\. Choose from: testA"):
        data.select_evaluation_splits(["test"])


def test_training_split_is_case_insensitive_and_unknown_split_is_refused(directory):
    row = {"image": "a.jpg", "text": "left\N{NO-BREAK SPACE} dog", "boxes": [], "split": "Train"}
    (record,) = select_training_records(read_dataset(write_json_lines(directory / "rows.jsonl", [row])))
    assert record.expressions[0].text == "left dog"
    with pytest.raises(UserError, match="line 2: unknown split 'trian'"):
        select_training_records(
            read_dataset(write_json_lines(directory / "rows.jsonl", [row, row | {"split": "trian"}]))
        )


def test_equal_file_names_are_resolved_by_split_or_refused(directory):
    (directory / "val").mkdir()
    Image.new("RGB", (100, 60)).save(directory / "val" / NAME)
    assert (
        load_dataset(write_json(directory / "instances_val.json", COCO), None).records[0].path
        == directory / "val" / NAME
    )
    with pytest.raises(UserError, match="could be in"):
        load_dataset(write_json(directory / "labels.json", COCO), None)


def test_images_are_found_in_sibling_image_directories_only(directory):
    (labels := directory / "annotations").mkdir()
    assert load_dataset(write_json(labels / "a.json", COCO), None).records[0].path == directory / "train2014" / NAME
    (directory / "train2014").rename(directory / "birds")
    assert load_dataset(labels / "a.json", None).records[0].path is None


def test_real_copies_of_test_a_agree(shared, tmp_path):
    (tmp_path / "renamed.json").symlink_to(shared / "data/layouts/refcoco_testA.json")
    copies = [read_dataset(path) for path in (tmp_path / "renamed.json", shared / "data/layouts/unc_testA.pth")]
    assert [copy.splits for copy in copies] == [["testA"], ["testA"]]
    assert sum(len(record.expressions) for record in copies[0].records) == 5657
    assert compute_label_digest(copies[0].records) == compute_label_digest(copies[1].records)


def test_real_original_format_agrees_with_json_lines(shared):
    sets = [read_dataset(shared / "data/refcoco" / name) for name in ("refcoco", "refcoco+", "refcocog")]
    lines = read_dataset(shared / "data/refcoco/expressions.jsonl")
    assert compute_label_digest([record for each in sets for record in each.records]) == compute_label_digest(
        lines.records
    )
