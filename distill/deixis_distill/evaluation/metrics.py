"""Accuracy, retrieval recall and the paper's ensemble of heads. B images, Q texts, C classes. Metrics are percent."""

from collections.abc import Sequence

import torch
from torch import Tensor

_ENSEMBLE_SHARPNESS = 5


def ensemble_scores(scores: Sequence[Tensor], *, votes: bool = False) -> Tensor:
    """Average the heads' scores (B, C), with more weight per image on the head whose distribution has less entropy.

    With `votes`, the scores are kNN vote totals and are normalized by their sum instead of by a softmax.
    """
    probabilities = [x / x.sum(1, keepdim=True) if votes else x.softmax(1) for x in scores]
    entropies = torch.stack([-(p * p.clamp(min=1e-8).log()).sum(1) for p in probabilities])
    weights = (-_ENSEMBLE_SHARPNESS * entropies).softmax(0)
    return torch.stack([weight[:, None] * x for weight, x in zip(weights, scores)]).sum(0)


def compute_accuracy(scores_BC: Tensor, labels_B: Tensor) -> float:
    return 100 * float((scores_BC.argmax(1) == labels_B).double().mean())


def compute_recalls(scores_BQ: Tensor, image_index_Q: Tensor) -> dict[str, float]:
    """Return text-to-image and image-to-text Recall@1, 5 and 10, given the index of each text's image.

    A match counts at K if fewer than K candidates score strictly higher. An image needs only one of its texts.
    """
    match_Q = scores_BQ.gather(0, image_index_Q[None])[0]
    best_match_B = match_Q.new_full((len(scores_BQ),), -torch.inf).scatter_reduce(0, image_index_Q, match_Q, "amax")
    ranks = {"t2i": (scores_BQ > match_Q).sum(0), "i2t": (scores_BQ > best_match_B[:, None]).sum(1)}
    return {f"{name}_r{k}": 100 * float((x < k).cpu().double().mean()) for name, x in ranks.items() for k in (1, 5, 10)}
