import errno
import resource

import numpy as np
import pytest

from deixis_distill.embedding import write_rows


def test_full_disk_raises_and_leaves_no_files(tmp_path):
    limits, file_names = resource.getrlimit(resource.RLIMIT_FSIZE), set()

    def iter_rows():
        for number in range(100):
            yield f"{number}.jpg", {"student": np.ones(4096, np.float32)}
            file_names.update(path.name for path in tmp_path.iterdir() if path.suffix != ".lock")
            # Simulates a full disk: files cannot grow beyond 64 KiB.
            resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, limits[1]))

    try:
        with pytest.raises(OSError) as caught:
            write_rows(iter_rows(), 100, tmp_path / "features.npz")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG
    assert not file_names
    assert not list(tmp_path.iterdir())
