"""Gram anchoring, which keeps the patch features close to those of the frozen Gram teacher."""

import torch
import torch.nn.functional as F
from torch import Tensor


def compute_gram_losses(student_BND: Tensor, teacher_BND: Tensor) -> dict[str, Tensor]:
    """Return two losses per image, of shape (B,).

    "gram" is the mean squared difference between the two matrices of cosines among the patches. It is blind to a
    rotation of all features, which would break their alignment with the text. "feature", the mean cosine distance
    between each patch and the teacher's, is not.
    """
    student, teacher = (F.normalize(x.float(), dim=2) for x in (student_BND, teacher_BND))
    patch_count, width = student.shape[1:]
    if patch_count <= 2 * width:
        # With a = s + t and b = s - t, s sᵀ - t tᵀ is the symmetric part of a bᵀ. This form stays accurate in bfloat16,
        # where the difference of two rounded Gram matrices would not.
        product_BNN = (student + teacher) @ (student - teacher).mT
        gram_B = (product_BNN + product_BNN.mT).float().square().mean((1, 2)) / 4
    else:
        # The same sum through D by D matrices, for images with many patches.
        with torch.autocast(student.device.type, enabled=False):
            pairs = (student, student), (teacher, teacher), (student, teacher)
            sums = [(a.mT @ b).square().sum((1, 2)) for a, b in pairs]
        gram_B = (sums[0] + sums[1] - 2 * sums[2]) / patch_count**2
    return {"gram": gram_B, "feature": 1 - (student * teacher).sum(2).mean(1)}
