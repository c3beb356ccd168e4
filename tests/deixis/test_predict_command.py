import json
import shutil
import subprocess
import sys

import huggingface_hub
import pytest

import deixis
from deixis_grounding.inference.grounder import Grounder
from deixis_grounding.inference.prompts import split_prompts


@pytest.fixture
def images(scenes, tmp_path):
    return shutil.copytree(scenes / "test", tmp_path / "images")


def test_load_opens_deixis_base_by_default(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    deixis.load(run / "student").save_pretrained("deixis-base")
    assert deixis.load().KIND == "student"


def test_model_and_card_round_trip_through_the_hub(run, scenes, tmp_path, monkeypatch):
    class Hub:
        def create_repo(self, repo_id, private, exist_ok):
            assert private
            return type("Created", (), {"repo_id": repo_id})

        def upload_folder(self, repo_id, folder_path, **_):
            shutil.copytree(folder_path, tmp_path / repo_id)

    monkeypatch.setattr(huggingface_hub, "HfApi", Hub)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda name, **_: tmp_path / name)
    deixis.load(run).push_to_hub("someone/shapes")
    predictions = [
        model.predict(scenes / "test/00001.png", "cross", threshold=0)
        for model in (deixis.load(run), Grounder.from_pretrained("someone/shapes"))
    ]
    assert str(predictions[0]) == str(predictions[1])
    assert predictions[0]._repr_png_().startswith(b"\x89PNG")
    card = (tmp_path / "someone/shapes/README.md").read_text()
    assert all(phrase in card for phrase in ("dinov2-registers", "train.json", "acc50"))
    assert str(run.parent.parent) not in card + (tmp_path / "someone/shapes/config.json").read_text()


@pytest.mark.parametrize("prompt", ["cat . hot dog .", "cat . hot dog", " cat. hot dog. ", "cat.hot dog."])
def test_period_separated_list_is_split(prompt):
    assert split_prompts([prompt, "bus ."]) == ["cat", "hot dog", "bus"]


def test_other_periods_are_kept():
    texts = ["St. Bernard.", "a 2.5 m pole.", "the U.S. flag", "no. 7", "amazon.com box", "the man.", "...", " . "]
    texts.append("The man on the far left. He wears red.")
    assert split_prompts(texts) == texts


@pytest.mark.parametrize("name", ["answer.png", "answer.JPG", "answer.webp"])
def test_predict_overwrites_only_its_own_output(run, images, command, name):
    arguments = ("predict", run, images / "00001.png", "circle . cross .", "--json", "--save")
    for _ in range(2):
        code, output = command(*arguments, images / name)
        assert (code, [json.loads(line)["text"] for line in output.splitlines()]) == (0, ["circle", "cross"])
    before = (images / "00002.png").read_bytes()
    assert "would write over" in command(*arguments, images / "00002.png")[0]
    assert (images / "00002.png").read_bytes() == before


def test_predict_imports_no_unused_library(run, scenes):
    command = [sys.executable, "-X", "importtime", "-m", "deixis", "predict", run, scenes / "test/00001.png", "cross"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "torch" in imported
    unused = {"accelerate", "gradio", "open_clip", "pyarrow", "timm", "torch._dynamo", "torchvision", "transformers"}
    assert not imported & unused
