import errno
import os
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch

import deixis
from deixis_core.errors import WriteError
from deixis_core.serialization.files import lock_output, write_atomically
from deixis_core.serialization.weights import save_weights


@contextmanager
def limit_file_size(max_bytes):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_concurrent_writers_all_succeed_and_never_interleave(tmp_path):
    def write_file(value):
        for _ in range(3):
            with write_atomically(tmp_path / "image") as staging_path, staging_path.open("wb", buffering=0) as file:
                for _ in range(50):
                    file.write(bytes([value]))
            content = (tmp_path / "image").read_bytes()
            assert content == content[:1] * 50

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write_file, range(4)))
    assert [path.name for path in tmp_path.iterdir()] == ["image"]


def test_staging_files_of_a_killed_writer_are_removed(tmp_path):
    (tmp_path / ".model.partial/half").mkdir(parents=True)
    (tmp_path / ".model.partial.lock").touch()
    with write_atomically(tmp_path / "model") as staging_path:
        staging_path.mkdir()
    assert list(tmp_path.rglob("*")) == [tmp_path / "model"]


@pytest.mark.parametrize("name", [".", "../link"])
def test_existing_empty_directory_is_filled_without_being_replaced(tmp_path, monkeypatch, name):
    (directory := tmp_path / "model").mkdir()
    (tmp_path / "link").symlink_to(directory)
    monkeypatch.chdir(directory)
    inode = directory.stat().st_ino
    with write_atomically(Path(name)) as staging_path:
        staging_path.mkdir()
        (staging_path / "config.json").write_text("{}")
    assert directory.stat().st_ino == inode
    assert [path.name for path in directory.iterdir()] == ["config.json"]


@pytest.mark.parametrize(
    "write",
    [
        lambda path: path.write_bytes(bytes(2**22)),
        lambda path: save_weights({"x": torch.ones(2**20)}, path),
        lambda path: np.ones(2**20).tofile(path),
    ],
    ids=["python", "safetensors", "numpy"],
)
def test_failed_write_names_the_output_and_leaves_nothing(tmp_path, write):
    with (
        pytest.raises(WriteError, match=f"Cannot write {tmp_path / 'out'}: .*disk has room"),
        limit_file_size(2**21),
        write_atomically(tmp_path / "out") as staging_path,
    ):
        staging_path.mkdir()
        write(staging_path / "weights")
    assert not list(tmp_path.iterdir())


def test_error_about_another_file_keeps_its_path(tmp_path):
    with pytest.raises(OSError) as error, write_atomically(tmp_path / "out"):
        (tmp_path / "input").read_bytes()
    assert (error.value.errno, error.value.filename) == (errno.ENOENT, str(tmp_path / "input"))


@pytest.mark.parametrize("umask", [0o022, 0o077])
def test_weights_get_default_file_permissions(tmp_path, umask):
    original_umask = os.umask(umask)
    try:
        with write_atomically(tmp_path / "model") as staging_path:
            staging_path.mkdir()
            save_weights({"x": torch.ones(1)}, staging_path / "weights")
    finally:
        os.umask(original_umask)
    assert stat.S_IMODE((tmp_path / "model/weights").stat().st_mode) == 0o666 & ~umask


@pytest.mark.parametrize("is_directory", [False, True])
def test_locked_output_rejects_a_second_job(tmp_path, is_directory):
    for _ in range(2):
        with (
            lock_output(tmp_path / "new/out", is_directory=is_directory),
            pytest.raises(deixis.UserError, match="Another job is writing"),
            lock_output(tmp_path / "new/../new/out", is_directory=is_directory),
        ):
            pass
    assert not list(tmp_path.iterdir())


def test_training_into_a_locked_directory_is_rejected(tmp_path):
    with lock_output(tmp_path, is_directory=True), pytest.raises(deixis.UserError, match="Another job is writing"):
        deixis.train("pipeline/quickstart", out=tmp_path)
