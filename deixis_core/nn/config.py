"""Configuration of the block and the encoders. The defaults are those of SigLino's top-6 student."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from deixis_core.config import Config

# GPU kernels need rows whose size is a multiple of 16 bytes.
Width = Annotated[int, Field(gt=0, multiple_of=8)]


class ExpertsConfig(Config):
    count: PositiveInt = 28
    """The number of experts in each block."""
    active: PositiveInt = 6
    """The number of experts that each token is routed to (the k of top-k)."""
    width: Width = 384
    """The hidden width of one expert."""

    @model_validator(mode="after")
    def _check_active(self) -> Self:
        if self.active > self.count:
            raise ValueError(f"active ({self.active}) cannot exceed count ({self.count})")
        return self


class BlockConfig(Config):
    width: Width = 768
    """The width of the residual stream."""
    heads: PositiveInt = 8
    """The number of attention heads."""
    head_width: Width = 128
    """The width of one attention head."""
    norm: Literal["rms", "rms_weightless", "layer"] = "rms"
    """The normalization before attention and before the feed-forward network."""
    norm_eps: PositiveFloat = 1e-5
    """The epsilon of the norms that have weights."""
    bias: bool = False
    """Adds biases to attention, the dense feed-forward network and the patch projection."""
    qk_norm: bool = True
    """Applies RMS normalization to each head's queries and keys."""
    sinks: bool = True
    """Gives each head an attention sink: a learned softmax logit with no value."""
    dense_width: NonNegativeInt = 0
    """The hidden width of the dense feed-forward network, which runs on every token; 0 omits it."""
    activation: Literal["swiglu", "gelu", "gelu_tanh"] = "swiglu"
    """The activation of the dense feed-forward network. Experts always use SwiGLU."""
    experts: ExpertsConfig | None = ExpertsConfig()
    """The routed experts; null gives a dense model."""
    experts_norm: bool = False
    """Scales the experts' input to unit RMS, as a warm start does."""

    @classmethod
    def make_standard(cls, width: int, head_width: int, dense_width: int, **overrides: Any) -> Self:
        """Return the configuration of a standard transformer block: LayerNorm, GELU and no experts."""
        sizes = {"width": width, "heads": width // head_width, "head_width": head_width, "dense_width": dense_width}
        options = {"norm": "layer", "activation": "gelu", "qk_norm": False, "sinks": False, "experts": None}
        return cls.model_validate(sizes | options | overrides)

    @model_validator(mode="after")
    def _check_feed_forward(self) -> Self:
        if not self.dense_width and self.experts is None:
            raise ValueError("set dense_width, experts or both")
        return self


class EncoderConfig(BlockConfig):
    layers: PositiveInt = 18
    """The number of transformer blocks."""
    dense_layers: NonNegativeInt = 0
    """The number of initial blocks that have no experts."""
    patch_size: PositiveInt = 16
    """The side of a patch, in pixels."""
    class_token: bool = True
    """Prepends a class token. SigLIP and students initialized from it have none."""
    registers: NonNegativeInt = 4
    """The number of register tokens after the class token."""
    positions: Literal["golden", "axial", "learned"] = "golden"
    """The position encoding: SigLino's golden RoPE, DINOv3's axial RoPE, or an interpolated learned table."""
    position_grid: PositiveInt = 16
    """The side of the learned position table, in patches."""
    position_resize: Literal["bicubic", "bilinear"] = "bicubic"
    """The interpolation that resizes the learned table to an image's patch grid."""
    position_antialias: bool = True
    """Applies antialiasing when the learned table is downsampled."""
    rotary_base: PositiveFloat = 100.0
    """The frequency base of axial RoPE."""
    pixel_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    """The RGB mean that is subtracted from pixel values in the range 0 to 1."""
    pixel_std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.5, 0.5, 0.5)
    """The RGB standard deviation that the centered pixel values are divided by."""

    @property
    def prefix_tokens(self) -> int:
        return self.class_token + self.registers

    @model_validator(mode="after")
    def _check_dense_layers(self) -> Self:
        if self.dense_layers and not self.dense_width:
            raise ValueError("dense_layers needs a dense_width")
        return self


class TextTowerConfig(BlockConfig):
    layers: PositiveInt
    vocabulary: PositiveInt
    length: PositiveInt
    embedding_width: PositiveInt
    pad_id: NonNegativeInt = 0
    logit_scale: PositiveFloat = 1.0
    position_budgets: tuple[tuple[PositiveInt, PositiveInt], ...] = ()
    """Pairs of a maximum token count and the number of positions computed for such texts. Empty means exact."""


class PoolerConfig(Config):
    heads: PositiveInt
    hidden_width: PositiveInt
    norm_eps: PositiveFloat


class FeatureHeadConfig(Config):
    source: str
    width: PositiveInt
    pooler: PoolerConfig | None = None
    shortcuts: bool = False
    hidden_width: PositiveInt | None = None
