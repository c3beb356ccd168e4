import json

import pytest
from tiny_recipes import write_two_grounder_recipe

import deixis
from deixis.datasets import RunData
from deixis.image_captions import contains_captions
from deixis.recipes import load_recipe
from deixis_core.errors import UserError
from deixis_grounding.training.task import GroundingTask


@pytest.fixture
def rows(scenes):
    """A caption for each annotation."""
    labels = json.loads((scenes / "train.json").read_text())
    names = {image["id"]: image["file_name"] for image in labels["images"]}
    classes = {category["id"]: category["name"] for category in labels["categories"]}
    return [(names[a["image_id"]], f"A splendid {classes[a['category_id']]}.") for a in labels["annotations"]]


def write_csv(path, rows, header="filepath,title", encoding="utf-8", newline="\n"):
    path.write_text("\n".join([header, *map(",".join, rows)]), encoding, newline=newline)
    return path


def build_data(scenes, recipes, *captions):
    return RunData([scenes / "train.json"], None, [], captions=captions).build_grounding_data(
        load_recipe(recipes["grounder"])
    )


def test_every_grounding_stage_trains_on_caption_phrases(small_recipes, scenes, rows, tmp_path, monkeypatch):
    initial_models, count_loss_units = set(), GroundingTask.count_loss_units

    def record_batch(task, batch):
        if any(text.startswith("a splendid") for sample in batch for text in sample.texts):
            initial_models.add(task.recipe.init)
        return count_loss_units(task, batch)

    monkeypatch.setattr(GroundingTask, "count_loss_units", record_batch)
    output_directory = tmp_path / "run"
    deixis.train(
        write_two_grounder_recipe(tmp_path),
        [write_csv(tmp_path / "captions.csv", rows), scenes / "train.json"],
        out=output_directory,
    )
    assert initial_models == {None, str(output_directory / "first_grounder/model")}
    assert "captions.csv" in deixis.load(output_directory).config.card.data


def test_captions_are_part_of_the_data_digest(scenes, recipes, rows, tmp_path):
    clean = build_data(scenes, recipes, write_csv(tmp_path / "a.csv", rows))
    saved = build_data(
        scenes, recipes, write_csv(tmp_path / "b.CSV", [*rows, ()], encoding="utf-8-sig", newline="\r\n")
    )
    fewer = build_data(scenes, recipes, write_csv(tmp_path / "c.csv", rows[::7]))
    assert clean.compute_digest() == saved.compute_digest()
    assert len({clean.compute_digest(), fewer.compute_digest(), build_data(scenes, recipes).compute_digest()}) == 3


def test_image_with_a_held_out_caption_is_not_trained_on(scenes, recipes, rows, tmp_path):
    held_out_name = rows[0][0]
    with_splits = [(*row, "val" if row[0] == held_out_name else "train") for row in rows]
    data = build_data(scenes, recipes, write_csv(tmp_path / "a.csv", with_splits, "filepath,title,split"))
    names = {record.name for record in [*data.sets[0], *data.validation]}
    assert {name for name, _ in rows} - names == {held_out_name}


def test_captions_of_other_images_are_refused(scenes, recipes, tmp_path):
    with pytest.raises(UserError, match="no caption of a training image"):
        build_data(scenes, recipes, write_csv(tmp_path / "a.csv", [("elsewhere.jpg", "A cross.")]))


def test_sentences_with_boxes_are_not_read_as_captions(tmp_path):
    (refs := tmp_path / "grefs(unc).json").write_text('[{"ann_id": [1], "sentences": [{"sent": "a"}]}]')
    (misspelt := tmp_path / "a.jsonl").write_text('{"image": "a.jpg", "text": "a", "box": [[1, 1, 2, 2]]}')
    assert not contains_captions(refs)
    assert not contains_captions(misspelt)
