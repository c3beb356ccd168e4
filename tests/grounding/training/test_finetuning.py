"""Fine-tuning learns the new labels and keeps every other answer."""

import html
import json

import numpy as np
import pytest
import tiny
from PIL import Image, ImageDraw

import deixis
from deixis.datasets import RunData
from deixis.recipes import load_recipe
from deixis_core.training.best_checkpoint import BestCheckpointTracker
from deixis_grounding.training.head_sets import prepare_base_head_set, set_threshold
from deixis_grounding.training.replay import add_replay_labels
from deixis_grounding.training.transforms import View

# The class names are words that the tiny tokenizer knows.
COLORS = {"white": (255, 255, 255), "purple": (130, 20, 170)}
QUICK = {
    "train": {"steps": 3, "tokens": 64, "lr": 0.01, "keep_best": False},
    "resolution": {"max_pixels": 64**2, "square": True},
}
THOROUGH = QUICK | {"train": {"steps": 60, "min_steps": 60, "tokens": 128, "lr": 0.01}, "validation_images": 0}


def write_dataset(directory, names, image_count, split="train"):
    """Write a YOLO set in which each image has one colored square of each class, side by side."""
    rng = np.random.default_rng([image_count, *map(ord, names[0])])
    for kind in ("images", "labels"):
        (directory / kind).mkdir(parents=True)
    (directory / "data.yaml").write_text(json.dumps({split: "images", "names": names}))
    for index in range(image_count):
        image, rows = Image.fromarray(rng.integers(70, 130, (64, 64), np.uint8)).convert("RGB"), []
        for label, (name, half) in enumerate(zip(names, rng.permutation(2))):
            x, y = 32 * half + rng.integers(0, 8), rng.integers(0, 40)
            ImageDraw.Draw(image).rectangle((x, y, x + 23, y + 23), fill=COLORS[name])
            rows.append(f"{label} {(x + 12) / 64} {(y + 12) / 64} 0.375 0.375\n")
        image.save(directory / f"images/{index}.png")
        (directory / f"labels/{index}.txt").write_text("".join(rows))
    return directory


def finetune_model(init, data, out, overrides=QUICK):
    return deixis.train("grounding/finetune", data, out=out, overrides=overrides | {"init": str(init)})


def summarize_answers(model, image, texts):
    predictions = deixis.load(model, "cpu").predict(image, texts, top=1, threshold=0)
    return np.array([[*each.instances[0].box, each.instances[0].score] for each in predictions])


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("finetuning")
    sets = {name: write_dataset(root / name, [name], 24) for name in COLORS}
    return sets | {"test": write_dataset(root / "test", list(COLORS), 8, "val")}


@pytest.fixture(scope="module")
def first_run(regions_run, data, tmp_path_factory):
    return finetune_model(regions_run, data["white"], tmp_path_factory.mktemp("first") / "run", THOROUGH)


def measure_ap50(model, data):
    return deixis.evaluate(model, data)["val"]["ap50"]


def test_finetuning_raises_ap_on_held_out_images(regions_run, first_run, tmp_path):
    held_out = write_dataset(tmp_path / "data", ["white"], 8, "val")
    assert measure_ap50(first_run, held_out) > max(90, 20 + measure_ap50(regions_run, held_out))


@pytest.mark.parametrize("together", [False, True], ids=["in turn", "together"])
def test_each_name_matches_only_its_own_object(regions_run, first_run, data, tmp_path, together):
    init, sets = (regions_run, [data["white"], data["purple"]]) if together else (first_run, data["purple"])
    # One head set needs longer to tell the random text embeddings apart.
    run = finetune_model(
        init, sets, tmp_path / "run", THOROUGH | {"train.steps": 130, "train.min_steps": 130} if together else THOROUGH
    )
    assert measure_ap50(run, data["test"]) > 95
    if not together:
        image = data["white"] / "images/0.png"
        np.testing.assert_array_equal(*(summarize_answers(model, image, ["white"]) for model in (first_run, run)))


@pytest.mark.parametrize("change", [{}, {"tune_encoder": True}, {"lora.rank": 2, "specialist": True}], ids=str)
def test_finetuned_head_set_changes_no_other_answer(first_run, data, tmp_path, change):
    run = finetune_model(first_run, data["purple"], tmp_path / "run", QUICK | change)
    texts, image = ["the left person", "white", "Purples"], data["white"] / "images/0.png"
    before, after = (summarize_answers(model, image, texts) for model in (first_run, run))
    np.testing.assert_array_equal(before[:2], after[:2])
    assert before[2, 4] != pytest.approx(after[2, 4], rel=0.01)
    assert deixis.load(run).config.finetuned_head_sets["finetuned-2"].has_own_blocks == bool(change)


