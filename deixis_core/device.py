"""Device selection, precision and host-to-device copies."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch

from deixis_core.errors import UserError
from deixis_core.reporting.console import log_info

_MAX_DEFAULT_WORKERS = 15
_selected_device: ContextVar[torch.device | None] = ContextVar("selected_device", default=None)


def resolve_device(device: str | torch.device | None = None) -> torch.device:
    """Validate `cpu`, `cuda`, `cuda:N` or `mps`. None and `auto` give `get_default_device()`.

    Raises UserError for an unknown name or an unavailable device.
    """
    name = "auto" if device is None else str(device).strip().lower()
    if name == "auto":
        return get_default_device()
    if not (match := re.fullmatch(r"cpu|mps(?::0)?|cuda(?::(0|[1-9][0-9]{0,3}))?", name)):
        raise UserError(f"Unknown device {device!r}. Use auto, cpu, cuda, cuda:N or mps.")
    if name.startswith("mps") and not torch.backends.mps.is_available():
        raise UserError("Device mps is not available. It needs a Mac with Apple silicon.")
    if name.startswith("cuda"):
        index, count = int(match[1]) if match[1] else None, torch.cuda.device_count()
        if (index or 0) >= count:
            build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "the CPU only"
            raise UserError(f"Device {name} is not available: torch is built for {build} and finds {count} GPUs.")
        if problem := describe_gpu_problem(index):
            raise UserError(f"Device {name} is not usable. {problem}")
    return torch.device(name)


@contextmanager
def use_device(device: str | torch.device | None) -> Iterator[None]:
    """Make `device` the result of `get_default_device` in this thread. None and `auto` change nothing."""
    if device is None or str(device).strip().lower() == "auto":
        yield
        return
    resolved = resolve_device(device)
    token = _selected_device.set(resolved)
    try:
        with torch.cuda.device(resolved if resolved.type == "cuda" else -1):
            yield
    finally:
        _selected_device.reset(token)


def get_selected_device() -> torch.device | None:
    """Return the device of the enclosing `use_device`, if there is one."""
    return _selected_device.get()


def get_default_device() -> torch.device:
    """Return the selected device, else the current GPU if torch can use it, else the CPU."""
    if selected := get_selected_device():
        return selected
    if problem := describe_gpu_problem():
        _log_cpu_fallback(problem)
    return torch.device("cuda" if torch.cuda.is_available() and not problem else "cpu")


@cache
def _log_cpu_fallback(problem: str) -> None:
    log_info(f"Running on the CPU. {problem}")


def describe_gpu_problem(index: int | None = None) -> str | None:
    """Explain why torch cannot use GPU `index` (default: the current one). None if it can, or if there is no GPU."""
    if torch.cuda.is_available():
        return _check_gpu_kernels(torch.cuda.current_device() if index is None else index)
    # `device_count` uses NVML, which also lists GPUs on which CUDA cannot be initialized.
    if not torch.cuda.device_count():
        return None
    return (
        f"This machine has a GPU that torch cannot use. Its driver may be too old for CUDA {torch.version.cuda}. "
        "Update the driver, or install a torch build for an older CUDA version."
    )


@cache
def _check_gpu_kernels(index: int) -> str | None:
    try:
        torch.ones(1, device=torch.device("cuda", index)).item()
    except RuntimeError as error:
        if "no kernel image" not in str(error):
            raise
        major, minor = torch.cuda.get_device_capability(index)
        return (
            f"torch {torch.__version__} has no kernels for {torch.cuda.get_device_name(index)} (sm_{major}{minor}). "
            "Install a torch build that supports it."
        )
    return None


def is_ampere_or_newer(device: torch.device) -> bool:
    """Whether `device` is a GPU of compute capability 8.0 or higher, which has bfloat16 tensor cores."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def get_default_worker_count(device: torch.device) -> int:
    """Return the number of data loader processes for each rank. On a CPU, the model needs all cores."""
    if device.type != "cuda":
        return 0
    core_count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return max(1, min(_MAX_DEFAULT_WORKERS, core_count // torch.cuda.device_count() - 1))


def get_worker_start_method(workers: int) -> str | None:
    """Prefer fork. The other methods rerun the user's script in each worker and pickle the dataset for it."""
    return "fork" if workers and sys.platform == "linux" else None


def move_to_device(values: Any, device: torch.device) -> torch.Tensor:
    """Copy a list, array or tensor to `device` without waiting for queued GPU work. MPS gets float32 for float64."""
    tensor = torch.as_tensor(values)
    if device.type == "mps":
        # MPS has no pinned memory, so an asynchronous copy could read a source that is already freed.
        return (tensor.float() if tensor.dtype == torch.float64 else tensor).to(device)
    return (tensor.pin_memory() if device.type == "cuda" and tensor.is_cpu else tensor).to(device, non_blocking=True)


def fork_random_state() -> AbstractContextManager[None]:
    """Restore the CPU's and the GPUs' random generators on exit."""
    return torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_available() else [])


def get_fast_dtype(device: torch.device) -> torch.dtype:
    """Return the fastest dtype that `device` multiplies natively: bfloat16, float16 (V100, T4) or float32."""
    if device.type == "cuda" and not is_ampere_or_newer(device):
        return torch.float16 if torch.cuda.get_device_capability(device) >= (7, 0) else torch.float32
    has_bfloat16 = device.type == "cuda" or (device.type == "cpu" and torch.cpu._is_avx512_bf16_supported())
    return torch.bfloat16 if has_bfloat16 else torch.float32


def get_inference_dtype(device: torch.device) -> torch.dtype:
    """Return half precision for a GPU, where it is ten times as fast. A CPU gains little and stays in float32."""
    return torch.float32 if device.type == "cpu" else get_fast_dtype(device)


def make_autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Return autocast to `dtype` if it is a half-precision type, and disabled autocast otherwise."""
    is_half = dtype in (torch.bfloat16, torch.float16)
    return torch.autocast(device.type, dtype=dtype if is_half else None, enabled=is_half)


def get_compute_dtype(tensor: torch.Tensor) -> torch.dtype:
    """Return the dtype of a matmul with `tensor` under the current autocast, for operators that it does not cover."""
    if torch.compiler.is_dynamo_compiling():
        # In torch 2.11, `is_autocast_enabled` is a graph break. The compiler removes this unused matmul.
        return (tensor.new_zeros(1, 1) @ tensor.new_zeros(1, 1)).dtype
    device_type = tensor.device.type
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else tensor.dtype


def is_exporting() -> bool:
    """Whether torch.export is tracing. In torch 2.11, `torch.compiler.is_exporting` is also true in torch.compile."""
    return torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling()
