"""Device selection and process settings. GPUs are mocked."""

import os

import pytest
import torch

from deixis_core import device, process
from deixis_core.device import get_default_device, get_fast_dtype, resolve_device, use_device
from deixis_core.errors import UserError


@pytest.fixture
def two_gpus(monkeypatch):
    """GPU 0 is too old for this build of torch, and GPU 1 works."""
    make_ones = torch.ones

    def run_kernel(size, device):
        if device.index == 0:
            raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
        return make_ones(size)

    results = {"is_available": True, "device_count": 2, "current_device": 0}
    for name, result in (results | {"get_device_capability": (6, 1), "get_device_name": "GTX 1080"}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, result=result: result)
    monkeypatch.setattr(torch, "ones", run_kernel)
    for name in ("_check_gpu_kernels", "_log_cpu_fallback"):
        monkeypatch.setattr(device, name, device.cache(getattr(device, name).__wrapped__))


def test_unsupported_gpu_falls_back_to_cpu_with_one_message(two_gpus, capsys):
    assert get_default_device() == resolve_device("auto") == torch.device("cpu")
    assert capsys.readouterr().err.count("has no kernels for GTX 1080 (sm_61)") == 1


@pytest.mark.parametrize(
    ("name", "message"),
    [("gpu", "Unknown device"), ("cuda:-1", "Unknown device"), ("cuda:2", "finds 2 GPUs"), ("cuda", "no kernels")],
)
def test_unavailable_device_is_rejected(two_gpus, name, message):
    with pytest.raises(UserError, match=message):
        resolve_device(name)


def test_selected_device_is_default_only_inside_context(two_gpus, monkeypatch):
    assert resolve_device(" CUDA:1") == torch.device("cuda", 1)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    with use_device("cpu"), use_device(None):
        assert get_default_device() == torch.device("cpu")
    assert get_default_device() == torch.device("cuda")


@pytest.mark.parametrize(
    ("capability", "dtype"), [((6, 1), torch.float32), ((7, 5), torch.float16), ((8, 0), torch.bfloat16)]
)
def test_fast_dtype_follows_compute_capability(capability, dtype, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert get_fast_dtype(torch.device("cuda")) == dtype


def test_mps_gets_float32_and_no_workers(monkeypatch):
    mps = torch.device("mps")
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, device: tensor)
    assert device.move_to_device(torch.zeros(1).double(), mps).dtype == get_fast_dtype(mps) == torch.float32
    assert device.get_default_worker_count(mps) == 0


@pytest.mark.parametrize(("variables", "policy"), [({}, "PASSIVE"), ({"OMP_WAIT_POLICY": "ACTIVE"}, "ACTIVE")])
def test_openmp_threads_wait_passively_unless_user_sets_policy(variables, policy, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(variables))
    monkeypatch.setattr(process, "_keep_freed_memory", lambda: None)
    process.configure_process()
    assert os.environ["OMP_WAIT_POLICY"] == policy
    assert ("GOMP_SPINCOUNT" in os.environ) == (not variables)
