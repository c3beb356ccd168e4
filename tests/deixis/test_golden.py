"""The released `deixis-base` weights give their recorded predictions. These tests skip until SigLIP2 is downloaded."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import try_to_load_from_cache
from PIL import Image, ImageDraw
from safetensors import safe_open

import deixis
from deixis_core.pretrained.hub import BUNDLED_DIRECTORY
from deixis_core.serialization.migrations import migrate_tensor_names

ROOT = Path(__file__).parents[2]
BASE_MODEL = "google/siglip2-base-patch16-224"
# The weights of 0.3.0 are read from git history, so that the working tree holds one set of weights.
RELEASE_0_3_0 = "919cd85:deixis_core/ready/deixis-base"
QUERIES = ["a red ball", "the blue box on the right", "green triangle", "person"]


def draw_image():
    rows, columns = np.mgrid[:240, :320]
    image = Image.fromarray(np.stack([200 - rows // 4, 190 + columns // 8, 220 - rows // 2], 2).astype(np.uint8))
    canvas = ImageDraw.Draw(image)
    canvas.ellipse((20, 110, 120, 210), fill=(210, 30, 30))
    canvas.rectangle((210, 90, 300, 200), fill=(30, 60, 200))
    canvas.polygon([(160, 20), (115, 100), (205, 100)], fill=(30, 160, 60))
    return np.asarray(image)


def summarize_predictions(grounder):
    """Return the box, score and a 6 x 8 mask thumbnail of each query's best instance, at two resolutions."""
    summary = {}
    for resolution in (256, 448):
        for prediction in grounder.predict(draw_image(), QUERIES, top=1, threshold=0, resolution=resolution):
            (instance,) = prediction.instances
            summary[f"{prediction.text} at {resolution}"] = {
                "box": list(instance.box),
                "score": round(instance.score, 5),
                "mask": instance.mask.reshape(6, 40, 8, 40).mean((1, 3)).round(3).flatten().tolist(),
            }
    return summary


def extract_release_0_3_0(directory):
    listing = subprocess.run(["git", "ls-tree", "--name-only", RELEASE_0_3_0], cwd=ROOT, capture_output=True, text=True)
    if listing.returncode:
        pytest.skip("needs the git history")
    for name in listing.stdout.split():
        (directory / name).write_bytes(subprocess.check_output(["git", "show", f"{RELEASE_0_3_0}/{name}"], cwd=ROOT))
    return directory


@pytest.fixture(scope="module", params=["0.3.0", "0.4.0"])
def release(request, tmp_path_factory):
    """A release's version, the directory of its delta checkpoint, and its loaded grounder."""
    directory = BUNDLED_DIRECTORY / "deixis-base"
    revision = json.loads((directory / "thin.json").read_text())["base_models"][BASE_MODEL]["revision"]
    if request.param == "0.3.0":
        directory = extract_release_0_3_0(tmp_path_factory.mktemp("release"))
    if not isinstance(try_to_load_from_cache(BASE_MODEL, "model.safetensors", revision=revision), str):
        pytest.skip(f"needs `hf download {BASE_MODEL}`")
    return request.param, directory, deixis.load(directory, "cpu")


def test_released_weights_give_recorded_boxes_scores_and_masks(release):
    version, _, grounder = release
    expected = json.loads((ROOT / f"tests/stored/base-{version}/expected.json").read_text())
    actual = summarize_predictions(grounder)
    assert actual.keys() == expected.keys()
    for query, fields in expected.items():
        for field, tolerance in {"box": 0.1, "score": 1e-3, "mask": 0.01}.items():
            np.testing.assert_allclose(actual[query][field], fields[field], atol=tolerance, err_msg=query)


def test_manifest_lists_every_tensor_of_the_model(release):
    _, directory, grounder = release
    manifest = json.loads((directory / "thin.json").read_text())
    expected = {name: tuple(origin["shape"]) for name, origin in manifest["tensors"].items()}
    actual = {name: tuple(tensor.shape) for name, tensor in grounder.model.state_dict().items()}
    version = json.loads((directory / "config.json").read_text())["format_version"]
    assert actual == migrate_tensor_names(expected, version, "grounder")
    for shard in manifest["shards"]:
        with safe_open(directory / shard, "pt") as file:
            assert {name.partition(":")[0] for name in file.keys()} <= expected.keys()  # noqa: SIM118


def test_example_box_finds_the_same_object_in_a_flipped_image(release):
    version, _, grounder = release
    image = draw_image()
    example = deixis.Exemplar(image, (20, 110, 120, 210))
    if version == "0.3.0":
        with pytest.raises(deixis.UserError, match="exemplars"):
            grounder.predict(image, example)
    else:
        np.testing.assert_allclose(grounder.predict(image[:, ::-1], example).boxes, [(200, 110, 300, 210)], atol=6)
