import json
import shutil

import numpy as np
import pytest
from PIL import Image
from tiny import write_json_lines

from benchmarks.synthetic import generate_image
from deixis.clip_datasets import load_clip_data
from deixis.datasets import RunData
from deixis_core.errors import UserError
from deixis_distill.clip.config import ClipRecipe
from deixis_distill.clip.dataset import ClipDataset
from deixis_distill.config import DistillRecipe
from deixis_grounding.config import GroundingRecipe
from deixis_grounding.data import masks
from deixis_grounding.data.queries import build_class_queries

COUNT, SMALL, LARGE = 20, (64, 48), (128, 96)
DOG, CAT, TRIANGLE = [8, 8, 24, 16], [40, 20, 16, 24], [8, 8, 32, 8, 32, 24]
ID_STEP = 1009
STUDENT = DistillRecipe.model_construct()


def make_file_name(number):
    # COCO ids are sparse. Consecutive numbers would be read as a counter.
    return f"{number * ID_STEP:012}.jpg"


def get_number(path):
    return int(path.stem) // ID_STEP


def write_coco(directory, size, labels, classes, numbers=range(COUNT), seed=0):
    directory.mkdir()
    for number in numbers:
        generate_image(LARGE, seed + number).resize(size).save(directory / make_file_name(number), quality=95)
    content = {
        "images": [{"id": number, "file_name": make_file_name(number)} for number in numbers],
        "annotations": [label | {"image_id": number} for number in numbers for label in labels],
        "categories": [{"id": key, "name": text} for key, text in enumerate(classes)],
    }
    (directory / "labels.json").write_text(json.dumps(content))
    return directory / "labels.json"


def make_row(number, split="train", directory="small"):
    return {
        "image": f"{directory}/{make_file_name(number)}",
        "text": f"dog {number}",
        "boxes": [[8, 8, 32, 24.2]],
        "split": split,
    }


@pytest.fixture
def sets(tmp_path):
    cat = np.zeros(SMALL[::-1], bool)
    cat[20:44, 40:56] = True
    labels = [
        {"category_id": 0, "bbox": DOG, "segmentation": [TRIANGLE]},
        {"category_id": 1, "bbox": CAT, "segmentation": masks.encode_mask(cat)},
    ]
    small = write_coco(tmp_path / "small", SMALL, labels, ["dog", "cat"])
    labels = [{"category_id": 0, "bbox": [2 * n for n in DOG]}, {"category_id": 1, "bbox": [0, 60, 20, 20]}]
    large = write_coco(tmp_path / "large", LARGE, labels, ["Dog", "ball"])
    tail = make_row(0) | {"text": "its tail", "boxes": [[8, 8, 12, 12]]}
    return [small, large, write_json_lines(tmp_path / "sentences.jsonl", [*map(make_row, range(5)), tail])]


def build_training_data(data, eval_data=(), **keys):
    return RunData(data, None, eval_data).build_grounding_data(GroundingRecipe(**{"validation_images": 0} | keys))


def test_shared_image_is_one_record_on_its_largest_file(sets):
    records, *others = build_training_data(sets).sets
    assert (len(records), others) == (COUNT, [[], []])
    record = records[0]
    assert (record.path, record.size) == (sets[1].with_name(make_file_name(0)), LARGE)
    assert [label.category.lower() for label in record.objects] == ["dog", "ball", "cat"]
    assert record.categories == tuple(label.category for label in record.objects)
    dog, _, cat = (label.target for label in record.objects)
    assert (dog.box, dog.mask) == ((16, 16, 64, 48), [[2 * n for n in TRIANGLE]])
    rows, columns = masks.decode_mask(cat.mask).nonzero()
    assert cat.box == (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1) == (80, 40, 112, 88)
    whole, tail = (expression.targets[0] for expression in record.expressions)
    assert whole is dog
    assert (tail.box, tail.mask) == ((16, 16, 24, 24), None)


def test_shared_image_belongs_to_the_dataset_of_highest_weight(sets):
    assert [len(records) for records in build_training_data(sets, data_weights=(1, 2, 3)).sets] == [0, COUNT - 5, 5]


def test_different_images_with_equal_numbers_stay_separate(sets, tmp_path):
    other = write_coco(tmp_path / "other", SMALL, [{"category_id": 0, "bbox": DOG}], ["dog"], seed=100)
    assert [len(records) for records in build_training_data([sets[0], other]).sets] == [COUNT, COUNT]


