"""Near-duplicate detection, through both of its users: held-out images and a model's training record."""

import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from benchmarks.synthetic import generate_image
from deixis_core.data import deduplication
from deixis_core.data.deduplication import SAME_BYTES, SAME_COCO_ID, SAME_PIXELS, DuplicateMatch, log_duplicates
from deixis_core.data.held_out import HeldOutImages, group_identical_images
from deixis_core.data.images import ImageBytes
from deixis_core.data.training_record import TrainingImageRecord

SIZE = (640, 480)


def save_image(image, path, **options):
    path.parent.mkdir(exist_ok=True)
    image.save(path, **{"quality": 90, "compress_level": 1} | options)
    return path


def build_held_out(paths):
    return HeldOutImages((path.name, path) for path in paths)


def build_record(paths):
    return TrainingImageRecord.from_bytes(TrainingImageRecord.from_images(paths, len(paths)).to_bytes())


def find_originals(index, paths):
    return [match and match.original for match in index.find_matches(paths)]


def add_square(image, x, y, side, offset):
    pixels = np.asarray(image).astype(np.int16)
    pixels[y : y + side, x : x + side] += np.array(offset, np.int16)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


@pytest.fixture(scope="module", params=[build_held_out, build_record], ids=["held out", "training record"])
def build_index(request):
    return request.param


@pytest.fixture(scope="module")
def images():
    return [generate_image(SIZE, seed) for seed in range(4)]


@pytest.fixture(scope="module")
def originals(images, tmp_path_factory):
    directory = tmp_path_factory.mktemp("originals")
    return [save_image(image, directory / f"{index}.jpg") for index, image in enumerate(images[:3])]


@pytest.fixture(scope="module")
def index(build_index, originals):
    return build_index(originals)


@given(st.integers(0, 2), st.floats(0.25, 1.2), st.floats(0.25, 1.2), st.integers(50, 95))
def test_resized_and_recompressed_copy_matches_its_original(index, originals, number, x_scale, y_scale, quality):
    resized = Image.open(originals[number]).resize((round(SIZE[0] * x_scale), round(SIZE[1] * y_scale)))
    copy = save_image(resized, originals[0].parent / "copy.jpg", quality=quality)
    assert index.find_matches([copy]) == [DuplicateMatch(str(originals[number]), SAME_PIXELS)]


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
def test_copy_in_another_format_matches(index, originals, tmp_path, suffix):
    copy = save_image(Image.open(originals[0]), tmp_path / f"copy.{suffix}", quality=60, method=0)
    assert find_originals(index, [copy]) == [str(originals[0])]


def test_distinct_and_unreadable_images_do_not_match(index, images, tmp_path):
    (tmp_path / "corrupt.jpg").write_bytes(b"no image")
    distinct = [
        images[3],
        add_square(images[0], 300, 200, 9, -100),
        Image.merge("RGB", images[0].split()[::-1]),
        Image.new("RGB", SIZE, "gray"),
    ]
    paths = [save_image(image, tmp_path / f"{number}.jpg") for number, image in enumerate(distinct)]
    assert not any(index.find_matches([*paths, tmp_path / "corrupt.jpg", tmp_path / "missing.jpg", None]))