@pytest.mark.parametrize("change", [{}, {"lora.rank": 2}], ids=str)
def test_training_on_other_sentences_keeps_a_finetuned_class(first_run, data, tmp_path, change):
    image = data["purple"] / "images/0.png"
    rows = [{"image": str(image), "text": "the left person", "boxes": [[2, 3, 20, 15]]}]
    run = finetune_model(
        first_run, tiny.write_json_lines(tmp_path / "rows.jsonl", rows), tmp_path / "run", QUICK | change
    )
    before, after = (summarize_answers(model, image, ["white", "the left person"]) for model in (first_run, run))
    np.testing.assert_array_equal(before[0], after[0])
    assert before[1, 4] != pytest.approx(after[1, 4], rel=0.01)


def test_more_data_of_the_same_class_continues_its_head_set(first_run, data, tmp_path):
    overrides = QUICK | {"train.lr": 1e-6, "resolution": {"max_pixels": 80**2, "square": True}}
    before, after = (
        deixis.load(x).config
        for x in (first_run, finetune_model(first_run, data["white"], tmp_path / "run", overrides))
    )
    ((name, settings),) = after.finetuned_head_sets.items()
    assert (name, settings.resolution.max_pixels, after.resolution) == ("finetuned-1", 80**2, before.resolution)
    assert settings.head.training_candidates == round(before.head.training_candidates * 80 / 64)


def test_one_threshold_serves_all_head_sets_and_survives_promotion(first_run, data):
    grounder, image = deixis.load(first_run, "cpu"), data["white"] / "images/0.png"

    def get_scores():
        return [each.instances[0].score for each in grounder.predict(image, ["white", "square"], threshold=0)]

    set_threshold(grounder.model, "base", 0.3)
    set_threshold(grounder.model, "finetuned-1", 0.3)
    white, square = get_scores()
    set_threshold(grounder.model, "finetuned-1", white)
    assert [grounder.config.threshold, *get_scores()] == pytest.approx([0.3, 0.3, square], abs=1e-4)
    prepare_base_head_set(grounder.model, ["white"], None, None)
    assert not grounder.config.finetuned_head_sets
    assert [grounder.config.threshold, get_scores()[0]] == pytest.approx([white, white], abs=1e-4)


def test_replay_adds_classes_that_the_model_rejects(recipes, run, scenes, tmp_path):
    row = {"image": str(scenes / "test/00000.png"), "text": "the red circle", "boxes": [[2, 3, 20, 15]]}
    recipe = load_recipe(recipes["grounder"], {"init": str(run)})
    data = RunData([tiny.write_json_lines(tmp_path / "rows.jsonl", [row])], None, []).build_grounding_data(recipe)
    grounder = deixis.load(run, "cpu")
    for threshold, expected_count in ((1, 2), (0, 0)):
        set_threshold(grounder.model, "base", threshold)
        ((record,),) = add_replay_labels(data, grounder, 1).sets
        absent = {each.text for each in record.expressions if not each.targets}
        assert len(absent) == expected_count
        assert absent <= {"square", "triangle", "cross"}


def test_class_that_training_makes_worse_keeps_its_initial_answers(first_run, data, tmp_path, capsys, monkeypatch):
    start = deixis.load(first_run, "cpu")
    prepare_base_head_set(start.model, ["white"], None, None)
    start.save_pretrained(tmp_path / "start")
    # Training on flipped labels damages the head, while the validation labels stay correct.
    normalize_boxes = View.normalize_boxes
    monkeypatch.setattr(View, "normalize_boxes", lambda *arguments: 1 - normalize_boxes(*arguments)[:, [2, 3, 0, 1]])
    monkeypatch.setattr(BestCheckpointTracker, "restore_weights", lambda *_: False)
    overrides = QUICK | {"train": {"steps": 12, "tokens": 128, "lr": 0.1, "warmup": 0}}
    run = finetune_model(
        tmp_path / "start", write_dataset(tmp_path / "data", ["white"], 60), tmp_path / "run", overrides
    )
    assert "lowered the AP of ['white']" in capsys.readouterr().err
    image = data["white"] / "images/0.png"
    np.testing.assert_array_equal(*(summarize_answers(model, image, ["white"]) for model in (tmp_path / "start", run)))


def test_reported_threshold_is_the_one_that_the_model_uses(regions_run, tmp_path):
    data = [write_dataset(tmp_path / name, [name], 60) for name in COLORS] + [
        write_dataset(tmp_path / "both", [*COLORS], 60)
    ]
    run = finetune_model(
        regions_run, data, tmp_path / "run", QUICK | {"train": {"steps": 20, "tokens": 128, "lr": 0.01}}
    )
    config = deixis.load(run).config
    assert config.card.scores["threshold"] == config.threshold == deixis.load(regions_run).config.threshold
    assert "->" in html.unescape((run / "report.html").read_text())
