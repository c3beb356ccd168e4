import hashlib
import shutil

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image, ImageDraw

from benchmarks.synthetic import generate_image
from deixis import training_record as stage_record
from deixis_core.data import training_record
from deixis_core.data.images import ImageBytes
from deixis_core.data.shards import ImageFiles
from deixis_core.data.signatures import SKETCH_SIZES, compute_signature
from deixis_core.data.training_record import TRAINING_RECORD_FILE, TrainingImageRecord
from deixis_core.errors import UserError
from deixis_distill.dataset import ImageSources

SIZE = (320, 240)
BASE_MODEL_IMAGE_COUNT = 112_000


def save_image(image, path, **options):
    image.save(path, **options)
    return path


def find_trained(record, paths):
    return list(map(bool, record.find_matches(paths)))


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    directory = tmp_path_factory.mktemp("images")
    return [save_image(generate_image(SIZE, seed), directory / f"holiday-{seed}.jpg", quality=90) for seed in range(12)]


@pytest.fixture(scope="module")
def stretched_paths(paths):
    return [save_image(Image.open(path).resize((256, 256)), path.with_stem(f"{path.stem}-copy")) for path in paths]


@pytest.mark.parametrize("image_count", [8, 9000, 30_000, BASE_MODEL_IMAGE_COUNT])
def test_every_sketch_size_recognizes_copies_within_four_megabytes(paths, stretched_paths, tmp_path, image_count):
    record = TrainingImageRecord.from_images(paths[:8], image_count)
    recolored = save_image(Image.open(paths[0]).convert("L"), tmp_path / "gray.jpg")
    assert find_trained(record, [*stretched_paths, recolored]) == [True] * 8 + [False] * 5
    (entries,) = record.entries.values()
    assert entries.itemsize * image_count <= 4_000_000


@pytest.mark.parametrize(("image_count", "sketch_size"), [(50_000, 384), (10**6, 8)])
def test_fixed_camera_gets_a_larger_sketch_and_ambiguous_frames_are_kept(tmp_path, image_count, sketch_size):
    frames = []
    for number in range(16):
        ImageDraw.Draw(frame := generate_image(SIZE, 0)).point((18 * number, 99), fill="black")
        frames.append(save_image(frame, tmp_path / f"{number}.jpg"))
    record = TrainingImageRecord.from_images(frames[::2], image_count)
    assert list(record.entries) == [sketch_size]
    assert find_trained(record, frames) == [True, False] * 8


def test_record_contains_no_names_or_order(paths, tmp_path, monkeypatch):
    monkeypatch.setenv("DEIXIS_CACHE", str(tmp_path / "cache"))
    content = TrainingImageRecord.from_images(paths[:3], 3, ["202601311259.jpg"]).to_bytes()
    embedded = [ImageBytes("shard.tar/0.jpg", path.read_bytes()) for path in paths[2::-1]]
    assert content == TrainingImageRecord.from_images(embedded, 3).to_bytes()
    shutil.rmtree(tmp_path / "cache")
    (match,) = TrainingImageRecord.from_bytes(content).find_matches(paths[:1])
    assert match.original == "a training image of the model"


def test_signatures_match_those_in_stored_models(tmp_path):
    pixels = np.frombuffer(hashlib.shake_128(b"image").digest(8 * 6 * 3), np.uint8).reshape(6, 8, 3)
    content = save_image(Image.fromarray(pixels.repeat(20, 0).repeat(20, 1)), tmp_path / "a.bmp").read_bytes()
    sketches = [compute_signature(ImageBytes("a", content), size)["sketch"][:3] for size in SKETCH_SIZES]
    np.testing.assert_allclose(sketches, [[237, 168, 96], [234, 42, 40], [191, 154, 214], [94, 242, 196]], atol=1)


def test_format_2_record_is_honored(paths, stretched_paths, tmp_path):
    def compute_fingerprint(path):
        cells = np.asarray(Image.open(path).convert("F").resize((32, 32), Image.Resampling.BILINEAR)).ravel()
        bits = np.unpackbits(np.frombuffer(hashlib.shake_128(b"deixis").digest(2048), np.uint8)).reshape(16, -1)
        return (bits / 2 - 0.25) @ (cells - cells.mean()) / np.linalg.norm(cells - cells.mean())

    fingerprints = np.array([compute_fingerprint(path) for path in paths[:8]], np.float16)
    arrays = {"fingerprints": fingerprints, "coco_ids": np.array([7], np.int32), "unrecorded": np.array([0])}
    ancestor = TrainingImageRecord.from_bytes(safetensors.numpy.save(arrays))
    record = TrainingImageRecord.from_images(paths[8:9], 1).merge_ancestor(ancestor)
    assert find_trained(record, stretched_paths) == [True] * 9 + [False] * 3
    cropped = save_image(Image.open(paths[0]).crop((2, 2, *SIZE)), tmp_path / "COCO_train2014_000000000007.jpg")
    assert find_trained(record, [cropped, shutil.copy(paths[11], tmp_path / "000000000007.jpg")]) == [True, False]


def test_stage_adds_its_images_to_its_ancestors_up_to_a_limit(paths, tmp_path, monkeypatch):
    def build_record(paths, initial_model=None):
        return stage_record.build_training_record(ImageSources([ImageFiles(paths, shuffled=False)]), initial_model)

    (tmp_path / TRAINING_RECORD_FILE).write_bytes(build_record(paths[:4]).to_bytes())
    record = build_record(paths[2:6], tmp_path)
    assert find_trained(record, paths) == [True] * 6 + [False] * 6
    assert sum(map(len, record.entries.values())) == 6
    monkeypatch.setattr(stage_record, "_MAX_STAGE_IMAGES", 3)
    monkeypatch.setattr(training_record, "MAX_RECORDED_IMAGES", 5)
    coco_path = shutil.copy(paths[10], tmp_path / "000000000007.jpg")
    record = build_record([*paths[6:10], coco_path], tmp_path)
    assert (sum(map(len, record.entries.values())), record.unrecorded_count, record.coco_ids.tolist()) == (5, 4, [7])
    assert find_trained(record, [*paths[6:10], coco_path]) == [True, True, True, False, True]


def test_missing_record_is_empty_and_corrupt_record_is_an_error(paths, tmp_path):
    assert not any(find_trained(TrainingImageRecord.from_directory(tmp_path), paths))
    (tmp_path / TRAINING_RECORD_FILE).write_bytes(b"nothing")
    with pytest.raises(UserError, match="is damaged"):
        TrainingImageRecord.from_directory(tmp_path)
