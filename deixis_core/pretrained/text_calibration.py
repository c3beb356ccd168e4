"""Fits the approximation that `TextTower.encode_tokens` uses for short texts.

After SigLIP2's first block, many of the 64 positions are attention sinks whose states hardly depend on the text, and
the others are strongly correlated. So only a subset of positions is computed. The other positions' keys and values are
estimated as their mean plus a linear combination of the computed positions' deviations from their means. The subset
is chosen greedily, and the combination is a least-squares fit. No parameter is specific to a word.

Shape suffixes are those of `text.py`, and N counts the layers after the first.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from deixis_core.errors import UserError
from deixis_core.pretrained.text import TextTower, complete_block, normalize_states, project_block_input
from deixis_core.reporting.console import show_progress

DEFAULT_POSITION_BUDGETS = ((4, 16), (7, 22), (12, 30))
"""For SigLIP2-base: pairs of a maximum token count and the number of positions that are computed for such texts."""

_BATCH_SIZE = 16
_RIDGE = 1e-6
# Added to the attention that a position receives, if it holds a token whose state is part of the output.
_TOKEN_IMPORTANCE = 0.1


@dataclass
class _Statistics:
    """Sums over `count` texts. `inputs` are the normalized inputs of each layer's attention."""

    count: int = 0
    inputs_NLD: Any = 0
    input_products_NLL: Any = 0
    importance_NL: Any = 0
    keys_values_NLC: Any = 0
    states_LD: Any = 0


@torch.no_grad()
def calibrate_text_tower(
    tower: TextTower,
    ids_QL: Tensor,
    lengths: Sequence[int],
    position_budgets: Sequence[tuple[int, int]] = DEFAULT_POSITION_BUDGETS,
) -> None:
    """Fit the approximation in place, which adds buffers to `tower` and sets `tower.config.position_budgets`.

    It costs one exact pass over the texts. About 200 typical texts for each budget are enough.

    Args:
        tower: A SigLIP text tower in float32.
        ids_QL: Padded token ids of the calibration texts.
        lengths: Their token counts.
        position_budgets: Pairs of a maximum token count, in increasing order, and a number of positions.
    """
    max_lengths = [max_length for max_length, _ in position_budgets]
    lengths_Q, device = torch.tensor(lengths), tower.token_table.device
    bucket_Q = torch.bucketize(lengths_Q, torch.tensor(max_lengths))
    statistics = [_Statistics() for _ in position_budgets]
    for index, (max_length, position_count) in enumerate(position_budgets):
        if not (bucket_Q == index).any() or position_count > tower.config.length:
            raise UserError(
                f"The position budget ({max_length}, {position_count}) needs calibration texts of its length, "
                f"and at most {tower.config.length} positions."
            )
    with show_progress("Calibrating the text tower", int((bucket_Q < len(statistics)).sum())) as advance:
        for index, sums in enumerate(statistics):
            for rows in (bucket_Q == index).nonzero()[:, 0].split(_BATCH_SIZE):
                _accumulate_statistics(sums, tower, ids_QL[rows].to(device), lengths_Q[rows].to(device))
                advance(len(rows))

    tower.allocate_subsets(tower.config.model_copy(update={"position_budgets": tuple(position_budgets)}))
    tower.to(device)

    def compute_mean(totals: list[Tensor]) -> Tensor:
        return torch.stack(totals).sum(0) / sum(sums.count for sums in statistics)

    tower.key_value_means_NLC.copy_(compute_mean([sums.keys_values_NLC for sums in statistics]))
    tower.state_means_LD.copy_(compute_mean([sums.states_LD for sums in statistics]))
    means_NLD = compute_mean([sums.inputs_NLD for sums in statistics])
    subset: Any
    for subset, sums in zip(tower.subsets, statistics):
        # Second moments about the mean of all texts, since the subsets share one table of means.
        cross_NLL = (sums.inputs_NLD / sums.count) @ means_NLD.mT
        moments_NLL = sums.input_products_NLL / sums.count - cross_NLL - cross_NLL.mT + means_NLD @ means_NLD.mT
        moments_NLL += _RIDGE * torch.eye(tower.config.length, device=device)
        positions = _select_positions(moments_NLL, sums.importance_NL, len(subset.positions_K))
        subset.positions_K.copy_(torch.tensor(positions))
        rows_NKL = moments_NLL[:, positions]
        subset.interpolation_NLK.copy_(torch.linalg.solve(rows_NKL[:, :, positions], rows_NKL).mT)


def _accumulate_statistics(sums: _Statistics, tower: TextTower, ids_QL: Tensor, lengths_Q: Tensor) -> None:
    x_QLD = F.embedding(ids_QL, tower.token_table).float() + tower.position_table
    token_counts_L = (torch.arange(x_QLD.shape[1], device=x_QLD.device) < lengths_Q[:, None]).sum(0)
    layers = []
    block: Any
    for block in tower.blocks:
        queries_QLC, keys_values_QLC = project_block_input(block, x_QLD)
        is_last = block is tower.blocks[-1]
        # In the last block, only the last position's attention matters.
        parts = queries_QLC[:, -1:] if is_last else queries_QLC, keys_values_QLC.chunk(2, -1)[0]
        queries, keys = (part.unflatten(-1, (tower.config.heads, -1)).transpose(1, 2) for part in parts)
        attention_L = (queries @ keys.mT * tower.config.head_width**-0.5).softmax(-1).mean((1, 2)).sum(0)
        inputs_QLD = block.attention_norm(x_QLD).double()
        importance_L = attention_L + _TOKEN_IMPORTANCE * token_counts_L
        layers.append((inputs_QLD.sum(0), (inputs_QLD @ inputs_QLD.mT).sum(0), importance_L, keys_values_QLC.sum(0)))
        if not is_last:
            x_QLD = complete_block(block, x_QLD, queries_QLC, keys_values_QLC)
    inputs, input_products, importance, keys_values = map(torch.stack, zip(*layers[1:]))
    sums.count += len(ids_QL)
    sums.inputs_NLD += inputs
    sums.input_products_NLL += input_products
    sums.importance_NL += importance
    sums.keys_values_NLC += keys_values
    sums.states_LD += normalize_states(x_QLD).sum(0)


def _select_positions(moments_NLL: Tensor, importance_NL: Tensor, count: int) -> list[int]:
    """Greedily pick the positions that explain the most importance-weighted variance. The pooled one comes first."""
    residual_NLL, positions = moments_NLL.clone(), list[int]()
    for _ in range(count):
        variances_NL = residual_NLL.diagonal(dim1=1, dim2=2).clamp(min=_RIDGE / 2)
        gains_L = ((residual_NLL.square() * importance_NL[:, :, None]).sum(1) / variances_NL).sum(0)
        gains_L[positions] = -1
        position = int(gains_L.argmax()) if positions else len(gains_L) - 1
        positions.append(position)
        column_NL1 = residual_NLL[:, :, position, None]
        residual_NLL = residual_NLL - column_NL1 @ column_NL1.mT / variances_NL[:, position, None, None]
    return sorted(positions)
