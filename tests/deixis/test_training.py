import json
import shutil
import subprocess
import sys
from collections import defaultdict

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from tiny import REGIONS, write_json_lines
from tiny_recipes import write_two_grounder_recipe

import deixis
from deixis.datasets import RunData
from deixis.recipes import load_recipe
from deixis_core.data.training_record import TrainingImageRecord
from deixis_core.training.trainer import Trainer
from deixis_grounding.training.task import GroundingTask


def read_metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def assert_same_weights(first, second):
    weights = (load_file(run / "model/model.safetensors") for run in (first, second))
    torch.testing.assert_close(*weights, atol=0, rtol=0)


def test_pipeline_writes_its_stages_and_previews(run):
    for stage in ("student", "grounder"):
        assert {p.name for p in (run / stage).iterdir()} == {
            "recipe.yaml",
            "run.json",
            "metrics.jsonl",
            "report.html",
            "checkpoints",
            "model",
        }
        *steps, validation = read_metrics(run / stage)
        assert [line["step"] for line in steps] == [2, 4, 6]
        assert all(line["tokens_per_second"] > 0 and line["loss"] > 0 for line in steps)
        assert any(key.startswith("val/") for key in validation)
    assert Image.open(run / "predictions.png").width > 1000
    assert Image.open(run / "training-samples.jpg").width > 1000
    assert deixis.load(run).config.threshold == read_metrics(run / "grounder")[-1]["val/threshold"]


def test_pipeline_model_records_its_training_images(run):
    record = TrainingImageRecord.from_directory(run / "grounder/model")
    train, test = (list((run / "scenes" / split).iterdir()) for split in ("train", "test"))
    assert all(record.find_matches(train))
    assert not any(record.find_matches(test))


def test_finished_stages_are_skipped_after_a_move(run, recipes, tmp_path, monkeypatch):
    moved = shutil.copytree(run, tmp_path / "moved")
    shutil.rmtree(moved / "grounder")
    trained, train = [], Trainer.train
    monkeypatch.setattr(Trainer, "train", lambda self: (trained.append(self.task.title), train(self)))
    deixis.train(recipes["pipeline"], out=moved, overrides={"scenes": {"train": 30, "test": 6}})
    assert trained == ["Grounding"]
    assert_same_weights(run / "grounder", moved / "grounder")


@pytest.mark.parametrize("stage", ["student", "grounder", "regions", "specialist"])
def test_resumed_run_has_identical_weights(stage, run, regions_run, recipes, tmp_path, monkeypatch):
    tuning = {"init": str(regions_run), "resolution": REGIONS["resolution"], "train.tokens": 160}
    tuning |= {"train.save_every": 2, "train.log_every": 2, "train.validate_every": 4}
    recipe, overrides = {
        "student": (recipes["student"], {}),
        "grounder": (recipes["grounder"], {"student": str(run)}),
        "regions": (recipes["grounder"], REGIONS | {"student": str(run)}),
        "specialist": ("grounding/finetune", tuning),
    }[stage]
    options = {"overrides": overrides | {"train.steps": 12}, "data": run / "scenes/train.json"}
    deixis.train(recipe, out=tmp_path / "uninterrupted", **options)
    step = Trainer._run_step

    def interrupt_at_step_10(self, packs, number):
        if number == 10:
            raise KeyboardInterrupt
        return step(self, packs, number)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "_run_step", interrupt_at_step_10)
        deixis.train(recipe, out=tmp_path / "resumed", **options)
    with pytest.raises(deixis.UserError, match=r"unfinished run\. Add --resume"):
        deixis.train(recipe, out=tmp_path / "resumed", **options)
    deixis.train(recipe, out=tmp_path / "resumed", resume=True, **options)
    assert_same_weights(tmp_path / "uninterrupted", tmp_path / "resumed")
    assert [line.get("loss") for line in read_metrics(tmp_path / "resumed")] == [
        line.get("loss") for line in read_metrics(tmp_path / "uninterrupted")
    ]
    if stage == "specialist":
        assert deixis.load(tmp_path / "resumed").config.finetuned_head_sets


