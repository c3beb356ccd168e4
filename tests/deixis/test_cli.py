import json
import subprocess
import sys

import httpx
import huggingface_hub
import pytest
from huggingface_hub.errors import GatedRepoError, LocalEntryNotFoundError
from PIL import Image

import deixis
from deixis_grounding.data import masks


def snapshot_directory(directory):
    return {path: path.is_file() and path.stat().st_mtime_ns for path in directory.rglob("*")}


def assert_user_error(result, *phrases):
    message, output = result
    assert isinstance(message, str)
    assert output == ""
    assert len(message.splitlines()) == 1
    assert all(phrase in message for phrase in phrases), message


def test_predict_matches_the_python_api(run, scenes, command, tmp_path):
    image = scenes / "test/00001.png"
    options = ["--top", 2, "--threshold", 0, "--json", "--save", tmp_path / "a.png", "--device", "cpu"]
    code, output = command("predict", run, image, "red circle", "cross", *options)
    first, second = map(json.loads, output.splitlines())
    expected = deixis.load(run).predict(image, ["red circle", "cross"], top=2, threshold=0)[0].instances
    assert (code, first["image"], second["text"]) == (0, str(image), "cross")
    assert [tuple(instance["box"]) for instance in first["instances"]] == [instance.box for instance in expected]
    assert (masks.decode_mask(first["instances"][0]["mask"]) == expected[0].mask).all()
    assert Image.open(tmp_path / "a.png").size == Image.open(image).size


def test_user_errors_print_one_line_and_write_nothing(run, recipes, scenes, command, tmp_path):
    (tmp_path / "empty").mkdir()
    out, data, image = ("--out", tmp_path / "out"), ("--data", scenes / "train.json"), scenes / "test/00001.png"
    assert_user_error(
        command("train", recipes["pipeline"], "--data", "missing.json", *out), "missing.json", "Check the path"
    )
    assert_user_error(command("train", recipes["student"], "train.step=1", *data, *out), "train.step.", "train.steps?")
    assert_user_error(command("train", recipes["student"], "--data", tmp_path / "empty", *out), "empty holds no images")
    assert_user_error(command("train", recipes["pipeline"], "--data", tmp_path / "empty", *out), "holds no annotations")
    assert_user_error(command("train", recipes["pipeline"], *out), "--data")
    assert_user_error(command("train", recipes["grounder"], *data, *out), "student=DIRECTORY")
    assert_user_error(
        command("train", recipes["pipeline"], "--data", scenes / "test.jsonl", *out), "only the splits test"
    )
    assert_user_error(
        command("train", recipes["student"], "teachers.dinov2=no/such-model", *data, *out),
        "no/such-model",
        "local directory",
    )
    assert_user_error(command("predict", run, "missing.jpg", "cross"), "missing.jpg")
    assert_user_error(command("predict", tmp_path / "empty", image, "cross"), "no finished model")
    assert_user_error(command("predict", run / "student", image, "cross"), "holds a student")
    assert_user_error(command("predict", run, image, "cross", "--save", image), "would write over")
    assert_user_error(command("eval", run, "--data", scenes / "test.jsonl", "--split", "val"), "no split 'val'", "test")
    assert [path.name for path in tmp_path.iterdir()] == ["empty"]


def test_gated_model_error_explains_login(recipes, scenes, command, tmp_path, monkeypatch):
    def raise_gated_error(name, local_files_only=False, **_):
        if local_files_only:
            raise LocalEntryNotFoundError(name)
        raise GatedRepoError(name, response=httpx.Response(403, request=httpx.Request("GET", "http://localhost")))

    monkeypatch.setattr(huggingface_hub, "snapshot_download", raise_gated_error)
    result = command(
        "train", recipes["student"], "teachers.siglip2=a/b", "--data", scenes / "train", "--out", tmp_path / "out"
    )
    assert_user_error(result, "a/b is gated", "hf auth login")
    assert not (tmp_path / "out").exists()


def test_directory_of_another_run_is_not_modified(run, recipes, scenes, command):
    before, data = snapshot_directory(run), ("--data", scenes / "train.json")
    changed = command("train", recipes["pipeline"], "student.train.lr=0.5", *data, "--out", run, "--resume")
    assert_user_error(changed, "another run", "train.lr is 0.001, not 0.5", "--out")
    assert_user_error(
        command("train", recipes["student"], "--data", scenes / "test", "--out", run / "student"), "other data"
    )
    assert_user_error(command("train", recipes["student"], *data, "--out", run / "grounder"), "of another kind")
    assert_user_error(command("train", recipes["student"], *data, "--out", run), "other files")
    assert_user_error(command("train", recipes["pipeline"], *data, "--out", run / "student"), "another run")
    assert_user_error(command("train", recipes["pipeline"], "scenes.train=5", "--out", run), "other scenes")
    assert snapshot_directory(run) == before


def test_newer_format_version_is_rejected(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"format_version": 99, "kind": "student"}))
    with pytest.raises(deixis.UserError, match=r"format 99.*Upgrade"):
        deixis.load(tmp_path)


def test_version_and_help_import_no_heavy_library():
    code = "import sys, deixis.cli; print(sys.modules.keys() & {'torch', 'numpy', 'transformers'}); deixis.cli.main()"
    output = subprocess.check_output([sys.executable, "-c", code, "--version"], text=True)
    assert output.splitlines() == ["set()", f"deixis {deixis.__version__}"]


def test_public_classes_are_the_types_that_the_api_returns(run, scenes):
    grounder = deixis.load(run, kind="grounder")
    prediction = grounder.predict(scenes / "test/00001.png", "cross", threshold=0)
    assert isinstance(grounder, deixis.Grounder)
    assert isinstance(prediction, deixis.Prediction)
    assert isinstance(prediction.instances[0], deixis.Instance)
    assert all(hasattr(deixis, name) for name in deixis.__all__)


def test_invalid_device_is_a_user_error(run, scenes, command):
    assert_user_error(command("predict", run, scenes / "test/00001.png", "cross", "--device", "gpu9"), "gpu9")
    assert_user_error(command("demo", run, "--device", "cuda:99"), "cuda:99")


def test_control_characters_in_an_error_are_escaped(run, command):
    assert_user_error(command("predict", run, "\x1b[2Jmissing.jpg", "cross"), r"\u001b[2Jmissing.jpg")
