"""The transformer block that the vision encoder, the text encoder and the grounding heads share."""

import math
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from deixis_core.nn.attention import AttentionPattern
from deixis_core.nn.compilation import compile_function
from deixis_core.nn.config import BlockConfig
from deixis_core.nn.layers.linear import Linear, apply_linear_gelu
from deixis_core.nn.layers.norm import RmsNorm, apply_rms_norm
from deixis_core.nn.moe import Experts, apply_swiglu
from deixis_core.nn.rope import apply_rope

Modality = Literal["image", "text"]

# torch's default epsilon depends on the dtype. The released SigLino weights were trained with float32's.
_WEIGHTLESS_NORM_EPS = 2.0**-23


class KeysValues(NamedTuple):
    """One block's keys and values, each (T, H, d) or (B, T, H, d)."""

    keys_THd: Tensor
    values_THd: Tensor


def make_norm(config: BlockConfig, *, final: bool = False) -> nn.Module:
    """Build the norm that `config` names. A `final` norm always has weights."""
    if config.norm == "layer":
        return nn.LayerNorm(config.width, eps=config.norm_eps)
    if config.norm == "rms" or final:
        return RmsNorm(config.width, eps=config.norm_eps)
    return RmsNorm(config.width, eps=_WEIGHTLESS_NORM_EPS, elementwise_affine=False)


class FeedForward(nn.Module):
    """The dense MLP. Its output projection is initialized to zero."""

    def __init__(self, config: BlockConfig) -> None:
        super().__init__()
        self.gated = config.activation == "swiglu"
        self.approximation = "tanh" if config.activation == "gelu_tanh" else "none"
        self.up = Linear(config.width, config.dense_width * (1 + self.gated), std=0.02, bias=config.bias)
        self.down = Linear(config.dense_width, config.width, std=0, bias=config.bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(apply_swiglu(self.up(x)) if self.gated else apply_linear_gelu(self.up, x, self.approximation))


class Attention(nn.Module):
    """The projections and sinks of multi-head attention. An `AttentionPattern` computes the attention itself."""

    def __init__(self, config: BlockConfig, std: float) -> None:
        super().__init__()
        self.heads, self.qk_norm = config.heads, config.qk_norm
        inner_width = config.heads * config.head_width
        self.qkv = Linear(config.width, 3 * inner_width, std=std, bias=config.bias)
        self.out = Linear(inner_width, config.width, std=0, bias=config.bias)
        self.sinks = nn.Parameter(torch.randn(config.heads) * std) if config.sinks else None

    def project_qkv(self, x_TD: Tensor, rope: Tensor | None) -> tuple[Tensor, ...]:
        """Return the (T, H, d) queries, keys and values, after QK normalization and rotation."""
        qkv_T3Hd = self.qkv(x_TD).unflatten(-1, (3, self.heads, -1))
        if not self.qk_norm and rope is None:
            return qkv_T3Hd.unbind(-3)
        qk_T2Hd, v_T1Hd = qkv_T3Hd.split([2, 1], dim=-3)
        if self.qk_norm:
            qk_T2Hd = apply_rms_norm(qk_T2Hd, None, _WEIGHTLESS_NORM_EPS, in_place=not torch.is_grad_enabled())
        if rope is not None:
            qk_T2Hd = apply_rope(qk_T2Hd, rope)
        return *qk_T2Hd.to(v_T1Hd.dtype).unbind(-3), v_T1Hd.squeeze(-3)


class Block(nn.Module):
    """Pre-norm attention, followed by the sum of the feed-forward modules (`pools`) of the tokens' modality."""

    def __init__(self, config: BlockConfig, depth: int = 0) -> None:
        """`depth` is the block's index, which scales the initialization."""
        super().__init__()
        std = 0.02 / math.sqrt(2 * (depth + 1))
        self.attention_norm, self.pool_norm = make_norm(config), make_norm(config)
        self.attention = Attention(config, std)
        self.gradient_checkpointing = self.is_compiled = False
        self.pools = nn.ModuleDict()
        self._pool_modalities: dict[str, tuple[Modality, ...]] = {}
        if config.dense_width:
            self.add_pool("dense", FeedForward(config), "image")
        if config.experts:
            self.add_pool("experts", Experts(config.width, config.experts, std, norm=config.experts_norm), "image")

    def add_pool(self, name: str, pool: nn.Module, *modalities: Modality) -> None:
        """Add a feed-forward module for the tokens of `modalities`."""
        self.pools[name], self._pool_modalities[name] = pool, modalities

    def remove_pool(self, name: str) -> None:
        del self.pools[name], self._pool_modalities[name]

    def forward(
        self,
        x: Tensor,
        pattern: AttentionPattern,
        rope: Tensor | None = None,
        context: KeysValues | None = None,
        modality: Modality = "image",
    ) -> tuple[Tensor, KeysValues]:
        """Return the output tokens and the keys and values of `x`.

        Args:
            x: packed (T, D) tokens, or a (B, T, D) batch if `pattern` is a `DenseAttention`.
            pattern: which keys each token attends to.
            rope: (T, H or 1, F, 2) rotary cosines and sines.
            context: (S, H, d) or (B, S, H, d) keys and values, which precede those of `x` on the token axis.
            modality: selects the feed-forward modules.
        """
        arguments = x, pattern, rope, context, modality
        if self.gradient_checkpointing and torch.is_grad_enabled():
            # A block has no dropout, and saving the RNG state is not allowed during CUDA graph capture.
            return checkpoint(self._run_layers, *arguments, use_reentrant=False, preserve_rng_state=False)
        return self._run_layers(*arguments)

    def _run_layers(
        self, x: Tensor, pattern: AttentionPattern, rope: Tensor | None, context: KeysValues | None, modality: Modality
    ) -> tuple[Tensor, KeysValues]:
        # Attention is not compiled, so that the compiled code depends on neither the pattern nor the token count.
        halves: list[Any] = [Block._project_inputs, Block._project_outputs]
        if self.is_compiled:
            halves = [compile_function(half, x.dim() - 1) for half in halves]
        q, k, v = halves[0](self, x, rope)
        keys_values = KeysValues(k, v)
        if context is not None:
            k, v = (torch.cat([cached.to(new.dtype), new], dim=-3) for cached, new in zip(context, keys_values))
        return halves[1](self, x, pattern.attend(q, k, v, self.attention.sinks).flatten(-2), modality), keys_values

    def _project_inputs(self, x: Tensor, rope: Tensor | None) -> tuple[Tensor, ...]:
        return self.attention.project_qkv(self.attention_norm(x), rope)

    def _project_outputs(self, x: Tensor, attended: Tensor, modality: Modality) -> Tensor:
        x = x + self.attention.out(attended)
        normed = self.pool_norm(x)
        for name, modalities in self._pool_modalities.items():
            if modality in modalities:
                x = x + self.pools[name](normed)
        return x


def compile_blocks(model: nn.Module) -> None:
    """Run every `Block` of `model` through torch.compile. Equal blocks share code for all batch and token counts."""
    for module in model.modules():
        if isinstance(module, Block):
            module.is_compiled = True