def test_distillation_stages_use_their_own_sources(run, recipes, tmp_path):
    first = {"base": str(recipes["student"]), "sizes": [{"data": [1], "min_pixels": 0, "max_pixels": 48**2}]}
    sizes = [{"data": [1], "min_pixels": 0, "max_pixels": 48**2}, {"data": [2], "min_pixels": 0, "max_pixels": 96**2}]
    overrides = {"first_student": first, "student": {"encoder": None, "sizes": sizes, "train": {"lr": 1e-9}}}
    deixis.train(
        recipes["pipeline"], [run / "scenes/test", run / "scenes/train.json"], out=tmp_path / "out", overrides=overrides
    )
    assert {"val/dinov2/48px/patch_cosine", "val/siglip2/96px/summary_cosine"} < set(
        read_metrics(tmp_path / "out/student")[-1]
    )
    # The second stage fits PHI-S anew, which must not change the heads' outputs.
    features = (
        deixis.load(tmp_path / "out" / stage).embed(run / "scenes/test/00000.png", 0, 48**2)
        for stage in ("first_student", "student")
    )
    torch.testing.assert_close(*(each.patches["siglip2"] for each in features), atol=1e-3, rtol=0)


def test_training_reduces_the_loss(run, recipes, tmp_path):
    overrides = [f"student={run}", "train.steps=150", "train.lr=1e-2", "train.log_every=10", "train.save_every=100"]
    deixis.train(recipes["grounder"], run / "scenes/train.json", out=tmp_path / "out", overrides=overrides)
    losses = [line["loss"] for line in read_metrics(tmp_path / "out") if "loss" in line]
    assert losses[-1] < 0.85 * losses[0]


def test_lora_predictions_survive_reloading_and_merging(run, recipes, tmp_path, monkeypatch):
    image, predictions = run / "scenes/test/00000.png", []

    def predict_best(grounder):
        best = grounder.predict(image, "red circle", top=1, threshold=0).instances[0]
        return [*best.box, best.score, float(best.mask.mean())]

    def stop_before_merging(self):
        predictions.append(predict_best(deixis.Grounder(self.grounder)))
        raise KeyboardInterrupt

    arguments = (str(recipes["grounder"]), str(run / "scenes/train.json"))
    options = {
        "out": str(tmp_path / "out"),
        "overrides": [f"init={run}", "lora.rank=2", "train.lr=1e-2"],
        "resume": True,
    }
    monkeypatch.setattr(GroundingTask, "finalize_model", stop_before_merging)
    with pytest.raises(KeyboardInterrupt):
        deixis.train(*arguments, **options)
    program = f"""
import deixis
from deixis_grounding.training.task import GroundingTask
finalize_model = GroundingTask.finalize_model
def predict_and_finalize(self):
    best = deixis.Grounder(self.grounder).predict({str(image)!r}, "red circle", top=1, threshold=0).instances[0]
    print([*best.box, best.score, float(best.mask.mean())])
    return finalize_model(self)
GroundingTask.finalize_model = predict_and_finalize
deixis.train(*{arguments!r}, **{options!r})
"""
    reloaded = json.loads(subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout)
    assert reloaded == predictions[0]
    assert predict_best(deixis.load(tmp_path / "out")) == pytest.approx(predictions[0], abs=0.011)
    before, after = (
        load_file(directory / "model/model.safetensors") for directory in (run / "grounder", tmp_path / "out")
    )
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert {
        "vlm.encoder.blocks.0.pools.experts.up",
        "head_sets.base.head.out.weight",
        "head_sets.base.mask_head.kernel.weight",
    } <= changed
    assert "vlm.encoder.patch_projection.weight" not in changed


def test_lora_merges_into_a_region_head_model(regions_run, scenes, tmp_path, monkeypatch):
    predictions, finalize_model = [], GroundingTask.finalize_model

    def predict_best(grounder):
        best = grounder.predict(scenes / "test/00000.png", "red circle", top=1, threshold=0).instances[0]
        return [*best.box, 100 * best.score]

    monkeypatch.setattr(
        GroundingTask,
        "finalize_model",
        lambda self: (predictions.append(predict_best(deixis.Grounder(self.grounder))), finalize_model(self))[1],
    )
    train = {"steps": 6, "tokens": 120, "lr": 1e-2, "precision": "fp32", "keep_best": False}
    overrides = {"init": str(regions_run), "lora.rank": 2, "resolution": REGIONS["resolution"], "train": train}
    output_directory = deixis.train("grounding/finetune", scenes / "train.json", out=tmp_path, overrides=overrides)
    assert predict_best(deixis.load(output_directory)) == pytest.approx(predictions[0], abs=0.02)
    assert predict_best(deixis.load(regions_run)) != pytest.approx(predictions[0], abs=0.02)
    before, after = (load_file(directory / "model/model.safetensors") for directory in (regions_run, output_directory))
    assert before.keys() == after.keys()
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert {"vlm.encoder.blocks.1.pools.experts.up", "head_sets.base.head.quality.weight"} <= changed
    assert not [name for name in changed if name.startswith(("vlm.encoder.blocks.0.", "vlm.text.tower."))]


