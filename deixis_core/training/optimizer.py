"""Parameter groups for AdamW and Muon."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from deixis_core.nn.moe import Experts
from deixis_core.training.config import TrainConfig
from deixis_core.training.muon import Muon

# A linear layer with a shorter side is an input or output layer, such as a box regressor.
_MIN_HIDDEN_SIDE = 16


def make_optimizers(
    model: nn.Module, peak_lrs: Mapping[str, float], config: TrainConfig
) -> list[torch.optim.Optimizer]:
    """Build optimizers for the parameters named in `peak_lrs`. Only hidden matrices get weight decay and Muon."""
    hidden_matrices, parameters = _find_hidden_matrices(model), dict(model.named_parameters())
    grouped: dict[tuple[bool, float], list[nn.Parameter]] = defaultdict(list)
    for name, lr in peak_lrs.items():
        grouped[parameters[name] in hidden_matrices, lr].append(parameters[name])
    adamw_groups: list[dict[str, Any]] = []
    muon_groups: list[dict[str, Any]] = []
    for (is_hidden, lr), members in grouped.items():
        group = {"params": members, "lr": lr, "peak_lr": lr, "weight_decay": config.weight_decay * is_hidden}
        (muon_groups if is_hidden and config.optimizer == "muon" else adamw_groups).append(group)
    adamw = [torch.optim.AdamW(adamw_groups, betas=(0.9, config.beta2), fused=True)] if adamw_groups else []
    return [*adamw, *([Muon(muon_groups)] if muon_groups else [])]


def _find_hidden_matrices(model: nn.Module) -> set[Tensor]:
    matrices: set[Tensor] = set()
    for module in model.modules():
        if isinstance(module, Experts):
            matrices |= {module.up, module.down}
        elif isinstance(module, nn.Linear) and min(module.weight.shape) >= _MIN_HIDDEN_SIDE:
            matrices.add(module.weight)
    return matrices
