"""The size and memory of a run, for --dry-run."""

from typing import Any

import torch
from torch import Tensor

from deixis_core.data.loader import PackStream
from deixis_core.device import make_autocast
from deixis_core.nn.moe import Experts
from deixis_core.training import distributed
from deixis_core.training.config import TrainConfig
from deixis_core.training.engine import configure_modules
from deixis_core.training.task import DeviceContext, Task
from deixis_core.training.trainer import count_steps

_PROBE_TOKENS = 600


def estimate_resources(task: Task[Any], config: TrainConfig, device_context: DeviceContext) -> dict[str, str]:
    """Return labelled, formatted estimates. It runs forward passes, and no optimizer step."""
    configure_modules(task.to(device_context.device), config.model_copy(update={"compile": False}))
    world_size, total = distributed.get_world_size(), sum(parameter.numel() for parameter in task.parameters())
    trainable = sum(parameter.numel() for parameter in task.parameters() if parameter.requires_grad)
    pools = [module for module in task.modules() if isinstance(module, Experts)]
    inactive = sum((pool.up.numel() + pool.down.numel()) * (1 - pool.active / len(pool.up)) for pool in pools)
    # A trainable float32 parameter also has a gradient, up to two optimizer states, and possibly an EMA.
    trainable_bytes = (16 + 4 * bool(config.average)) * trainable / (world_size if config.shard else 1)
    helper_bytes = sum(parameter.nbytes for helper in task.get_frozen_helpers() for parameter in helper.parameters())
    total_bytes = 4 * (total - trainable) + trainable_bytes + helper_bytes
    total_bytes += _estimate_activation_bytes(task, config, device_context)
    processes = f"{world_size} process" + "es" * (world_size > 1)
    return {
        "device": device_context.description,
        "parameters": f"{total:,} ({trainable:,} trainable, {total - inactive:,.0f} active per token)",
        "images per epoch": f"{len(task.samples) * getattr(task.samples, 'batch_size', 1):,}",
        "steps": f"{count_steps(task, config):,}" + f" or {config.max_minutes} minutes" * bool(config.max_minutes),
        "tokens per step": f"{config.tokens * config.accumulation * world_size:,} on {processes}",
        "estimated memory per device": f"{total_bytes / 1e9:.2f} GB",
    }


def _estimate_activation_bytes(task: Task[Any], config: TrainConfig, device_context: DeviceContext) -> float:
    """Measure the tensors saved for backward on a small pack and on twice that pack, and extrapolate linearly."""
    pack = next(iter(PackStream(task.samples, min(config.tokens, _PROBE_TOKENS), config.seed)))
    parameter_addresses = {parameter.untyped_storage().data_ptr() for parameter in task.parameters()}

    def measure_saved_bytes(samples: list[Any]) -> int:
        saved: dict[int, torch.UntypedStorage] = {}

        def record_tensor(tensor: Tensor) -> None:
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

        hooks = torch.autograd.graph.saved_tensors_hooks(record_tensor, lambda _: Tensor())
        with hooks, make_autocast(device_context.device, device_context.dtype):
            task.train()(samples)
        return sum(storage.nbytes() for address, storage in saved.items() if address not in parameter_addresses)

    single = measure_saved_bytes(pack)
    if hasattr(task.samples, "batch_size"):
        return single
    return single + (measure_saved_bytes(pack * 2) - single) * (config.tokens / sum(x.tokens for x in pack) - 1)
