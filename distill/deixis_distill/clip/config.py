"""Configs of a CLIP distillation run and of the model that it writes."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from deixis_core.config import Config
from deixis_core.nn.config import EncoderConfig
from deixis_core.serialization.model_card import ModelCard
from deixis_core.training.config import TrainConfig

LayerCount = PositiveInt | Literal["all"]


class ImageSpec(Config):
    kind: Literal["encoder", "open_clip", "clip"]
    settings: dict[str, Any]
    size: Annotated[int, Field(gt=0, le=2048)]
    mean: tuple[float, float, float]
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat]
    resize_mode: Literal["shortest", "squash"] = "shortest"
    interpolation: Literal["bicubic", "bilinear"] = "bicubic"


class TextSpec(Config):
    kind: Literal["bert", "open_clip", "clip", "siglip"]
    settings: dict[str, Any]
    length: Annotated[int, Field(gt=1, le=8192)]
    pad_id: NonNegativeInt | None = None
    """The padding id in the model's tokenizer.json. If None, the model uses open_clip's built-in tokenizer."""
    clean: Literal["whitespace", "lower", "canonicalize"] = "whitespace"


class ClipConfig(Config):
    width: PositiveInt
    image: ImageSpec
    text: TextSpec
    card: ModelCard = ModelCard()


class _TowerChoice(Config):
    @model_validator(mode="after")
    def _check_single_kind(self) -> Self:
        kinds = [name for name in type(self).model_fields if name not in ("size", "vocabulary")]
        if sum(getattr(self, name) is not None for name in kinds) != 1:
            raise ValueError(f"set one of {', '.join(kinds)}, and the others to null")
        return self


class ImageTowerConfig(_TowerChoice):
    warm_start: str | None = None
    """If set, the tower is a copy of the DINOv2, DINOv3 or Deixis student at this Hub id or directory."""
    encoder: EncoderConfig | None = None
    """If set, the tower is a Deixis encoder with this architecture and random weights."""
    timm: str | None = None
    """If set, the tower is a timm ResNet or ViT: pretrained from a Hub id or directory, or random from a model name."""
    teacher_layers: LayerCount | None = None
    """If set, the tower is the teacher's image tower, truncated to this many layers."""
    size: Annotated[int, Field(gt=0, le=2048)] = 224
    """The tower's input is a square with this side length in pixels. A truncated teacher keeps its own size."""


class TransformerConfig(Config):
    width: Annotated[int, Field(gt=0, le=8192, multiple_of=32)] = 256
    """Each token has this many channels."""
    layers: Annotated[int, Field(gt=0, le=128)] = 4
    """The tower has this many transformer blocks."""
    length: Annotated[int, Field(gt=2, le=512)] = 77
    """Texts are truncated to this many tokens."""


class TextTowerConfig(_TowerChoice):
    pretrained: str | None = None
    """If set, the tower is the BERT-like encoder at this Hub id or directory."""
    transformer: TransformerConfig | None = None
    """If set, the tower is an open_clip text transformer with this architecture and random weights."""
    teacher_layers: LayerCount | None = None
    """If set, the tower is the teacher's text tower, truncated to this many layers."""
    vocabulary: Annotated[int, Field(ge=1024)] | None = None
    """A truncated SigLIP2 tower keeps this many frequent tokens, written in ASCII or in the captions' characters."""

    @model_validator(mode="after")
    def _check_vocabulary(self) -> Self:
        if self.vocabulary and self.teacher_layers is None:
            raise ValueError("vocabulary requires teacher_layers; set it to null")
        return self


class FreezeConfig(Config):
    image: NonNegativeInt | Literal["all"] = 0
    """This many bottom layers of the image tower are frozen, with its stem. `all` also freezes the projection."""
    text: NonNegativeInt | Literal["all"] = 0
    """This many bottom layers of the text tower are frozen, with its embeddings. `all` also freezes the projection."""
    thaw_by: float | None = Field(default=None, gt=0, le=1)
    """If set, layers are unfrozen one at a time from the top, and all train after this fraction of the steps."""


class ClipLossConfig(Config):
    contrastive: NonNegativeFloat = 1.0
    """This weights the student's contrastive loss on matching images and captions."""
    similarity: NonNegativeFloat = 0.7
    """This weights the KL divergence from the teacher's image-text similarity distributions."""
    temperature: PositiveFloat = 3.0
    """Both models' logits are divided by this temperature in the similarity loss."""
    feature: NonNegativeFloat = 0.3
    """This weights the squared distance between the student's and the teacher's unit embeddings, in each tower."""
    intermediate: NonNegativeFloat = 0.0
    """This weights the squared error between mean tokens at a quarter, half and three quarters of the depth."""
    relational: NonNegativeFloat = 0.0
    """This weights the relational loss on pairwise distances between the embeddings of each tower."""
    relation: Literal["rkd", "arkd"] = "arkd"
    """This selects the relational loss: symmetric (RKD) or asymmetric (ARKD)."""
    modality: NonNegativeFloat = 0.0
    """This weights the loss of a linear image-or-text discriminator, which prevents modality collapse."""


class ClipRecipe(Config):
    task: Literal["clip"] = "clip"
    teacher: str
    """The teacher is the CLIP or SigLIP model at this Hub id or directory, in transformers or open_clip format."""
    image: ImageTowerConfig
    text: TextTowerConfig
    freeze: FreezeConfig = FreezeConfig()
    loss: ClipLossConfig = ClipLossConfig()
    vocabulary_texts: Annotated[int, Field(ge=0, le=10_000_000)] = 0
    """This many texts are generated from the words of the student's tokenizer, for data with few captions."""
    data_weights: tuple[PositiveFloat, ...] = ()
    """An epoch passes over each --data this many times, in the order given; the default is once."""
    max_items: PositiveInt | None = None
    """If set, training uses at most this many items of each --data, so that a short run reuses cached features."""
    calibration_items: NonNegativeInt = 4096
    """The head of a pretrained or truncated tower is fitted on this many items before the first step."""
    validation_items: NonNegativeInt = 256
    """This many items of each --data, but at most a tenth of it, are held out for validation."""
    patience: PositiveInt | None = 3
    """Training stops after this many validations without a lower loss and keeps the best model; null disables it."""
    text_clip_norm: PositiveFloat = 1.0
    """The text tower's gradient norm is clipped to this value, before `train.clip_norm` is applied."""
    eval_data: tuple[Path, ...] = ()
    """The images and captions of these evaluation sets are excluded from training."""
    train: TrainConfig = TrainConfig(pretrained_lr_scale=0.2)

    @property
    def models(self) -> dict[str, str]:
        """The pretrained models that the recipe names, by recipe key."""
        keys = ("teacher", "image.warm_start", "image.timm", "text.pretrained")
        sources = (self.teacher, self.image.warm_start, self.image.timm, self.text.pretrained)
        return {key: source for key, source in zip(keys, sources) if source}

    @model_validator(mode="after")
    def _check_trainable(self) -> Self:
        if self.freeze.image == self.freeze.text == "all":
            raise ValueError("freeze.image and freeze.text cannot both be all")
        return self
