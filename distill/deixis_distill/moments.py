"""Streaming mean and covariance, and ridge regression from them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from deixis_core.errors import UserError
from deixis_core.training.distributed import all_reduce_sum

# Calibration samples every third patch: neighbors are highly correlated, and float64 matmuls are slow.
PATCH_STRIDE = 3


class RunningMoments:
    """Accumulates the mean and covariance of row vectors in float64, over batches and over ranks."""

    def __init__(self, width: int, device: torch.device) -> None:
        # Rows get a leading 1, so that one Gram matrix holds the count, the sums and the sums of products.
        self._gram = torch.zeros(width + 1, width + 1, dtype=torch.float64, device=_get_float64_device(device))

    def add_rows(self, rows_NC: Tensor) -> None:
        rows_NC = F.pad(rows_NC.to(self._gram.device).double(), (1, 0), value=1.0)
        self._gram.addmm_(rows_NC.T, rows_NC)

    def count_rows(self) -> float:
        return float(all_reduce_sum(self._gram[0, 0]))

    def compute_statistics(self) -> tuple[Tensor, Tensor, float]:
        """Return the mean (C,), the unbiased covariance (C, C) and the row count. Every rank must call this."""
        gram = all_reduce_sum(self._gram)
        row_count = float(gram[0, 0])
        if not row_count:
            raise UserError("None of the calibration images can be read. Check --data.")
        mean_C = gram[0, 1:] / row_count
        return mean_C, (gram[1:, 1:] - row_count * mean_C.outer(mean_C)) / max(row_count - 1, 1), row_count


def _get_float64_device(device: torch.device) -> torch.device:
    return torch.device("cpu") if device.type == "mps" else device


def fit_ridge(moments: RunningMoments, input_width: int, penalty_scale: float = 1) -> tuple[Tensor, Tensor]:
    """Return the float32 weight and bias that predict the rows' remaining columns from their first `input_width`.

    The L2 penalty is `penalty_scale` times the total input variance, divided by the row count.
    """
    mean, covariance, row_count = moments.compute_statistics()
    input_covariance = covariance[:input_width, :input_width].clone()
    input_covariance.diagonal().add_(penalty_scale * input_covariance.trace() / row_count + 1e-8)
    weight = torch.linalg.solve(input_covariance, covariance[:input_width, input_width:]).T
    return weight.float(), (mean[input_width:] - weight @ mean[:input_width]).float()
