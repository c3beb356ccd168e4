"""Runs the `sh` and `python` blocks of every documentation page unchanged, with tiny models on generated data."""

import json
import os
import pickle
import random
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
from contextlib import ExitStack, nullcontext
from pathlib import Path

import numpy as np
import pytest
import tiny_recipes
import torch
from PIL import Image
from safetensors.torch import load_file

import deixis
from deixis.commands import demo
from deixis_demo import server
from deixis_grounding.data.synthetic import SHAPES, draw_scene

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^```(sh|python)\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
# test_packaging.py covers installation. Launchers are dropped from a command, and test_ranks.py covers them.
SETUP_COMMANDS = ("pip ", "make ", "source ", "python3.14 -m venv ")


def write_refcoco(directory, coco):
    directory.mkdir()
    (directory / "instances.json").write_text(json.dumps(coco))
    splits = {0: "val", 1: "testA"}
    refs = [
        {"ann_id": a["id"], "image_id": a["image_id"], "split": splits.get(a["image_id"], "train")}
        | {"sentences": [{"sent": coco["categories"][a["category_id"]]["name"]}]}
        for a in coco["annotations"]
    ]
    (directory / "refs(unc).p").write_bytes(pickle.dumps(refs))


def write_yolo(directory):
    """Write a YOLO dataset whose images are not in the training set of the tiny deixis-base."""
    for index, split in enumerate(["train"] * 20 + ["val"] * 4):
        for kind in ("images", "labels"):
            (directory / kind / split).mkdir(parents=True, exist_ok=True)
        image, labels = draw_scene(random.Random(index))
        image.save(directory / f"images/{split}/{index}.png")
        boxes = np.array([label["bbox"] for label in labels]) / (image.size * 2)
        boxes[:, :2] += boxes[:, 2:] / 2
        rows = np.column_stack([[label["category_id"] for label in labels], boxes])
        np.savetxt(directory / f"labels/{split}/{index}.txt", rows, "%g")
    (directory / "data.yaml").write_text(json.dumps({"train": "images/train", "val": "images/val", "names": SHAPES}))


@pytest.fixture(scope="module")
def workspace(scenes, captions, tmp_path_factory):
    """A directory with every input file that the pages refer to."""
    root, coco = tmp_path_factory.mktemp("manual"), json.loads((scenes / "train.json").read_text())
    images, rows = sorted((scenes / "train").iterdir()), list(map(json.loads, captions.read_text().splitlines()))
    for directory in ("photos", "coco/train", "data/train2014/train", "data/large"):
        shutil.copytree(scenes / "train", root / directory)
    for index, directory in enumerate(("train/circle", "train/square", "val/circle", "val/square")):
        (root / "imagenet" / directory).mkdir(parents=True)
        shutil.copy(images[index], root / "imagenet" / directory)
    (root / "data/web").mkdir()
    with tarfile.open(root / "data/web/0.tar", "w") as shard:
        for image in [*images, *(scenes / "test").iterdir()]:
            shard.add(image, f"{image.parent.name}{image.name}")
    for name in ("refcoco", "refcoco+", "refcocog"):
        write_refcoco(root / "data" / name, coco)
    write_yolo(root / "my-labels")
    Image.open(images[0]).save(root / "street.jpg")
    frames = [Image.open(path).resize((64, 64)) for path in images[:3]]
    frames[0].save(root / "clip.mp4", "GIF", save_all=True, append_images=frames[1:])
    np.save(root / "embeddings.npy", np.random.default_rng(0).normal(size=(60, 8)))
    caption_annotations = [{"image_id": index, "caption": row["text"]} for index, row in enumerate(rows)]
    # Exclude RefCOCO's two evaluation images from training, because `eval` skips training images.
    training_part = {
        "images": coco["images"][2:],
        "annotations": [a for a in coco["annotations"] if a["image_id"] >= 2],
    }
    texts = {
        "coco/instances_train.json": json.dumps(coco | training_part),
        "coco/captions_train.json": json.dumps({"images": coco["images"], "annotations": caption_annotations}),
        "more.jsonl": (scenes / "test.jsonl").read_text().replace('"test/', f'"{scenes}/test/').replace("split", "s"),
        "captions.csv": "filepath,title\n" + "".join(f"{row['image']},{row['text']}\n" for row in rows),
        "parallel.csv": "title,translation\n" + "".join(f"{row['text']},{row['text'][::-1]}\n" for row in rows),
    }
    for name, text in texts.items():
        (root / name).write_text(text)
    return root


@pytest.fixture(scope="module")
def shared_runs(workspace, pretrained, bundled_models, tmp_path_factory):
    """Runs that one page trains and other pages use."""
    directory = tmp_path_factory.mktemp("shared-runs")
    with pytest.MonkeyPatch.context() as patch:
        tiny_recipes.shrink_recipes(patch, pretrained, bundled_models)
        deixis.train("pipeline/laptop", workspace / "coco/instances_train.json", out=directory / "coco")
        deixis.train("grounding/finetune", workspace / "my-labels", out=directory / "mine")
    return directory


@pytest.fixture
def demo_urls(monkeypatch):
    """Makes `deixis demo` return at once, and keeps its server running until the test ends."""
    urls, serve_demo = [], server.serve_demo

    def start_demo(*arguments, **options):
        urls.append(servers.enter_context(serve_demo(*arguments, **options)))
        return nullcontext(urls[-1])

    monkeypatch.setattr(server, "serve_demo", start_demo)
    monkeypatch.setattr(demo, "_wait_until_interrupted", lambda url: None)
    with ExitStack() as servers:
        yield urls


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name)
def test_examples_run(page, workspace, shared_runs, small_recipes, demo_urls, command, monkeypatch, tmp_path, request):
    monkeypatch.chdir(shutil.copytree(workspace, tmp_path / "workspace"))
    namespace, blocks = {}, BLOCK.findall(page.read_text())
    if "amoe-0.3B.pt" in page.read_text():
        weights = load_file(request.getfixturevalue("shared") / "siglino-format/tiny-moe.safetensors")
        torch.save(weights, "amoe-0.3B.pt")
    for run in shared_runs.iterdir():
        if not any(re.search(rf"out[ =]\"?runs/{run.name}(?![\w-])", code) for _, code in blocks):
            shutil.copytree(run, Path("runs", run.name))
    for language, code in blocks:
        if language == "python":
            exec(code.replace("http://127.0.0.1:7860", "".join(demo_urls[-1:])), namespace)
            continue
        for line in code.replace("\\\n", "").splitlines():
            if (words := shlex.split(line, comments=True)) and not line.startswith(SETUP_COMMANDS):
                assert command(*words[words.index("deixis") + 1 :])[0] == 0, line


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_resolve(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def test_recipe_keys_page_is_up_to_date():
    options = {"env": os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}, "encoding": "utf-8"}
    generated = subprocess.check_output([sys.executable, ROOT / "docs/recipe_keys.py"], **options)
    assert generated == (ROOT / "docs/recipe-keys.md").read_text(), "Run `make docs`."
