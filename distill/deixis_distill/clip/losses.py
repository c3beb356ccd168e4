"""The losses of CLIP distillation, on the unit embeddings of the global batch. B images, Q texts, C channels."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor


class Embeddings(NamedTuple):
    """One model's embeddings. Images and texts that form pairs come first, in the same order."""

    images_BC: Tensor
    texts_QC: Tensor
    logit_scale: Tensor

    def compute_logits(self) -> Tensor:
        return self.logit_scale * self.images_BC @ self.texts_QC.T


def compute_mean(values: Tensor) -> Tensor:
    """Return the mean, or 0 for an empty tensor."""
    return values.sum() / max(1, values.numel())


def compute_contrastive_loss(logits_BQ: Tensor, pair_count: int) -> Tensor:
    """Return CLIP's symmetric cross-entropy among the first `pair_count` images and texts."""
    pair_logits = logits_BQ[:pair_count, :pair_count]
    return -compute_mean(pair_logits.log_softmax(0).diagonal() + pair_logits.log_softmax(1).diagonal()) / 2


def compute_similarity_loss(student_BQ: Tensor, teacher_BQ: Tensor, temperature: float) -> Tensor:
    """Return KL(teacher || student) of each image over the texts and each text over the images. Needs no pairs."""
    divergences = []
    for axis in (0, 1):
        student, teacher = ((logits / temperature).log_softmax(axis) for logits in (student_BQ, teacher_BQ))
        divergences.append(compute_mean(F.kl_div(student, teacher, reduction="none", log_target=True).sum(axis)))
    return (divergences[0] + divergences[1]) / 2 * temperature**2


def compute_feature_loss(student_BC: Tensor, teacher_BC: Tensor) -> Tensor:
    return compute_mean((student_BC - teacher_BC).square().sum(1))


def compute_intermediate_errors(student_BC: Tensor, teacher_BC: Tensor) -> Tensor:
    """Return each item's squared error. The teacher's features are standardized, as their norm grows with depth."""
    return (student_BC.float() - F.layer_norm(teacher_BC.float(), teacher_BC.shape[1:])).square().mean(1)


def compute_modality_loss(image_logits_B: Tensor, text_logits_Q: Tensor) -> Tensor:
    """Return the discriminator's class-balanced binary cross-entropy, with images as the positive class."""
    return (compute_mean(F.softplus(-image_logits_B)) + compute_mean(F.softplus(text_logits_Q))) / 2
