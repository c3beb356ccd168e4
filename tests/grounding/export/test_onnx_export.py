import json
import os
import shutil
import subprocess
import sys

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import tiny
from PIL import Image
from tiny_grounder import STORED, assert_same_prediction, build_region_model

import deixis
from deixis.exports import export_model
from deixis_grounding.export import onnx_ops, quantization
from deixis_grounding.export.onnx_predictor import get_graph_suffixes
from deixis_grounding.export.tracing import GraphTracer

TEXTS = ["left square", "The Circles", "cross", "a blue triangle " * 30, "é 狗"]
IMAGES = tiny.make_images([(40, 90), (200, 70)], 1)


@pytest.fixture(scope="module")
def directories(tmp_path_factory):
    """A model with windows and a fine-tuned head set, and its export. Exporting is slow, so all tests share it."""
    root, head = tmp_path_factory.mktemp("onnx"), {"layers": 2, "refiners": ["samples"], "neck_blocks": 0}
    build_region_model([{"classes": ["circle"]}], window=3, **head).save_pretrained(root / "model")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(onnx_ops, "_MIN_PER_HEAD_LENGTH", 1)
        export_model(root / "model", root / "export", 96, "float32")
    return root / "model", root / "export"


@pytest.fixture(scope="module")
def grounders(directories):
    return [deixis.load(directory, "cpu") for directory in directories]


@pytest.fixture
def image_path(tmp_path):
    Image.fromarray(IMAGES[0]).save(tmp_path / "image.png")
    return tmp_path / "image.png"


def run_python(*arguments):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True, check=True)


@pytest.mark.parametrize(
    ("texts", "options"),
    [
        (TEXTS, {}),
        (["a"], {"top": 1}),
        ([f"square {'left ' * (n % 7)}{n}" for n in range(40)], {"top": 2}),
        (TEXTS[:2], {"tiles": 2}),
    ],
)
def test_export_predicts_as_its_model_does(grounders, texts, options):
    expected, actual = (each.predict(IMAGES, texts, threshold=0, resolution=96, **options) for each in grounders)
    for pair in zip(actual[0] + actual[1], expected[0] + expected[1], strict=True):
        assert_same_prediction(*pair)


def test_export_of_release_0_3_0_predicts_as_its_model_does():
    model, export = (deixis.load(STORED / name, "cpu") for name in ("format-2/grounder", "export-2"))
    for pair in zip(*(each.predict(IMAGES[0], ["red circle", "cross"], threshold=0) for each in (export, model))):
        assert_same_prediction(*pair)


def test_commands_accept_an_export(directories, image_path, command, tmp_path):
    row = {"image": image_path.name, "text": "red circle", "boxes": [[2, 3, 60, 35]]}
    data = tiny.write_json_lines(tmp_path / "test.jsonl", [row])
    expected, actual = (
        json.loads(command("eval", each, "--data", data, "--json", "--resolution", 96, "--out", tmp_path / out)[1])
        for each, out in zip(directories, "ab")
    )
    assert actual["test"]["acc50"] == expected["test"]["acc50"]
    (tmp_path / "images").mkdir()
    shutil.copy(image_path, tmp_path / "images")
    options = "--threshold", 0, "--top", 2, "--out", tmp_path / "labels.json"
    command("label", directories[1], tmp_path / "images", "circle", *options)
    assert len(json.loads((tmp_path / "labels.json").read_text())["annotations"]) == 2
    assert "not found" in command("predict", directories[1], image_path, "circle", "--threshold", 1)[1]


def test_loading_imports_no_torch_and_runs_no_code_from_the_directory(directories, image_path, tmp_path):
    copy = shutil.copytree(directories[1], tmp_path / "export")
    (copy / "example.py").write_text("raise SystemExit(1)")
    program = (
        "import sys, deixis; sys.modules['torch'] = None;"
        "print(len(deixis.load(sys.argv[1]).predict(sys.argv[2], 'cross', 2, 0, tiles=2).to_json('')['instances']))"
    )
    assert run_python("-c", program, copy, image_path).stdout == "2\n"


def test_graphs_are_standard_and_contain_no_path(directories):
    paths = list(directories[1].glob("*.onnx"))
    assert len(paths) == 7
    for path in paths:
        onnx.checker.check_model(path)
        assert {node.domain for node in onnx.load(path).graph.node} == {""}
        assert b".py" not in path.read_bytes()


