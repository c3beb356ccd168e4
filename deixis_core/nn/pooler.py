"""SigLIP's attention pooling head."""

import torch
from torch import Tensor, nn

from deixis_core.device import make_autocast
from deixis_core.nn.config import PoolerConfig
from deixis_core.nn.layers.linear import Linear, apply_linear, apply_linear_gelu
from deixis_core.nn.ragged import Ragged

_QUERY, _KEY, _VALUE = range(3)
# Keeps each region's total attention weight above zero.
_MIN_LOG_WEIGHT = -60


class Pooler(nn.Module):
    """Frozen attention pooling with one learned query. Parameter names are those of transformers."""

    def __init__(self, width: int, config: PoolerConfig) -> None:
        super().__init__()
        self.config = config
        self.probe = nn.Parameter(torch.zeros(1, 1, width))
        self.attention = nn.MultiheadAttention(width, config.heads)
        self.layernorm = nn.LayerNorm(width, eps=config.norm_eps)
        fc1, fc2 = Linear(width, config.hidden_width), Linear(config.hidden_width, width)
        self.mlp = nn.ModuleDict({"fc1": fc1, "fc2": fc2})
        self.requires_grad_(False)

    def forward(self, tokens: Tensor, images: Ragged | None = None) -> Tensor:
        """Pool (..., N, C) tokens to (..., C), or packed (T, C) tokens with their row lengths `images` to (B, C)."""
        scores = self._compute_scores(tokens)
        if images is not None:
            tokens, scores = images.pad(tokens), images.pad(scores).masked_fill(~images.valid[..., None], -torch.inf)
        # With one query, the value projection can follow the weighted sum instead of running on every token.
        weight, bias = self._get_projection(_VALUE)
        return self._project_output(torch.einsum("...hc,hdc->...hd", scores.softmax(-2).mT @ tokens, weight) + bias)

    def pool_regions(self, tokens_NC: Tensor, log_weights_KN: Tensor, sharpness: float = 1) -> Tensor:
        """Return (..., K, C) region embeddings from (..., N, C) tokens.

        The (..., K, N) log weights are added to the attention logits, which are first multiplied by `sharpness`.
        A value below 1 reduces the weight of the few patches that describe the whole image.
        """
        values_NHd = self._project_values(tokens_NC)
        # exp(logit + log weight) factorizes into a head term and a region term, so no tensor needs both H and K.
        by_head_NH = (sharpness * self._compute_scores(tokens_NC)).log_softmax(-2).clamp(min=_MIN_LOG_WEIGHT).exp()
        by_region_KN = log_weights_KN.softmax(-1)
        # The weights would underflow in float16.
        dtype = torch.float32 if values_NHd.dtype == torch.float16 else values_NHd.dtype
        with make_autocast(tokens_NC.device, dtype):
            sums_KC = by_region_KN @ (values_NHd * by_head_NH[..., None].to(dtype)).flatten(-2)
            totals_KH = by_region_KN @ by_head_NH
        return self._project_output(sums_KC.unflatten(-1, values_NHd.shape[-2:]) / totals_KH[..., None])

    def embed_tokens(self, tokens: Tensor) -> Tensor:
        """Return the (..., C) embedding that each token would give if it had all of the attention weight."""
        return self._project_output(self._project_values(tokens))

    def _get_projection(self, part: int) -> tuple[Tensor, Tensor]:
        """Return the (H, d, C) weight and (H, d) bias of the query, key or value projection."""
        shape = (3, self.config.heads, -1)
        attention = self.attention
        return attention.in_proj_weight.unflatten(0, shape)[part], attention.in_proj_bias.unflatten(0, shape)[part]

    def _compute_scores(self, tokens: Tensor) -> Tensor:
        (query_weight, query_bias), (key_weight, _) = self._get_projection(_QUERY), self._get_projection(_KEY)
        query_Hd = (query_weight @ self.probe.flatten() + query_bias) * query_weight.shape[1] ** -0.5
        return (tokens @ torch.einsum("hd,hdc->ch", query_Hd, key_weight)).float()

    def _project_values(self, tokens: Tensor) -> Tensor:
        weight, bias = self._get_projection(_VALUE)
        return apply_linear(tokens, weight.flatten(0, 1), bias.flatten()).unflatten(-1, bias.shape)

    def _project_output(self, values_Hd: Tensor) -> Tensor:
        pooled = self.attention.out_proj(values_Hd.flatten(-2)).float()
        return pooled + self.mlp["fc2"](apply_linear_gelu(self.mlp["fc1"], self.layernorm(pooled), "tanh"))
