"""End-to-end tests of cases that could give a wrong result without an error."""

import io
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pyarrow
import pyarrow.parquet
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from tiny import write_json_lines

import deixis
from deixis_grounding.data.splits import load_dataset
from deixis_grounding.training.dataset import GroundingDataset

BOX = [2, 3, 20, 15]


def make_rows(images, texts=("the red circle",), **keys):
    return [{"image": str(image), "text": text, "boxes": [BOX], **keys} for image in images for text in texts]


def test_eval_skips_training_images_of_the_model_and_its_ancestor(run, recipes, scenes, tmp_path):
    ancestor_images, other_images = sorted((scenes / "train").iterdir())[:3], sorted((scenes / "test").iterdir())
    tuning_data = write_json_lines(tmp_path / "tuning.jsonl", make_rows(other_images[:2]))
    tuned = deixis.train(
        recipes["grounder"], tuning_data, out=tmp_path / "run", overrides=[f"init={run}", "train.steps=1"]
    )
    data = write_json_lines(tmp_path / "scored.jsonl", make_rows([*ancestor_images, *other_images], split="test"))
    scores = deixis.evaluate(tuned, data)["test"]
    assert scores["photos"] == 4
    assert scores["trained_on"] == 5


@pytest.fixture(scope="module")
def tuned_on_sentences(run, recipes, scenes, tmp_path_factory):
    """A grounder with threshold 0.99 after fine-tuning on positive examples only, and its training samples."""
    directory, start, samples = tmp_path_factory.mktemp("sentences"), deixis.load(run, "cpu"), []
    start.model.config = start.config.model_copy(update={"threshold": 0.99})
    start.save_pretrained(directory / "start")
    texts = [f"the {color} circle" for color in ("red", "green", "blue", "yellow", "white")]
    data = write_json_lines(directory / "rows.jsonl", make_rows(sorted((scenes / "train").iterdir()), texts))
    load = GroundingDataset.load

    def record_sample(*arguments):
        samples.append(sample := load(*arguments))
        return sample

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(GroundingDataset, "load", record_sample)
        overrides = {"init": directory / "start", "train.steps": 2}
        return deixis.load(deixis.train(recipes["grounder"], data, out=directory / "run", overrides=overrides)), samples


def test_fine_tuning_without_negatives_keeps_the_threshold(tuned_on_sentences):
    grounder, _ = tuned_on_sentences
    assert grounder.config.threshold == 0.99


def test_fine_tuning_without_negatives_replays_absent_classes(tuned_on_sentences):
    _, samples = tuned_on_sentences
    assert any(
        0 in sample.tensors.targets.queries.get_membership().sum(2)[sample.tensors.targets.queries.is_valid_BQ].tolist()
        for sample in samples
    )


def test_finished_run_is_refused_when_masks_change(run, recipes, tmp_path):
    output_directory = shutil.copytree(run, tmp_path / "run")
    labels = json.loads((output_directory / "scenes/train.json").read_text())
    for label in labels["annotations"]:
        del label["segmentation"]
    (output_directory / "scenes/train.json").write_text(json.dumps(labels))
    with pytest.raises(deixis.UserError, match="other data"):
        deixis.train(recipes["pipeline"], out=output_directory, overrides={"scenes": {"train": 30, "test": 6}})


def test_predict_fails_on_nan_weights(run, scenes, tmp_path, command):
    model = shutil.copytree(run / "grounder/model", tmp_path / "model")
    weights = load_file(model / "model.safetensors")
    damaged = {name: x * torch.nan if x.is_floating_point() else x for name, x in weights.items()}
    save_file(damaged, model / "model.safetensors")
    code, output = command("predict", model, scenes / "test/00000.png", "circle")
    assert output == ""
    assert "not a number" in code


def test_concurrent_readers_all_extract_parquet_images(tmp_path, monkeypatch):
    monkeypatch.setenv("DEIXIS_CACHE", str(tmp_path / "cache"))
    rows, reader_count = [], 4
    for index in range(30):
        Image.new("L", (40, 32), index).save(content := io.BytesIO(), "PNG")
        image = {"file_name": f"{index}.png", "image": {"bytes": content.getvalue()}}
        rows.append(image | {"question_id": str(index), "answer": ["a dog"], "bbox": BOX})
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), data := tmp_path / "train.parquet")
    start = threading.Barrier(reader_count)

    def read_images(_):
        start.wait()
        return [image.path.read_bytes() for image in load_dataset(data, None).records]

    with ThreadPoolExecutor(reader_count) as pool:
        assert (
            list(pool.map(read_images, range(reader_count))) == [[row["image"]["bytes"] for row in rows]] * reader_count
        )
