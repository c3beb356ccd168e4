"""Collective operations. With one process, each is the identity."""

import ipaddress
import os
import socket
from collections.abc import Mapping, Sequence
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from deixis_core.device import describe_gpu_problem, get_selected_device, move_to_device
from deixis_core.errors import UserError
from deixis_core.reporting.console import log_warning

# One rank may be writing a selection of 200M lines. If a rank dies, the launcher stops the others.
_HOST_GROUP_TIMEOUT = timedelta(hours=6)


def init_distributed() -> None:
    """Under `accelerate launch` or torchrun, join the process group and select this rank's GPU."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or dist.is_initialized():
        return
    selected = get_selected_device()
    if selected and str(selected) not in ("cpu", "cuda"):
        raise UserError(f"Several processes cannot share device {selected}. Select GPUs with CUDA_VISIBLE_DEVICES.")
    uses_cpu = str(selected) == "cpu"
    if not uses_cpu and (problem := describe_gpu_problem(int(os.environ.get("LOCAL_RANK", "0")))):
        raise UserError(f"{problem} To run on the CPU instead, add --device cpu.")
    if _is_unreachable_from_other_nodes():
        log_warning(
            "This node's hostname resolves to no network address, so the other nodes may fail to connect. "
            "Set GLOO_SOCKET_IFNAME to the interface that connects them, as `ip address` lists it."
        )
    from accelerate import PartialState

    PartialState(cpu=uses_cpu or not torch.cuda.is_available())


def _is_unreachable_from_other_nodes() -> bool:
    """Without an interface name, gloo listens on the hostname's address, which is often 127.0.1.1."""
    is_single_node = os.environ.get("LOCAL_WORLD_SIZE", os.environ["WORLD_SIZE"]) == os.environ["WORLD_SIZE"]
    if is_single_node or "GLOO_SOCKET_IFNAME" in os.environ:
        return False
    try:
        return ipaddress.ip_address(socket.gethostbyname(socket.gethostname())).is_loopback
    except OSError:
        return True


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def get_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


@cache
def _get_host_group() -> Any:
    """A gloo group for host values. Sending them through NCCL would wait for all queued GPU work."""
    return dist.new_group(backend="gloo", timeout=_HOST_GROUP_TIMEOUT)


def barrier() -> None:
    if get_world_size() > 1:
        dist.barrier(_get_host_group())


def get_local_shard[T](items: Sequence[T]) -> Sequence[T]:
    """Return this rank's contiguous slice of `items`."""
    return items[len(items) * get_rank() // get_world_size() : len(items) * (get_rank() + 1) // get_world_size()]


def all_reduce_sum(tensor: Tensor) -> Tensor:
    """Return the sum of `tensor` over all ranks, as a detached copy."""
    total = tensor.detach().clone()
    if get_world_size() > 1:
        dist.all_reduce(total)
    return total


def all_reduce_counts(values: Sequence[int]) -> list[int]:
    """Sum host integers over all ranks."""
    return _reduce_on_host(torch.tensor(values), dist.ReduceOp.SUM)


def all_reduce_max(values: Sequence[float]) -> list[float]:
    """Return the maximum of each host value over all ranks."""
    return _reduce_on_host(torch.tensor(values, dtype=torch.float64), dist.ReduceOp.MAX)


def _reduce_on_host(values: Tensor, operation: Any) -> list[Any]:
    if get_world_size() > 1:
        dist.all_reduce(values, operation, _get_host_group())
    return values.tolist()


def compute_loss_scales(counts: Mapping[str, int], device: torch.device) -> dict[str, Tensor]:
    """Return world size / global count for each unit. Averaged over ranks, a scaled sum is then the global mean."""
    scales = [get_world_size() / max(1, total) for total in all_reduce_counts(list(counts.values()))]
    return dict(zip(counts, move_to_device(scales, device)))


def gather_objects[T](item: T) -> list[T]:
    """Return every rank's `item`, in rank order."""
    gathered: list[Any] = [item] * get_world_size()
    if get_world_size() > 1:
        dist.all_gather_object(gathered, item, group=_get_host_group())
    return gathered


def gather_rows(rows: Tensor) -> Tensor:
    """Concatenate every rank's (n, C) `rows`, where n may differ. Only this rank's rows carry a gradient.

    Every rank must compute the same loss from the result. The gradient is multiplied by the world size, because it
    will be averaged with ranks that have no gradient for these rows.
    """
    if get_world_size() == 1:
        return rows
    counts = all_reduce_counts([len(rows) * (rank == get_rank()) for rank in range(get_world_size())])
    start = sum(counts[: get_rank()])
    padded = torch.nn.functional.pad(rows, (0, 0, start, sum(counts) - start - len(rows)))
    return all_reduce_sum(padded) + (padded - padded.detach()) * get_world_size()