def test_validation_images_are_held_out_of_every_dataset_and_stage(sets, tmp_path):
    (tmp_path / "renamed").mkdir()
    for number in range(COUNT):
        Image.open(sets[1].with_name(make_file_name(number))).save(tmp_path / f"renamed/{number * ID_STEP}.png")
    run_data = RunData([*sets, tmp_path / "renamed"], None, [])
    data = run_data.build_grounding_data(GroundingRecipe())
    validated = {get_number(record.path) for record in data.validation}
    assert len(validated) == len(data.validation) == 2
    assert {get_number(record.path) for records in data.sets for record in records} == set(range(COUNT)) - validated
    for files, count in zip(run_data.build_image_sources(STUDENT, data).collections, (COUNT, COUNT, 5, COUNT)):
        assert {get_number(files[index]) for index in range(len(files))} == set(range(count)) - validated


def test_evaluation_images_and_sentences_are_not_trained_on(sets, tmp_path):
    # Image 1 has a test sentence in a training file, 2 is evaluated under its name of 2014, and 3 under any name.
    mixed = write_json_lines(
        tmp_path / "mixed.jsonl", [make_row(0), make_row(1), make_row(1, "testA") | {"text": "secret"}]
    )
    shutil.copy(sets[0].with_name(make_file_name(3)), tmp_path / "other-name.jpg")
    rows = [
        make_row(2, "val") | {"image": image} for image in (f"COCO_train2014_{make_file_name(2)}", "other-name.jpg")
    ]
    evaluation = write_json_lines(tmp_path / "evaluation.jsonl", rows)
    data = build_training_data([*sets, mixed], [evaluation], validation_images=5)
    used = [record for records in (*data.sets, data.validation) for record in records]
    assert {get_number(record.path) for record in used} == set(range(COUNT)) - {1, 2, 3}
    assert {e.text for record in used for e in record.expressions} == {"dog 0", "dog 4", "its tail"}
    with pytest.raises(UserError, match="only the splits val"):
        build_training_data([evaluation])


def test_captions_in_a_file_named_val_are_held_out(sets, tmp_path):
    def write_captions(file, numbers):
        return write_json_lines(
            tmp_path / file, [{"image": f"small/{make_file_name(n)}", "caption": f"image {n}"} for n in numbers]
        )

    data = load_clip_data(
        ClipRecipe.model_construct(), [write_captions("a.jsonl", range(4)), write_captions("b_val.jsonl", [3])], None
    )
    assert [sorted(get_number(item.image) for item in items.items) for items in data.sets] == [[0, 1, 2], []]
    samples = ClipDataset(data.sets, [], ClipRecipe.model_construct(), [])
    assert len(samples) == 3


def test_federated_and_sparse_labels_merge_with_exhaustive_ones(sets, tmp_path, capsys):
    def write_labels(name, annotations, classes, numbers=(0,), image=(), **keys):
        images = [{"id": n, "file_name": f"small/{make_file_name(n)}", **dict(image)} for n in numbers]
        categories = [{"id": key, "name": text} for key, text in enumerate(classes)]
        annotations = [{"image_id": n, **each} for n in numbers for each in annotations]
        content = {"images": images, "annotations": annotations, "categories": categories, **keys}
        return write_json_lines(tmp_path / name, [content])

    federated = write_labels(
        "lvis.json",
        [{"category_id": 0, "bbox": DOG, "segmentation": [TRIANGLE]}, {"category_id": 1, "bbox": CAT}],
        ["DOG", "bowl", "kite", "unchecked"],
        image={"neg_category_ids": [2], "not_exhaustive_category_ids": [0, 1]},
    )
    ear = {"category_id": 0, "bbox": [8, 8, 4, 4], "relations": [["of", "dog"], ["on", 7]], "score": 0.5}
    sparse = write_labels("parts.json", [ear], ["ear"], numbers=(0, 1), exhaustive=False)
    exhaustive = write_coco(
        tmp_path / "one", LARGE, [{"category_id": 0, "bbox": [16, 16, 48, 32]}], ["dog", "bus"], [0]
    )
    [[record], [], []] = build_training_data([exhaustive, federated, sparse]).sets
    assert (record.size, record.categories) == (LARGE, ("dog", "bus", "bowl", "kite"))
    assert (record.negative_categories, record.not_exhaustive_categories) == (("bus", "kite"), {"bowl"})
    assert [(each.category, bool(each.target.mask)) for each in record.objects] == [("dog", True), ("bowl", False)]
    [region] = record.regions
    assert (region.target.box, region.relations, region.score) == ((16, 16, 24, 24), (("of", "dog"),), 0.5)
    queries = {query.text: (query.is_exhaustive, query.style) for query in build_class_queries(record)}
    assert queries == {name: (name != "bowl", "literal") for name in record.categories}
    assert "Skipped 1 images" in capsys.readouterr().err
