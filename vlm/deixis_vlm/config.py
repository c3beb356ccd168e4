"""The configuration of the early-fusion model, and the validation of its texts."""

import unicodedata
from typing import Any, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from deixis_core.config import Config
from deixis_core.errors import UserError
from deixis_core.nn.config import EncoderConfig, ExpertsConfig, FeatureHeadConfig, TextTowerConfig

MAX_TEXT_LENGTH = 500
TEACHER = "teacher"


class FusionConfig(Config):
    text_encoder: str | None = None
    """The frozen text encoder is `teacher` (the tower of the student's SigLIP teacher), or the hub id or directory of a
    SigLIP or a BERT-like model. With null, the model learns embeddings of SentencePiece tokens."""
    vocabulary: int = Field(default=8000, ge=64, le=1_000_000)
    """The SentencePiece vocabulary has at most this many tokens."""
    text_experts: ExpertsConfig = ExpertsConfig()
    """Each fusion block gets these experts for text tokens."""
    shared_experts: ExpertsConfig | None = ExpertsConfig(count=8, active=2)
    """Each fusion block gets these experts for both image and text tokens."""
    experts_norm: bool = False
    """The added experts normalize their input. SigLIP2's layer norms have large gains, which saturate a router."""
    frozen_layers: NonNegativeInt = 0
    """This many bottom layers are frozen and process only the image. The layers above them are the fusion blocks."""
    taps: tuple[PositiveInt, ...] = ()
    """The region head reads the output of these layers, counted from 1, in addition to the final layer's."""
    window: PositiveInt | None = None
    """A square image with at least 1.7 times this many patches per side is encoded as windows of about this size, plus
    one overview. It is ignored for an encoder with a class token or registers."""
    fuse_overview: bool = False
    """With `window`, text attends only to the overview, so that a query's cost does not grow with the resolution."""
    hints: bool = True
    """An embedding of each patch's position and color is added to the input of the fusion blocks."""

    @model_validator(mode="after")
    def _validate_taps(self) -> Self:
        if list(self.taps) != sorted(set(self.taps)):
            raise ValueError(f"taps must be strictly increasing, not {list(self.taps)}")
        return self


class VlmConfig(Config):
    encoder: EncoderConfig
    fusion: FusionConfig
    heads: dict[str, FeatureHeadConfig] = {}  # noqa: RUF012  # pydantic copies the default.
    text_tower: TextTowerConfig | None = None
    text_model: dict[str, Any] | None = None
    """The transformers config of a BERT-like text encoder, which lets it be rebuilt offline."""


def normalize_text(text: str) -> str:
    """Collapse whitespace and compose accents (NFC), so that texts that read the same compare equal."""
    return unicodedata.normalize("NFC", " ".join(text.split()))


def validate_text(text: Any, origin: str) -> str:
    """Return the normalized text. Raise UserError, naming `origin`, if it is empty, too long or not valid Unicode."""
    if not isinstance(text, str) or not text.strip():
        raise UserError(f"{origin}: the text must be a non-empty string, not {repr(text)[:60]}.")
    if len(text := normalize_text(text)) > MAX_TEXT_LENGTH:
        raise UserError(f"{origin}: the text has {len(text):,} characters. Shorten it to {MAX_TEXT_LENGTH}.")
    if not text.isascii() and any("\ud800" <= character <= "\udfff" for character in text):
        raise UserError(f"{origin}: the text {text!a} is not valid Unicode. Encode it as UTF-8.")
    return text