def test_invalid_use_gets_a_message(directories, image_path, command, tmp_path):
    (model, export), out = directories, tmp_path / "out"
    assert "export with --resolution 64" in command("predict", export, image_path, "a", "--resolution", 64)[0]
    assert "voting head" in command("export", STORED / "format-1/grounder", "--out", out)[0]
    assert "Only a grounder or a CLIP" in command("export", STORED / "format-1/student", "--out", out)[0]
    assert "is an export" in command("export", export, "--out", out)[0]
    assert "not empty" in command("export", model, "--out", export)[0]
    assert not out.exists()
    for damaged in ("image.onnx.data", "query.onnx", "tokenizer.json"):
        copy = shutil.copytree(export, tmp_path / damaged)
        (copy / damaged).write_text("{")
        assert "Copy " in command("predict", copy, image_path, "a")[0]


def test_int8_graphs_stay_close_to_float32(directories, grounders, tmp_path, monkeypatch):
    monkeypatch.setattr(quantization, "MIN_MATRIX_ELEMENTS", 256)
    copy = shutil.copytree(directories[1], tmp_path / "export", ignore=shutil.ignore_patterns("checksums.json"))
    for name in ("image.onnx", "text.onnx"):
        quantization.quantize_graph(graph := ir.load(directories[1] / name))
        ir.save(graph, copy / name, external_data=f"{name}.data")
    expected, actual = (each.predict(IMAGES[0], TEXTS, 1, 0) for each in (grounders[1], deixis.load(copy)))
    errors = [abs(a.scores[0] - b.scores[0]) for a, b in zip(expected, actual)]
    # A logit is 100 times a cosine, which in 16 dimensions can move far for a single text.
    assert 0 < min(errors) <= np.median(errors) < 0.03


def check_example(export, image_path, texts, expected):
    result = run_python("-X", "importtime", export / "example.py", image_path, *texts, "--threshold", "0")
    assert not {"torch", "deixis"} & set(result.stderr.split())
    best = {line["text"]: line for line in reversed([json.loads(line) for line in result.stdout.splitlines()])}
    for prediction in expected:
        assert best[prediction.text]["score"] == pytest.approx(prediction.scores[0], rel=1e-3)
        assert best[prediction.text]["box"] == pytest.approx(prediction.boxes[0], abs=0.02)
        assert best[prediction.text]["mask_area"] == pytest.approx(prediction.masks[0].sum(), abs=3)


def test_example_script_agrees_without_deixis(directories, grounders, image_path):
    check_example(directories[1], image_path, TEXTS[:3], grounders[1].predict(image_path, TEXTS[:3], 1, 0))


def test_style_input_is_optional_and_defaults_to_referring(directories, grounders):
    arrays = grounders[1].look(IMAGES[0]).batches[0].encoded["base"]
    texts = [grounders[1]._backend._encode_text(text) for text in ("cross", "red square")]
    arrays |= {name: np.concatenate([text[name] for text in texts]) for name in texts[0]}
    session = onnxruntime.InferenceSession(directories[1] / "query.onnx")
    (logits,) = session.run(["logits"], {each.name: arrays[each.name] for each in session.get_inputs()})
    expected = grounders[1].predict(IMAGES[0], deixis.Query("red square", "referring"), 1, 0)
    assert 1 / (1 + np.exp(-logits[1].max())) == pytest.approx(expected.scores[0], rel=1e-4)


def test_fixed_classes_need_no_text_encoder_and_only_their_head_sets(
    directories, grounders, command, image_path, tmp_path, monkeypatch
):
    def load_traced_graphs(tracer):
        names = ["image", *(graph + suffix for graph in ("query", "masks") for suffix in tracer._suffixes.values())]
        return ((name, ir.load(directories[1] / f"{name}.onnx")) for name in names)

    monkeypatch.setattr(GraphTracer, "trace_graphs", load_traced_graphs)
    export, names = tmp_path / "export", ["circle", "Circles"]
    assert not command("export", directories[0], "--out", export, "--resolution", 96, "--classes", ", ".join(names))[0]
    assert {path.stem for path in export.glob("*.onnx")} == {
        "image",
        "query-specialist",
        "masks-specialist",
        "saturates",
    }
    assert not (export / "tokenizer.json").exists()
    expected = grounders[0].predict(image_path, names, threshold=0, resolution=96)
    for pair in zip(deixis.load(export).predict(image_path, names, threshold=0), expected, strict=True):
        assert_same_prediction(*pair)
    check_example(export, image_path, [], expected)
    assert "no text encoder" in command("predict", export, image_path, "cross")[0]


def test_further_head_sets_get_numbered_graphs():
    config = build_region_model([{"classes": [name]} for name in "abc"]).config
    assert list(get_graph_suffixes(config).values()) == ["", "-specialist", "-specialist-2", "-specialist-3"]