def test_model_trained_without_masks_fills_its_boxes(run, recipes, tmp_path):
    rows = [{"image": str(run / "scenes/train/00000.png"), "text": "thing", "boxes": [[5, 5, 50, 50]]}]
    data = write_json_lines(tmp_path / "boxes.jsonl", rows)
    output_directory = deixis.train(recipes["grounder"], data, out=tmp_path / "out", overrides=[f"student={run}"])
    best = deixis.load(output_directory).predict(rows[0]["image"], "thing", threshold=0).instances[0]
    x1, y1, x2, y2 = map(round, best.box)
    assert best.mask.sum() == (x2 - x1) * (y2 - y1)


def test_resized_copy_of_an_evaluation_image_is_removed(recipes, scenes, tmp_path):
    images = shutil.copytree(scenes / "train", tmp_path / "photos")
    (original := Image.open(scenes / "test/00001.png")).resize([2 * n for n in original.size]).save(images / "a.jpg")
    files = RunData([images], None, [scenes / "test.jsonl"]).open_collection(0)
    assert {files[number].name for number in range(len(files))} == {p.name for p in (scenes / "train").iterdir()}


def test_held_out_images_are_removed_from_every_stage(recipes, tmp_path, capsys):
    names = ["000000000001.png", "000000000002.png", "copy.png", "own.png", "other.png"]
    for shade, name in enumerate(names):
        Image.new("RGB", (32, 32), (shade, 0, 0)).save(tmp_path / name)
    (tmp_path / "eval").mkdir()
    shutil.copy(tmp_path / "copy.png", tmp_path / "eval/renamed.png")

    def write_data(file, splits):
        return write_json_lines(
            tmp_path / file, [{"image": n, "text": "x", "boxes": [[2, 2, 9, 9]], "split": s} for n, s in splits.items()]
        )

    first, second = (
        write_data("a.jsonl", dict.fromkeys(names, "train")),
        write_data("b.jsonl", {names[4]: "train", names[3]: "val"}),
    )
    held_out = write_data("eval/e.jsonl", {"renamed.png": "test", "COCO_train2014_000000000001.jpg": "testA"})
    run_data = RunData([first, second], None, [held_out])
    grounding_data = run_data.build_grounding_data(load_recipe(recipes["grounder"]))
    assert [[record.name for record in records] for records in grounding_data.sets] == [[names[1], names[4]], []]
    assert not grounding_data.validation
    files = run_data.build_image_sources(load_recipe(recipes["student"])).collections[0]
    assert sorted(files[number].name for number in range(len(files))) == [names[1], names[4]]
    assert "removed 3 of 5 images" in (log := capsys.readouterr().err)
    assert f"copy.png matches {tmp_path / 'eval/renamed.png'} (identical bytes)" in log


def test_first_grounder_gets_no_sentences_and_initializes_the_second(small_recipes, scenes, tmp_path, monkeypatch):
    rows = [
        {"image": str(path), "text": "my own words", "boxes": [[4, 4, 40, 40]]} for path in (scenes / "train").iterdir()
    ]
    (tmp_path / "sentences.jsonl").write_text("\n".join(map(json.dumps, rows)))
    texts, count_loss_units = defaultdict(set), GroundingTask.count_loss_units

    def record_batch(task, batch):
        texts[task.recipe.init].update(text for sample in batch for text in sample.texts)
        return count_loss_units(task, batch)

    monkeypatch.setattr(GroundingTask, "count_loss_units", record_batch)
    data, output_directory = [scenes / "train.json", tmp_path / "sentences.jsonl"], tmp_path / "run"
    deixis.train(write_two_grounder_recipe(tmp_path), data, out=output_directory, overrides={"grounder.train.lr": 1e-9})
    assert "my own words" in texts[str(output_directory / "first_grounder/model")] - texts[None]
    first, second = (
        deixis.load(output_directory / stage).model.head_sets.state_dict() for stage in ("first_grounder", "grounder")
    )
    torch.testing.assert_close(first, second, atol=1e-6, rtol=0)
