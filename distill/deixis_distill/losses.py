"""The distillation losses. B images, P patches, R registers, C channels.

All but the relational loss return one value per image, so that every image has the same weight whatever its size.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from deixis_core.nn.ragged import Ragged


def compute_summary_loss(student_BC: Tensor, teacher_BC: Tensor) -> Tensor:
    """Return the cosine distances, with shape (B,)."""
    return 1 - F.cosine_similarity(student_BC.float(), teacher_BC.float(), dim=-1)


def compute_patch_loss(student_PC: Tensor, teacher_PC: Tensor, patches: Ragged) -> Tensor:
    """Return each image's squared error, with shape (B,), averaged over its `patches` and over channels.

    A sum over channels would outweigh the summary loss by a factor of about C.
    """
    return patches.average_rows(F.mse_loss(student_PC.float(), teacher_PC.float(), reduction="none").mean(-1))


def compute_register_loss(student_BRC: Tensor, teacher_BRC: Tensor) -> Tensor:
    """Return each image's mean squared error, with shape (B,)."""
    return (student_BRC.float() - teacher_BRC.float()).square().mean((1, 2))


def compute_relational_loss(student_BC: Tensor, teacher_BC: Tensor, *, asymmetric: bool) -> Tensor:
    """Return the smooth L1 loss between the student's and the teacher's pairwise distances, as a scalar.

    RKD divides each side's distances by their own mean and penalizes any difference. ARKD (`asymmetric`) divides both
    by the teacher's mean, and penalizes only expanding a pair below the teacher's median or contracting one above it.
    """
    if len(student_BC) < 2:
        return student_BC.sum() * 0
    student, teacher = _compute_pairwise_distances(student_BC), _compute_pairwise_distances(teacher_BC)
    teacher_mean = teacher.mean()
    teacher = teacher / teacher_mean
    if asymmetric:
        excess = student / teacher_mean - teacher
        # torch.median returns the lower of two middle values. Below the upper one means below the true median.
        is_close_pair = teacher < teacher.sort().values[len(teacher) // 2]
        error = torch.where(is_close_pair, excess, -excess).relu()
    else:
        error = student / student.mean() - teacher
    return F.smooth_l1_loss(error, torch.zeros_like(error))


def _compute_pairwise_distances(x_BC: Tensor) -> Tensor:
    """Like `torch.pdist`, whose CUDA backward pass allocates B x B x C floats: 19 GB for a global batch of 2,048."""
    with torch.autocast(x_BC.device.type, enabled=False):
        centered_BC = x_BC.float() - x_BC.detach().float().mean(0)
        gram_BB = centered_BC @ centered_BC.T
    squared_BB = gram_BB.diagonal() + gram_BB.diagonal()[:, None] - 2 * gram_BB
    rows, columns = torch.triu_indices(len(x_BC), len(x_BC), 1, device=x_BC.device)
    return squared_BB.flatten().gather(0, rows * len(x_BC) + columns).clamp(min=1e-16).sqrt()
