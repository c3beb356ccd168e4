import hashlib
import os

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from deixis_core.errors import UserError
from deixis_core.serialization import checksums
from deixis_core.serialization.weights import read_weights, save_weights

WEIGHTS = {"a": torch.linspace(1, 2, 300), "b": torch.linspace(-1, 1, 4000).view(40, 100)}


@given(st.integers(100, 17_000), st.integers(0, 7))
def test_any_flipped_bit_is_detected(tmp_path_factory, offset, bit):
    save_weights(WEIGHTS, path := tmp_path_factory.mktemp("weights") / "model.safetensors")
    assert load_file(path)["b"].equal(WEIGHTS["b"]) and read_weights(path)["a"].equal(WEIGHTS["a"])
    content = bytearray(path.read_bytes())
    content[offset] ^= 1 << bit
    path.write_bytes(content)
    with pytest.raises(UserError, match=r"model\.safetensors"):
        read_weights(path)


@pytest.mark.parametrize("zero_count", [300, 4096, 16_500])
@pytest.mark.parametrize("save", [save_weights, save_file], ids=["with checksum", "without"])
def test_zeroed_tail_is_detected(tmp_path, save, zero_count):
    save(WEIGHTS, path := tmp_path / "model.safetensors")
    path.write_bytes(path.read_bytes()[:-zero_count] + bytes(zero_count))
    with pytest.raises(UserError, match=r"model\.safetensors is damaged"):
        read_weights(path)


@pytest.mark.parametrize(
    "last_tensor", [torch.zeros(50, 50), torch.eye(20, 200), torch.cat([WEIGHTS["b"], torch.zeros(9, 100)])]
)
def test_legitimate_trailing_zeros_load_without_a_checksum(tmp_path, last_tensor):
    save_file(WEIGHTS | {"z": last_tensor}, path := tmp_path / "model.safetensors")
    assert read_weights(path)["z"].equal(last_tensor)


def test_large_file_is_hashed_once_per_state(tmp_path, monkeypatch):
    monkeypatch.setenv("DEIXIS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(checksums, "_MIN_MEMOIZED_BYTES", 0)
    reads, read_and_hash = [], checksums._read_and_hash
    monkeypatch.setattr(checksums, "_read_and_hash", lambda *args: reads.append(args) or read_and_hash(*args))
    path = tmp_path / "weights"
    for modification_time, content in enumerate([b"old", b"new"]):
        path.write_bytes(content)
        os.utime(path, (0, modification_time))
        assert {checksums.compute_file_digest(path) for _ in range(3)} == {hashlib.sha256(content).hexdigest()}
    assert len(reads) == 2
    for memo_path in (tmp_path / "cache").glob("*/*"):
        memo_path.write_text("0" * 8 + memo_path.read_text()[8:])
    assert checksums.compute_file_digest(path) == hashlib.sha256(b"new").hexdigest()