@pytest.mark.parametrize(
    ("side", "offset", "suffix"),
    [(24, (60, -40, 20), "jpg"), (32, -10, "jpg"), (32, -4, "bmp")],
    ids=["small object", "faint stain", "very faint stain in a lossless format"],
)
def test_fixed_camera_frames_are_distinct_but_their_copies_are_not(build_index, images, tmp_path, side, offset, suffix):
    positions = np.random.default_rng(0).integers(0, 440, (12, 2))
    frames = [add_square(images[number % 2], x, y, side, offset) for number, (x, y) in enumerate(positions)]
    # Both splits count from 1, so the names collide.
    paths = [save_image(frame, tmp_path / str(n // 6) / f"{n % 6 + 1:012d}.{suffix}") for n, frame in enumerate(frames)]
    copy = save_image(frames[3].resize((320, 240)), tmp_path / "copy.jpg")
    assert find_originals(build_index(paths[:6]), [*paths[6:], copy]) == [None] * 6 + [str(paths[3])]


def test_lamps_of_equal_brightness_and_different_hue_are_distinct(build_index, images, tmp_path):
    paths = []
    for color in ("#ff0000", "#008200"):
        ImageDraw.Draw(frame := images[0].copy()).ellipse((100, 100, 124, 124), fill=color)
        paths.append(save_image(frame, tmp_path / f"{color}.jpg"))
    assert find_originals(build_index(paths[:1]), paths) == [str(paths[0]), None]


@pytest.mark.parametrize("name", ["000000100667.jpg", "COCO_train2014_000000100667.jpg"])
def test_coco_id_matches_only_with_similar_pixels(build_index, images, tmp_path, name):
    index = build_index([save_image(images[0].resize((256, 256)), tmp_path / "000000100667.jpg")])
    brightened = add_square(images[0], 0, 0, max(SIZE), 10)
    queries = [(brightened, f"a/{name}"), (images[1], f"b/{name}"), (brightened, "c/000000100668.jpg")]
    matches = index.find_matches([save_image(image, tmp_path / path) for image, path in queries])
    assert [match and match.reason for match in matches] == [SAME_COCO_ID, None, None]


def test_held_out_coco_name_without_a_file_matches_coco_ids_but_no_counter(originals, tmp_path):
    held_out = HeldOutImages([("COCO_train2014_000000000009.jpg", None)])
    for numbers, expected in (((9, 25, 30), [True, False, False]), ((9, 10, 11), [False] * 3)):
        paths = [shutil.copy(path, tmp_path / f"{number:012d}.jpg") for path, number in zip(originals, numbers)]
        assert list(map(bool, held_out.find_matches(paths))) == expected


def test_blank_images_match_only_by_their_bytes(tmp_path):
    paths = [save_image(Image.new("L", (32, 32), shade), tmp_path / f"{n}.png") for n, shade in enumerate((7, 7, 8))]
    held_out = build_held_out(paths[:1])
    assert held_out.find_matches(paths[1:]) == [DuplicateMatch(str(paths[0]), SAME_BYTES), None]
    assert [ImageBytes("shard/0.png", path.read_bytes()) in held_out for path in paths[1:]] == [True, False]


@pytest.mark.parametrize(("copy_count", "expected_count"), [(3, 3), (1, 0)])
def test_roboflow_name_counts_only_in_an_augmented_export(tmp_path, copy_count, expected_count):
    held_out = build_held_out([tmp_path / "a_jpg.rf.f0.jpg", tmp_path / "image_jpg.rf.f1.jpg"])
    names = [f"{source}_jpg.rf.{copy}.jpg" for source in "abcdef" for copy in range(copy_count)]
    names += [f"image_jpg.rf.{copy}.jpg" for copy in range(9)]
    assert sum(map(bool, held_out.find_matches([tmp_path / name for name in names]))) == expected_count


def test_grouping_needs_identical_bytes_or_a_confirmed_coco_id(images, tmp_path):
    name = "000000100667.jpg"
    files = [(images[0], name), (images[0].resize((256, 256)), name), (images[0], "renamed.jpg"), (images[1], name)]
    files.append((add_square(images[0], 50, 50, 24, 60), name))
    paths = [save_image(image, tmp_path / str(number) / name) for number, (image, name) in enumerate(files)]
    assert group_identical_images(paths) == [0, 0, 0, 3, 4]


def test_long_list_of_duplicates_is_written_in_full(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(deduplication, "_MAX_LOGGED_DUPLICATES", 2)
    log_duplicates("Removed.", {f"{n}.jpg": DuplicateMatch(f"val/{n}.jpg", SAME_BYTES) for n in range(3)})
    *_, last_match, last_line = capsys.readouterr().err.splitlines()
    assert last_match == "  1.jpg matches val/1.jpg (identical bytes)"
    with open(last_line.split(" in ")[-1].rstrip(".")) as file:  # noqa: PTH123
        assert file.read().splitlines()[1:] == [f"{n}.jpg\tval/{n}.jpg\tidentical bytes" for n in range(3)]
