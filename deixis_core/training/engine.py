"""One optimizer step on one or more ranks, with gradient clipping, EMA and expert load balancing."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from deixis_core.nn.block import Block, compile_blocks
from deixis_core.nn.moe import Experts, update_balance
from deixis_core.training import distributed
from deixis_core.training.config import TrainConfig
from deixis_core.training.gradients import GradientAccumulator
from deixis_core.training.optimizer import make_optimizers
from deixis_core.training.sharding import gather_full_tensor, shard_like, shard_model
from deixis_core.training.task import DeviceContext, Task

_EMA_KEY = "ema"
_EMA_WARMUP_STEPS = 9


def freeze_pretrained(task: Task[Any], config: TrainConfig) -> None:
    """Freeze the pretrained parameters if their learning rate is 0."""
    if config.pretrained_lr_scale == 0:
        for parameter in task.get_pretrained_parameters():
            parameter.requires_grad_(False)


def configure_modules(task: Task[Any], config: TrainConfig) -> None:
    """Apply freezing, gradient checkpointing and compilation."""
    freeze_pretrained(task, config)
    for block in (module for module in task.modules() if isinstance(module, Block)):
        block.gradient_checkpointing = config.recompute
    for model in (task, *task.get_frozen_helpers()) if config.compile else ():
        compile_blocks(model)


class TrainingEngine:
    def __init__(self, task: Task[Any], config: TrainConfig, device_context: DeviceContext) -> None:
        """`task` must already be on the device. It is sharded in place if the recipe or the launcher asks for FSDP."""
        self._task, self._config, self._device = task, config, device_context.device
        launcher_uses_fsdp = os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"
        is_sharded = (config.shard or launcher_uses_fsdp) and distributed.get_world_size() > 1
        freeze_pretrained(task, config)
        self._eval_model = task.make_eval_model() if is_sharded or config.average else None
        self._move_eval_model(torch.device("cpu"))
        configure_modules(task, config)
        # By name, because sharding replaces the parameters.
        peak_lrs = _compute_peak_lrs(task, config)
        if is_sharded:
            shard_model(task, self._device)
        self.accumulator = GradientAccumulator(task, config, device_context, is_sharded=is_sharded)
        self._parameters = {name: parameter for name, parameter in task.named_parameters() if name in peak_lrs}
        self._optimizers = make_optimizers(task, peak_lrs, config)
        self._ema = {name: each.detach().clone() for name, each in self._parameters.items()} if config.average else {}
        self._experts = [module for module in task.modules() if isinstance(module, Experts)]

    def run_step(self, packs: Sequence[list[Any]], step: int, lr_scale: float) -> dict[str, Tensor]:
        """Train on this rank's `packs`, and return scalar metrics without synchronizing the device.

        `step` counts from 1, and `lr_scale` multiplies the peak learning rates. If `gradient_norm` is not finite,
        no rank has changed its weights.
        """
        return self.accumulator.accumulate_gradients(packs, step) | self.update_weights(step, lr_scale)

    def accumulate_gradients(self, packs: Sequence[list[Any]]) -> dict[str, Tensor]:
        """Compute the gradients of the mean loss over all ranks' `packs`, and return this rank's loss terms."""
        return self.accumulator.accumulate_gradients(packs)

    @torch.no_grad()
    def update_weights(self, step: int, lr_scale: float) -> dict[str, Tensor]:
        """Clip, apply and clear the accumulated gradients. This is the second half of `run_step`."""
        for module, max_norm in self._task.get_clip_groups():
            nn.utils.clip_grad_norm_(module.parameters(), max_norm)
        norm = self.accumulator.clip_gradients(self._config.clip_norm)
        is_finite = norm.isfinite()
        # The optimizers skip a step on the device if `found_inf` is 1. AdamW's MPS kernel does not support that.
        for optimizer in self._optimizers if not norm.is_mps or is_finite else ():
            for group in optimizer.param_groups:
                group["lr"] = group["peak_lr"] * lr_scale
            if not norm.is_mps:
                optimizer.found_inf = (~is_finite).float()  # type: ignore[attr-defined]
            optimizer.step()
        self.accumulator.clear_gradients()
        if self._ema:
            # The decay starts low, so that the initial weights are soon forgotten.
            weight = max(1 - self._config.average, _EMA_WARMUP_STEPS / (_EMA_WARMUP_STEPS + step))
            torch._foreach_lerp_(list(self._ema.values()), list(self._parameters.values()), weight)
        metrics = {"gradient_norm": norm, **self._rebalance_experts(self._config.balance_rate * is_finite)}
        if scaler := self.accumulator.scaler:
            metrics["loss_scale"] = scaler.scale.clone()
            scaler.update_scale(is_finite)
        return metrics

    @contextmanager
    def use_eval_weights(self) -> Iterator[Task[Any]]:
        """Yield the task in eval mode, with unsharded weights, or with their EMA if enabled. Every rank must enter."""
        # Compiling the blocks again for inference would take longer than a validation.
        with torch.compiler.set_stance("force_eager") if self._config.compile else nullcontext():
            if self._eval_model is None:
                yield self._task.eval()
                return
            self._move_eval_model(self._device)
            weights = self._task.state_dict(keep_vars=True) | self._ema
            for name, target in self._eval_model.state_dict(keep_vars=True).items():
                if target is not weights[name]:
                    target.detach().copy_(gather_full_tensor(weights[name].detach()))
            self._eval_model.initial_scores = self._task.initial_scores
            yield self._eval_model.eval()
            self._move_eval_model(torch.device("cpu"))

    def get_optimizer_state(self) -> dict[str, Tensor]:
        """Return the optimizer state, the EMA and the loss scale, keyed by `parameter name/state name`."""
        states = {weight: state for optimizer in self._optimizers for weight, state in optimizer.state.items()}
        tensors = {f"/{key}": x for key, x in vars(scaler).items()} if (scaler := self.accumulator.scaler) else {}
        for name, parameter in self._parameters.items():
            tensors |= {f"{name}/{key}": x for key, x in states.get(parameter, {}).items()}
        return tensors | {f"{name}/{_EMA_KEY}": x for name, x in self._ema.items()}

    def load_optimizer_state(self, tensors: Mapping[str, Tensor]) -> None:
        """Load the unsharded result of `get_optimizer_state`. State of parameters that are now frozen is ignored."""
        states = {p: each.state for each in self._optimizers for group in each.param_groups for p in group["params"]}
        for label, tensor in tensors.items():
            name, key = label.rsplit("/", 1)
            if not name and self.accumulator.scaler:
                getattr(self.accumulator.scaler, key).copy_(tensor)
            if (parameter := self._parameters.get(name)) is None:
                continue
            if tensor.shape == parameter.shape and not parameter.is_contiguous():
                # The fused optimizer needs the state in the parameter's memory format.
                tensor = torch.empty_like(parameter).copy_(tensor)
            tensor = shard_like(tensor.clone(), parameter)
            if key == _EMA_KEY:
                self._ema[name] = tensor
            else:
                states[parameter][parameter][key] = tensor

    def _move_eval_model(self, device: torch.device) -> None:
        """Move only the trainable parameters, because the frozen ones are shared with the task."""
        for parameter in self._eval_model.parameters() if self._eval_model is not None else ():
            if parameter.requires_grad:
                parameter.data = parameter.data.to(device)

    def _rebalance_experts(self, rate: Tensor) -> dict[str, Tensor]:
        by_expert_count = defaultdict(list)
        for pool in (pool for pool in self._experts if pool.router.requires_grad):
            by_expert_count[len(pool.balance)].append(pool)
        relative_loads = []
        for pools in by_expert_count.values():
            loads_LE = distributed.all_reduce_sum(torch.stack([pool.load_E for pool in pools]))
            relative_loads.append(update_balance(pools, loads_LE, rate).flatten())
        if not relative_loads:
            return {}
        return dict(zip(("expert_load_min", "expert_load_max"), torch.cat(relative_loads).aminmax()))


def _compute_peak_lrs(task: Task[Any], config: TrainConfig) -> dict[str, float]:
    pretrained, depths = task.get_pretrained_parameters(), task.get_parameter_depths()
    return {
        name: config.lr
        * (config.pretrained_lr_scale if p in pretrained else 1)
        * config.layer_decay ** depths.get(p, 0)
        for name, p in task.named_parameters()
        if p.requires_grad
    }
