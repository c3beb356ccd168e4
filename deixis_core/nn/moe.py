"""Mixture of experts: stacked SwiGLU weights, sigmoid top-k routing, and load balancing without an auxiliary loss."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deixis_core.device import get_compute_dtype
from deixis_core.nn.config import ExpertsConfig
from deixis_core.nn.kernels.grouped_matmul import Routes, apply_down_projection, apply_up_projection
from deixis_core.nn.layers.linear import apply_linear
from deixis_core.nn.layers.norm import apply_rms_norm

_NORM_EPS = 1e-6
# On a GPU, experts whose hidden widths sum to at most this all run on every token. Two plain matmuls of that size
# cost little, need neither a sort nor Triton, and never synchronize.
_MAX_DENSE_WIDTH = 1024


def apply_swiglu(x: Tensor) -> Tensor:
    """Gate the second half of the last dimension by the SiLU of the first half."""
    gate, value = x.chunk(2, dim=-1)
    return F.silu(gate) * value if x.requires_grad else F.silu(gate).mul_(value)


class Experts(nn.Module):
    """Routed experts. The output is initialized to zero, so adding them to a trained block changes nothing."""

    balance: Tensor
    """The routing bias of each expert."""
    load_E: Tensor
    """Tokens routed to each expert since the last `update_balance`. Gradient checkpointing doubles all counts."""

    def __init__(self, width: int, config: ExpertsConfig, std: float = 0.02, *, norm: bool = False) -> None:
        """`std` initializes the router. `norm` scales the input to unit RMS, for use in a pretrained block.

        SigLIP2's norms have gains above 10, which SwiGLU squares. Without `norm`, the first steps then increase the
        loss so much that the router disables the experts permanently.
        """
        super().__init__()
        self.active, self.norm = config.active, norm
        self._is_small = config.count * config.width <= _MAX_DENSE_WIDTH
        self.router = nn.Parameter(torch.empty(config.count, width).normal_(std=std))
        self.up = nn.Parameter(torch.empty(config.count, 2 * config.width, width).normal_(std=0.02))
        self.down = nn.Parameter(torch.zeros(config.count, width, config.width))
        self.register_buffer("balance", torch.zeros(config.count))
        self.register_buffer("load_E", torch.zeros(config.count, dtype=torch.int64), persistent=False)

    def route_tokens(self, x_TD: Tensor) -> tuple[Tensor, Tensor]:
        """Return each token's (T, k) expert indices and gate weights. The bias affects only the indices."""
        with torch.autocast(x_TD.device.type, enabled=False):
            scores_TE = apply_linear(x_TD.to(self.router.dtype), self.router, None).sigmoid()
        indices_Tk = (scores_TE.detach() + self.balance).topk(self.active, dim=-1, sorted=False).indices
        return indices_Tk, scores_TE.gather(-1, indices_Tk)

    def forward(self, x: Tensor) -> Tensor:
        """Map (..., D) tokens to (..., D) outputs."""
        x_TD = x.flatten(0, -2)
        if self.norm:
            x_TD = apply_rms_norm(x_TD, None, _NORM_EPS)
        run_experts = self._run_dense if self._is_small and not x.is_cpu else self._run_grouped
        return run_experts(x_TD.to(get_compute_dtype(x)), *self.route_tokens(x_TD)).view_as(x)

    def _run_grouped(self, x_TD: Tensor, indices_Tk: Tensor, gates_Tk: Tensor) -> Tensor:
        routes = Routes.from_topk(indices_Tk, len(self.balance))
        if self.training:
            self.load_E.add_(routes.ends_E - F.pad(routes.ends_E[:-1], (1, 0)))
        hidden_RC = apply_swiglu(apply_up_projection(x_TD, self.up, routes))
        gates_R1 = gates_Tk.flatten().index_select(0, routes.slots_R).to(hidden_RC.dtype)[:, None]
        gated_RC = hidden_RC * gates_R1 if torch.is_grad_enabled() else hidden_RC.mul_(gates_R1)
        return apply_down_projection(gated_RC, self.down, routes)

    def _run_dense(self, x_TD: Tensor, indices_Tk: Tensor, gates_Tk: Tensor) -> Tensor:
        expert_count = len(self.balance)
        is_routed_TkE = indices_Tk[..., None] == torch.arange(expert_count, device=x_TD.device)
        if self.training:
            self.load_E.add_(is_routed_TkE.sum((0, 1)))
        gates_TE1 = (is_routed_TkE * gates_Tk[..., None]).sum(1).to(x_TD.dtype)[..., None]
        hidden_TEC = apply_swiglu(F.linear(x_TD, self.up.flatten(0, 1)).unflatten(1, (expert_count, -1)))
        return F.linear((hidden_TEC * gates_TE1).flatten(1), self.down.transpose(0, 1).flatten(1))


@torch.no_grad()
def update_balance(pools: list[Experts], loads_LE: Tensor, rate: float | Tensor) -> Tensor:
    """Move the routing biases of L `pools` by `rate` toward an even load, and reset their load counters.

    `loads_LE` holds their token counts, summed over ranks. Returns each load divided by its pool's mean.
    """
    loads_LE = loads_LE.float()
    mean_L1 = loads_LE.mean(1, keepdim=True)
    steps_LE = rate * torch.sign(mean_L1 - loads_LE)
    torch._foreach_add_([pool.balance for pool in pools], (steps_LE - steps_LE.mean(1, keepdim=True)).unbind())
    torch._foreach_zero_([pool.load_E for pool in pools])
    return loads_LE / mean_L1.clamp(min=1e-6)
