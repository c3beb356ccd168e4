import os
from pathlib import Path

import pytest
from PIL import Image

from benchmarks.synthetic import generate_image
from deixis_core.data import digests, scanning
from deixis_core.data.process_pool import map_in_processes
from deixis_core.data.scanning import read_image_sizes, reuse_scans, scan_images
from deixis_core.errors import UserError


@pytest.fixture
def paths(tmp_path, monkeypatch):
    monkeypatch.setenv("DEIXIS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(scanning, "_TIMESTAMP_RESOLUTION_NS", 0)
    for index in range(20):
        generate_image((40 + index, 30), index).save(tmp_path / f"{index:02d}.jpg")
    return sorted(tmp_path.glob("*.jpg"))


@pytest.fixture
def opened(monkeypatch):
    """The names of the images whose signatures have been computed."""
    names, compute_signature = [], scanning.compute_signature

    def record_call(image, sketch_size):
        names.append(Path(image.name).name)
        return compute_signature(image, sketch_size)

    monkeypatch.setattr(scanning, "compute_signature", record_call)
    return names


def test_unreadable_images_have_no_size(paths, tmp_path):
    paths[1].write_bytes(b"no image")
    assert read_image_sizes([*paths[:2], tmp_path / "missing.jpg", tmp_path, None]) == [(40, 30)] + [None] * 4


def test_cache_skips_unchanged_files_and_recovers_from_corruption(paths, opened, tmp_path):
    expected = scan_images(paths)
    generate_image((7, 5), 0).save(paths[3])
    opened.clear()
    assert read_image_sizes(paths)[2:4] == [(42, 30), (7, 5)]
    assert opened == ["03.jpg"]
    (cache_file,) = (tmp_path / "cache").rglob("*.zip")
    content = cache_file.read_bytes()
    cache_file.write_bytes(content[:-500] + bytes(100) + content[-400:])
    assert scan_images(paths)[4:].tobytes() == expected[4:].tobytes()
    assert len(opened) == 21


def test_each_file_is_opened_once_even_without_a_usable_cache(paths, opened, tmp_path):
    (tmp_path / "cache").touch()
    with reuse_scans():
        scanning.start_scan(paths).join()
        read_image_sizes(paths + paths)
        digests.compute_content_digest(paths)
    assert sorted(opened) == [path.name for path in paths]


def test_processes_give_the_same_signatures_as_threads(paths, monkeypatch):
    expected = scan_images(paths[:10])
    monkeypatch.setattr(scanning, "_MIN_FILES_PER_PROCESS", 5)
    monkeypatch.setattr(scanning, "_FILES_PER_TASK", 3)
    monkeypatch.setattr(scanning, "count_usable_cores", lambda: 2)
    assert scan_images(paths[:10]).tobytes() == expected.tobytes()


def test_worker_exit_is_an_error():
    with pytest.raises(UserError, match="ended unexpectedly"):
        list(map_in_processes(os._exit, [1, 1], 1))


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
def test_digest_changes_with_exif_orientation_alone(tmp_path, suffix):
    path, exif, results = tmp_path / f"a.{suffix}", Image.Exif(), set()
    for orientation in (1, 3):
        exif[0x0112] = orientation
        generate_image((200, 200), 0).save(path, exif=exif.tobytes(), quality=95)
        os.utime(path, (0, 0))
        results |= {digests.compute_content_digest([path]), digests.compute_shard_digest([path])}
    assert len(results) == 4
