"""Configs of a distillation run and of the student that it writes."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from deixis_core.config import Config
from deixis_core.data.config import Resolution
from deixis_core.nn.config import EncoderConfig, ExpertsConfig, FeatureHeadConfig
from deixis_core.serialization.model_card import ModelCard
from deixis_core.training.config import TrainConfig

TeacherName = Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9_-]*$")]


class StudentConfig(Config):
    encoder: EncoderConfig
    heads: dict[TeacherName, FeatureHeadConfig]
    resolution: Resolution
    card: ModelCard = ModelCard()


class WarmStartConfig(Config):
    source: str
    """The student copies the SigLIP, SigLIP2, DINOv2 or DINOv3 ViT at this Hub id or directory."""
    experts: ExpertsConfig | None = ExpertsConfig(count=8, active=2, width=128)
    """These routed experts are added in parallel to each copied feed-forward layer; null adds none."""
    dense_layers: NonNegativeInt = 0
    """This many bottom blocks get no experts."""
    experts_norm: bool = True
    """If true, the added experts normalize their input to unit RMS."""
    train_shortcuts: bool = True
    """If true, the linear shortcuts to teachers other than `source` train at the full learning rate."""


class LossConfig(Config):
    summary: NonNegativeFloat = 1.0
    """This weights the cosine distance between the student's and the teacher's summary vectors."""
    patch: NonNegativeFloat = 1.0
    """This weights the mean squared error of the patch features."""
    registers: NonNegativeFloat = 1.0
    """This weights the mean squared error of the register tokens."""
    relational: NonNegativeFloat = 1.0
    """This weights the relational loss on pairwise distances between summary vectors."""
    relation: Literal["none", "rkd", "arkd"] = "arkd"
    """This selects the relational loss: none, symmetric (RKD) or asymmetric (ARKD)."""
    phi_s: bool = True
    """If true, patch targets are standardized with PHI-S."""


class SizeMix(Resolution):
    weight: PositiveFloat = 1.0
    """An image is given this resolution with a probability proportional to this weight."""
    data: tuple[PositiveInt, ...] = ()
    """The resolution applies to these --data arguments, counted from 1, or by default to all of them."""


class DistillRecipe(Config):
    task: Literal["distill"] = "distill"
    teachers: dict[TeacherName, str | None]
    """This maps each head's name to its teacher's Hub id or directory; null removes an inherited teacher."""
    encoder: EncoderConfig | None = None
    """If set, the student has this architecture and starts from random weights."""
    warm_start: WarmStartConfig | None = None
    """If set, the student starts as a copy of a pretrained ViT."""
    init: str | None = None
    """If set, training continues from the student at this directory or Hub id."""
    head_widths: dict[TeacherName, PositiveInt] = Field(default_factory=dict)
    """This sets the hidden width of new heads, by teacher name. The default is the teacher's width."""
    sizes: tuple[SizeMix, ...] = Field(default=(SizeMix(),), min_length=1)
    """Each time an image is loaded, one of these resolutions is sampled. A --data with no resolution is skipped."""
    data_weights: tuple[PositiveFloat, ...] = ()
    """An epoch passes over each --data this many times, in the order given; the default is once."""
    teacher_cache: Path | None = None
    """If set, the teachers' features are cached in this directory for later epochs and later runs."""
    loss: LossConfig = LossConfig()
    calibration_images: PositiveInt = 512
    """PHI-S and a warm start's heads are fitted on this many images before the first step."""
    validation_images: NonNegativeInt = 64
    """This many images, but at most a tenth of the data, are held out to measure agreement with the teachers."""
    max_images: PositiveInt | None = None
    """If set, training uses a random subset of this size, so that a short run reuses cached teacher features."""
    eval_data: tuple[Path, ...] = ()
    """The images of these evaluation sets are excluded from training."""
    train: TrainConfig = TrainConfig()

    @property
    def teacher_sources(self) -> dict[str, str]:
        return {name: source for name, source in self.teachers.items() if source is not None}

    @property
    def models(self) -> dict[str, str]:
        """The pretrained models that the recipe names, by recipe key."""
        teachers = {f"teachers.{name}": source for name, source in self.teacher_sources.items()}
        return teachers | ({"warm_start.source": self.warm_start.source} if self.warm_start else {})

    def get_sizes(self, source_index: int) -> list[SizeMix]:
        """Return the resolutions that apply to a --data argument, given its zero-based index."""
        return [size for size in self.sizes if not size.data or source_index + 1 in size.data]

    @property
    def has_initialization(self) -> bool:
        return any((self.encoder, self.warm_start, self.init))

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if sum(start is not None for start in (self.encoder, self.warm_start, self.init)) > 1:
            raise ValueError("set only one of encoder, warm_start and init, and the others to null")
        if self.encoder is not None and not self.encoder.class_token:
            raise ValueError("a student trained from scratch needs encoder.class_token=true")
        if not self.teacher_sources or self.teachers.keys() & {"student", "ensemble", "paths"}:
            raise ValueError("name at least one teacher, and none of them student, ensemble or paths")
        if unknown := self.head_widths.keys() - self.teachers.keys():
            raise ValueError(f"head_widths names {unknown.pop()}, which is not one of the teachers")
        return self
