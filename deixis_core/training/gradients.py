"""Computes a step's gradients: accumulation, loss scaling, CUDA graph replay and the reduction over ranks."""

import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from deixis_core.cuda_graphs import CudaGraphRunner
from deixis_core.device import make_autocast
from deixis_core.training import distributed
from deixis_core.training.config import TrainConfig
from deixis_core.training.sharding import gather_full_tensor, get_local_tensor
from deixis_core.training.task import DeviceContext, Task

_INITIAL_LOSS_SCALE = 2.0**14
_LOSS_SCALE_GROWTH_INTERVAL = 2000
# In elements. The foreach and fused optimizer kernels are vectorized only for aligned tensors.
_GRADIENT_ALIGNMENT = 64


class LossScaler:
    """Dynamic loss scaling for float16. Unlike `torch.amp.GradScaler`, it skips all optimizers together."""

    def __init__(self, device: torch.device) -> None:
        self.scale = torch.full((), _INITIAL_LOSS_SCALE, device=device)
        self.finite_step_count = torch.zeros((), dtype=torch.int32, device=device)

    def update_scale(self, is_finite: Tensor) -> None:
        """Halve the scale after an overflow, down to 1, and double it after 2,000 finite steps in a row."""
        self.finite_step_count.add_(1).mul_(is_finite)
        grows = self.finite_step_count >= _LOSS_SCALE_GROWTH_INTERVAL
        self.scale.mul_(torch.where(is_finite, 1.0 + grows, 0.5)).clamp_(min=1)
        self.finite_step_count.mul_(~grows)


class GradientAccumulator:
    """Runs a task's forward and backward passes.

    A task with static shapes accumulates into one persistent buffer, so that CUDA graphs can write to it, and the
    ranks all-reduce that buffer once per step. Other tasks use DDP. A sharded task is reduced by FSDP2.
    """

    def __init__(self, task: Task[Any], config: TrainConfig, context: DeviceContext, *, is_sharded: bool) -> None:
        self._task, self._seed, self._context = task.train(), config.seed, context
        self._parameters = [parameter for parameter in task.parameters() if parameter.requires_grad]
        self.scaler = LossScaler(context.device) if context.dtype == torch.float16 else None
        self._model: Any = task
        self._flat_gradients: Tensor | None = None
        is_replicated = distributed.get_world_size() > 1 and not is_sharded
        if task.has_static_shapes and not is_sharded:
            self._flat_gradients = _flatten_gradients(self._parameters)
            for parameter in self._parameters if is_replicated else ():
                dist.broadcast(parameter.detach(), 0)
        elif is_replicated:
            self._model = _wrap_in_ddp(task)
        self.graph_runner = CudaGraphRunner(
            partial(_run_forward_backward, task.compute_losses, context, self.scaler),
            context.device,
            enabled=config.cuda_graphs,
        )

    def accumulate_gradients(self, packs: Sequence[list[Any]], step: int | None = None) -> dict[str, Tensor]:
        """Add the gradient of the mean loss over all ranks' `packs` to each `grad`, and return this rank's losses.

        With `step`, the random generators are seeded for each pack, so that a resumed run repeats its dropout.
        """
        counts: Counter[str] = Counter()
        for pack in packs:
            counts.update(self._task.count_loss_units(pack))
        loss_scales = distributed.compute_loss_scales(counts, self._context.device)
        if not (self._task.has_static_shapes and self._task.training):
            self._model.train()
        totals: dict[str, Tensor] = {}
        for index, pack in enumerate(packs):
            if step is not None:
                self._seed_pack(step, index)
            for name, value in self._run_pack(pack, loss_scales, is_last=index == len(packs) - 1).items():
                totals[name] = totals[name] + value if name in totals else value
        if self._flat_gradients is not None and distributed.get_world_size() > 1:
            dist.all_reduce(self._flat_gradients.div_(distributed.get_world_size()))
        if self.scaler is not None:
            gradients = [get_local_tensor(each.grad) for each in self._parameters if each.grad is not None]
            torch._foreach_mul_(gradients, 1 / self.scaler.scale)
        return totals

    def clip_gradients(self, max_norm: float) -> Tensor:
        """Scale the gradients down to a global norm of at most `max_norm`, and return their norm before clipping."""
        if self._flat_gradients is None:
            return gather_full_tensor(nn.utils.clip_grad_norm_(self._parameters, max_norm))
        # Two levels limit the rounding error of the CPU's float32 reduction.
        norm = self._flat_gradients.view(_GRADIENT_ALIGNMENT, -1).norm(dim=1).norm()
        self._flat_gradients.mul_((max_norm / (norm + 1e-6)).clamp_(max=1))
        return norm

    def clear_gradients(self) -> None:
        if self._flat_gradients is not None:
            self._flat_gradients.zero_()
            return
        for parameter in self._parameters:
            parameter.grad = None

    def _run_pack(self, pack: list[Any], loss_scales: Mapping[str, Tensor], *, is_last: bool) -> dict[str, Tensor]:
        if self._flat_gradients is not None:
            with make_autocast(self._context.device, self._context.dtype):
                inputs = self._task.prepare_inputs(pack)
            return self.graph_runner(inputs, loss_scales)
        with self._model.no_sync() if hasattr(self._model, "no_sync") and not is_last else nullcontext():
            return _run_forward_backward(self._model, self._context, self.scaler, pack, loss_scales)

    def _seed_pack(self, step: int, index: int) -> None:
        # The index in the global batch, so that N ranks draw what one rank draws with an accumulation of N.
        global_index = index * distributed.get_world_size() + distributed.get_rank()
        seed = int(np.random.SeedSequence([self._seed, step, global_index]).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if self._context.device.type != "cpu":
            torch.get_device_module(self._context.device).manual_seed(seed)


def _run_forward_backward(
    forward: Callable[..., dict[str, Tensor]], context: DeviceContext, scaler: LossScaler | None, *arguments: Any
) -> dict[str, Tensor]:
    with make_autocast(context.device, context.dtype):
        losses = forward(*arguments)
    (losses["loss"] if scaler is None else losses["loss"].float() * scaler.scale).backward()
    return {name: value.detach() for name, value in losses.items()}


def _flatten_gradients(parameters: Sequence[nn.Parameter]) -> Tensor:
    """Make each `grad` a view of one zeroed buffer, into which autograd accumulates in place."""
    sizes = [parameter.numel() + -parameter.numel() % _GRADIENT_ALIGNMENT for parameter in parameters]
    buffer = parameters[0].new_zeros(sum(sizes))
    for parameter, offset in zip(parameters, accumulate(sizes, initial=0)):
        parameter.grad = buffer.as_strided(parameter.shape, parameter.stride(), offset)
    return buffer


def _wrap_in_ddp(task: Task[Any]) -> nn.Module:
    with warnings.catch_warnings():
        # torch 2.11 does not have the keyword that replaces it.
        warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
        # Buffers are not broadcast, because each rank counts its own expert loads in one.
        return nn.parallel.DistributedDataParallel(
            task,
            broadcast_buffers=False,
            gradient_as_bucket_view=True,
            find_unused_parameters=task.has_unused_parameters,
        )
