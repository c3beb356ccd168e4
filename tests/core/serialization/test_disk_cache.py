import errno
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from deixis_core.errors import UserError
from deixis_core.serialization.disk_cache import DiskCache

CORRUPTIONS = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-3]),
    "zeroed tail": lambda path: path.write_bytes(path.read_bytes()[:-3] + bytes(3)),
    "empty": lambda path: path.write_bytes(b""),
    "deleted": lambda path: path.unlink(),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_tensors_round_trip_and_a_corrupt_entry_is_a_miss(tmp_path, corruption):
    cache, rows = DiskCache("features", tmp_path), torch.arange(6.0).view(2, 3)
    assert cache.load_tensors("a/b") is None
    cache.save_tensors("a/b", {"all": rows, "column": rows[:, 1]})
    assert {name: x.tolist() for name, x in cache.load_tensors("a/b").items()} == {
        "all": rows.tolist(),
        "column": [1, 4],
    }
    (path,) = (tmp_path / "features/a").iterdir()
    CORRUPTIONS[corruption](path)
    assert cache.load_tensors("a/b") is None


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize("name", ["entry/index.npy", ".entry.checksums"])
def test_corrupt_entry_is_rebuilt_once(tmp_path, corruption, name):
    cache, calls = DiskCache("indices", tmp_path), []

    def write_entry(path):
        calls.append(path)
        path.mkdir()
        (path / "index.npy").write_text("complete")

    cache.ensure_entry("entry", write_entry)
    CORRUPTIONS[corruption](cache.directory / name)
    for _ in range(2):
        assert (cache.ensure_entry("entry", write_entry) / "index.npy").read_text() == "complete"
    assert len(calls) == 2


def test_concurrent_requests_build_an_entry_once(tmp_path):
    cache, calls = DiskCache("indices", tmp_path), []

    def write_entry(path):
        calls.append(path)
        path.write_text("partial")
        time.sleep(0.05)
        path.write_text("complete")

    with ThreadPoolExecutor(4) as pool:
        contents = list(pool.map(lambda _: cache.ensure_entry("entry.txt", write_entry).read_text(), range(4)))
    assert contents == ["complete"] * 4
    assert len(calls) == 1


def test_failed_write_names_the_entry_and_leaves_nothing(tmp_path):
    def write_entry(path):
        path.mkdir()
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(UserError, match=r"indices.entry: No space left"):
        DiskCache("indices", tmp_path).ensure_entry("entry", write_entry)
    assert not list(tmp_path.glob("indices/*"))
