"""The text input of the VLM: the token states of each image's queries, concatenated into one sequence per image."""

from typing import NamedTuple

import torch
from torch import Tensor


class TextFeatures(NamedTuple):
    """The encoded queries of a batch of images.

    Attributes:
        states_BTC: The token states of each image's queries, concatenated and padded as `locate_tokens` describes.
            The first token of a query is its start or summary token.
        lengths_BQ: The token count of each query, which is 0 for a padding query.
        embeddings_BQE: The unit-length SigLIP embedding of each query, or None for another text encoder.
    """

    states_BTC: Tensor
    lengths_BQ: Tensor
    embeddings_BQE: Tensor | None = None

    def get_token_mask(self) -> Tensor:
        """Return a boolean tensor of shape (B, Q, T) that is true where a token belongs to a query."""
        ends_BQ1 = self.lengths_BQ.cumsum(1)[..., None]
        index_T = torch.arange(self.states_BTC.shape[1], device=ends_BQ1.device)
        return (index_T >= ends_BQ1 - self.lengths_BQ[..., None]) & (index_T < ends_BQ1)

    def pool_queries(self, tokens_BTC: Tensor) -> Tensor:
        """Return each query's first token and mean token from `tokens_BTC`, concatenated to shape (B, Q, 2C)."""
        mask_BQT = self.get_token_mask()
        first_BQT = mask_BQT & (mask_BQT.cumsum(2) == 1)
        sums_BQC = mask_BQT.to(tokens_BTC.dtype) @ tokens_BTC
        means_BQC = sums_BQC / self.lengths_BQ.clamp(min=1)[..., None]
        return torch.cat([first_BQT.to(tokens_BTC.dtype) @ tokens_BTC, means_BQC], dim=2)


def locate_tokens(lengths_BQ: Tensor, token_count: int) -> tuple[Tensor, Tensor]:
    """Return the query index and the position in that query of each of `token_count` tokens, both of shape (B, T).

    Padding repeats the image's real tokens, so that it does not skew the load statistics of the expert routers.
    """
    ends_BQ = lengths_BQ.cumsum(1)
    index_BT = torch.arange(token_count, device=ends_BQ.device) % ends_BQ[:, -1:].clamp(min=1)
    query_BT = (index_BT[..., None] >= ends_BQ[:, None, :-1]).sum(2)
    return query_BT, index_BT - (ends_BQ - lengths_BQ).gather(1, query_BT)
