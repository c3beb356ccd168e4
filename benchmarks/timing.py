"""Timers, the machine's matmul throughput, and a model's FLOP count."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import nn

from deixis_core.device import get_default_device
from deixis_core.nn.block import Attention
from deixis_core.nn.layers.linear import HAS_ONEDNN, compute_onednn_matmul
from deixis_core.nn.moe import Experts

DEVICE = get_default_device()
ON_GPU = DEVICE.type == "cuda"


def measure_seconds(job: Callable[[], object]) -> float:
    """Return the wall time of `job`, including the GPU work that it queues."""
    if ON_GPU:
        torch.cuda.synchronize()
    start_time = time.perf_counter()
    job()
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter() - start_time


def compare_timings(jobs: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Return each job's median seconds. The jobs are interleaved, so that speed drift affects all equally."""
    times = [[measure_seconds(job) for job in jobs.values()] for _ in range(rounds)]
    return {name: statistics.median(column) for name, column in zip(jobs, zip(*times))}


def measure_matmul_rate(dtype: torch.dtype, *, stock: bool = False) -> float:
    """Return the FLOP/s of a large matmul in torch's fastest library or, with `stock`, in its default one."""
    side = 8192 if ON_GPU else 2048
    x, weight = torch.randn(2, side, side, device=DEVICE, dtype=dtype)
    libraries = [nn.functional.linear, *([compute_onednn_matmul] if HAS_ONEDNN and not (ON_GPU or stock) else [])]
    return 2 * side**3 / min(measure_seconds(partial(each, x, weight)) for _ in range(10) for each in libraries)


def count_flops(model: nn.Module, lengths: Sequence[int]) -> float:
    """Count the matmul FLOPs of one forward pass over images with `lengths` tokens, excluding poolers."""
    total = 0.0
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear) and "pooler" not in name:
            total += 2 * module.weight.numel() * sum(lengths)
        elif isinstance(module, Experts):
            total += 2 * (module.up[0].numel() + module.down[0].numel()) * module.active * sum(lengths)
        elif isinstance(module, Attention):
            total += 4 * module.out.in_features * sum(length**2 for length in lengths)
    return total


def require_close(actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> None:
    """Exit if the relative error exceeds `tolerance`."""
    error = float((actual.float() - expected.float()).norm() / expected.float().norm())
    if not error <= tolerance:
        raise SystemExit(f"The outputs differ by {error:.2g}, so their times cannot be compared.")
