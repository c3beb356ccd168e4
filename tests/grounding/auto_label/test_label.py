import json
import shutil

import pytest
from pycocotools.coco import COCO

import deixis
from deixis_grounding.auto_label import runner

TEXTS = ("red circle", "cross")


@pytest.fixture
def images(scenes, tmp_path):
    directory = shutil.copytree(scenes / "test", tmp_path / "far/away/photos")
    (directory / "sub").mkdir()
    (directory / "00000.png").rename(directory / "sub/FIRST.PNG")
    (directory / "broken.jpg").write_text("not an image")
    return directory


def test_pycocotools_and_train_read_the_output(run, recipes, images, command, tmp_path):
    out = tmp_path / "a/b/labels.json"
    assert command("label", run, images, *TEXTS, "--top", 2, "--threshold", 0, "--no-compete", "--out", out)[0] == 0
    labels = COCO(out)
    assert (len(labels.imgs), [category["name"] for category in labels.cats.values()]) == (6, list(TEXTS))
    image = next(image for image in labels.imgs.values() if image["file_name"] == "sub/FIRST.PNG")
    label = labels.loadAnns(labels.getAnnIds(image["id"], catIds=2))[0]
    best = deixis.load(run).predict(images / "sub/FIRST.PNG", "cross", threshold=0).instances[0]
    assert label["bbox"] == pytest.approx(
        [*best.box[:2], best.box[2] - best.box[0], best.box[3] - best.box[1]], abs=0.03
    )
    assert (labels.annToMask(label) != best.mask).mean() < 1e-3

    tuned = deixis.train(recipes["grounder"], out, out=tmp_path / "tuned", overrides=[f"init={run}"])
    assert "red circle" in deixis.load(tuned).config.card.classes
    assert "exists already" in command("label", run, images, "cross", "--out", out)[0]
    assert list(out.parent.iterdir()) == [out]


def test_label_resumes_after_an_interruption(run, images, command, tmp_path, monkeypatch):
    arguments, labeled, build_labeled_image = (
        ("label", run, images, *TEXTS, "--threshold", 0, "--out"),
        [],
        runner.build_labeled_image,
    )
    command(*arguments, tmp_path / "whole.json")

    def interrupt_fourth(name, *rest):
        labeled.append(name)
        if len(labeled) == 4:
            raise KeyboardInterrupt
        return build_labeled_image(name, *rest)

    monkeypatch.setattr(runner, "build_labeled_image", interrupt_fourth)
    assert command(*arguments, tmp_path / "cut.json")[0] != 0
    with (tmp_path / ".cut.json.journal").open("a") as log:
        log.write('\n{"name": "00004.png", "wid')
    assert (
        "unfinished job: its texts"
        in command("label", run, images, "x", "--threshold", 0, "--out", tmp_path / "cut.json")[0]
    )
    assert command(*arguments, tmp_path / "cut.json")[0] == 0
    assert len(labeled) == 7
    whole, cut = (json.loads((tmp_path / name).read_text()) for name in ("whole.json", "cut.json"))
    assert whole["images"] == cut["images"]
    assert [a["score"] for a in cut["annotations"]] == pytest.approx(
        [a["score"] for a in whole["annotations"]], abs=2e-4
    )
