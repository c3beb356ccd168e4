"""The Muon optimizer."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from deixis_core.device import get_fast_dtype
from deixis_core.training.sharding import gather_full_tensor, get_local_tensor, shard_like

# A Newton-Schulz iteration maps each singular value s to s (a + b s² + c s⁴).
_A, _B, _C = 3.4445, -4.775, 2.0315
_MOMENTUM = 0.9
_ADAMW_UPDATE_RMS = 0.2
# Limits the temporary memory of one batch of matrices to about 1 GB.
_MAX_BATCH_ELEMENTS = 2**26


class Muon(torch.optim.Optimizer):
    """Orthogonalized Nesterov momentum, scaled to the RMS of an AdamW update so that one learning rate serves both.

    Matrices of one shape are updated as a batch, across parameter groups. `torch.optim.Muon` updates them one by one,
    rejects stacked experts, and always uses bfloat16, which most CPUs emulate.
    """

    def __init__(self, groups: Iterable[dict[str, Any]]) -> None:
        """Each group has `params`, `lr` and `weight_decay`."""
        super().__init__(groups, {})
        self.found_inf = torch.zeros((), device=self.param_groups[0]["params"][0].device)
        """1 skips the step. It is applied as a factor, because testing it would synchronize the device."""

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        is_applied = 1 - self.found_inf
        by_shape = defaultdict(list)
        for group in self.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            for parameter in parameters:
                by_shape[parameter.shape].append((parameter, group["lr"]))
            if parameters and group["weight_decay"]:
                decay = 1 - group["lr"] * group["weight_decay"] * is_applied
                torch._foreach_mul_(list(map(get_local_tensor, parameters)), decay)
        for shape, entries in by_shape.items():
            batch_size = max(1, _MAX_BATCH_ELEMENTS // shape.numel())
            for start in range(0, len(entries), batch_size):
                self._update_batch(entries[start : start + batch_size], is_applied)

    def _update_batch(self, entries: list[tuple[Any, float]], is_applied: Tensor) -> None:
        parameters = [parameter for parameter, _ in entries]
        for parameter in parameters:
            if not self.state[parameter]:
                self.state[parameter]["momentum"] = torch.zeros_like(parameter)
        momenta = [get_local_tensor(self.state[parameter]["momentum"]) for parameter in parameters]
        gradients = torch.stack([parameter.grad for parameter in parameters])
        # NaN times zero is NaN, so non-finite values are removed before `is_applied` masks the update.
        local_gradients = get_local_tensor(gradients).nan_to_num_(0, 0, 0)
        stacked_momenta = torch.stack(momenta).lerp_(local_gradients, (1 - _MOMENTUM) * is_applied)
        torch._foreach_copy_(momenta, stacked_momenta.unbind())
        local_gradients.lerp_(stacked_momenta, _MOMENTUM)
        directions = orthogonalize_matrices(gather_full_tensor(gradients), get_fast_dtype(gradients.device))
        # Writing into the gradients' buffer also converts to the dtype and strides that the foreach kernels need.
        updates = local_gradients.copy_(get_local_tensor(shard_like(directions, gradients))).mul_(is_applied)
        scale = _ADAMW_UPDATE_RMS * max(gradients.shape[-2:]) ** 0.5
        torch._foreach_mul_(rows := updates.unbind(), [-lr * scale for _, lr in entries])
        torch._foreach_add_(list(map(get_local_tensor, parameters)), rows)


def orthogonalize_matrices(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Bring the singular values of (n, ..., rows, columns) matrices near 1, by 5 Newton-Schulz steps in `dtype`."""
    x = matrices.flatten(0, -3)
    # Normalizing before the cast keeps small gradients from underflowing in float16.
    x = (x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp_(min=1e-12)).to(dtype)
    short_side, long_side = sorted(x.shape[1:])
    is_tall = x.shape[1] > x.shape[2]
    # Two iterations can run on the small Gram matrix alone, which saves up to a third of the work for an oblong
    # matrix. More in a row would amplify bfloat16's rounding error too much.
    for iteration_count in (2, 2, 1) if long_side >= 2 * short_side else (1, 1, 1, 1, 1):
        gram = torch.bmm(x.mT, x) if is_tall else torch.bmm(x, x.mT)
        factor = _compute_iteration_factor(gram)
        if iteration_count == 2:
            factor = _compute_iteration_factor(factor.bmm(gram).bmm(factor)).bmm(factor)
        x = torch.bmm(x, factor.mT) if is_tall else torch.bmm(factor, x)
    return x.view(matrices.shape)


def _compute_iteration_factor(gram: Tensor) -> Tensor:
    factor = torch.baddbmm(gram, gram, gram, beta=_B, alpha=_C)
    factor.diagonal(dim1=1, dim2=2).add_(_A)
    return factor
