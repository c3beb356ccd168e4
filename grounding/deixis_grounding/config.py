"""The configuration of a grounder, and the recipe that trains one. An ONNX export reads them without torch."""

from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from deixis_core.config import Config
from deixis_core.data.config import Resolution
from deixis_core.nn.config import EncoderConfig
from deixis_core.serialization.model_card import ModelCard
from deixis_core.training.config import TrainConfig
from deixis_grounding.data.config import LabelsConfig
from deixis_grounding.expressions.config import ExpressionsConfig
from deixis_vlm.config import TEACHER, FusionConfig, VlmConfig

BASE_HEAD_SET = "base"
MAX_RESOLUTION = 1536
MASK_CELLS_PER_PATCH = 4
MASKED_LOGIT = -1e4
"""A finite substitute for minus infinity, so that a fully masked row still has a softmax."""

HeadSetName = Annotated[str, Field(pattern=r"^finetuned-[1-9]\d{0,3}$")]


class HeadConfig(Config):
    kind: Literal["voting", "regions"] = "voting"
    """The `regions` head generalizes to any word that SigLIP knows. The `voting` head knows only the training words."""
    width: Annotated[int, Field(gt=0, le=2048, multiple_of=32)] = 256
    """The head has this many channels."""
    layers: int = Field(default=2, ge=1, le=32)
    """This many transformer blocks rescore the candidates of a query jointly."""
    candidates: int = Field(default=24, ge=1, le=1024)
    """Each query scores this many boxes. A prediction holds at most as many, or half as many with `regions`."""
    training_candidates: int = Field(default=96, ge=1, le=1024)
    """The region head keeps this many proposals in training, in place of `candidates`."""
    shortlist: int = Field(default=12, ge=1, le=256)
    """The region head reranks this many of each query's top proposals."""
    neck_layers: int = Field(default=2, ge=0, le=32)
    """The region head's neck has this many convolution blocks."""
    neck_blocks: int = Field(default=0, ge=0, le=32)
    """The region head's neck has this many transformer blocks, after the convolutions."""
    pixel_stem: bool = False
    """The region head's neck adds four convolutions on the pixels, which help with small objects."""
    refiners: tuple[Literal["votes", "samples"], ...] = Field(
        default=("samples", "samples"), min_length=1, max_length=8
    )
    """The region head applies these box refiners in turn: `votes` of nearby patches, or `samples` of a finer map."""
    embeds_patches: bool = False
    """The region head compares a text with each patch of a box, in addition to the box's pooled embedding."""
    fuses_boxes: bool = False
    """At inference, the region head averages the proposals on one object, weighted by their scores."""
    text_styles: bool = False
    """The region head is told whether each text is a literal name or a referring expression."""
    exemplars: bool = False
    """The region head also learns to find objects from example boxes."""
    dropout: float = Field(default=0.0, ge=0, lt=1)
    """The region head applies this dropout to the token and region features that it matches."""
    mask_width: int = Field(default=32, ge=1, le=512)
    """The mask head's feature map has this many channels."""
    mask_layers: int = Field(default=1, ge=1, le=16)
    """The mask head applies this many convolutions to its feature map."""

    @property
    def instance_limit(self) -> int:
        """The maximum number of instances of one query. Some proposals always lie on the same object, or on none."""
        return max(1, self.candidates // 2) if self.kind == "regions" else self.candidates

    def add_detail_layers(self) -> Self:
        """Return a copy with the layers that a fine-tuned head adds, because users' classes are often small."""
        return self.model_copy(update={"pixel_stem": True, "neck_layers": max(self.neck_layers, 2)})


class HeadSetConfig(Config):
    head: HeadConfig
    resolution: Resolution
    classes: tuple[str, ...] = ()
    """Texts that name these classes are routed to this head set."""
    logit_bias: float = 0.0
    """This is added to the head set's logits, so that the model's one threshold suits every head set."""
    has_own_blocks: bool = False
    """The head set runs its own copy of the VLM's fusion blocks."""
    prototype_shape: tuple[PositiveInt, PositiveInt] | None = None
    """The head set stores class prototypes of this shape."""


class GrounderConfig(Config):
    vlm: VlmConfig
    head: HeadConfig
    resolution: Resolution
    card: ModelCard = ModelCard()
    threshold: float = Field(default=0.5, ge=0, le=1)
    has_masks: bool = True
    """False if no training sample had a mask. An instance's mask is then its filled box."""
    vocabulary_size: NonNegativeInt = 0
    """The region head's background vocabulary has this many nouns."""
    prior_share: float = Field(default=0.0, ge=0, le=1)
    """The recipe key of this name. It applies to the base head set alone."""
    base_classes: tuple[str, ...] = ()
    """The base head set was trained on these class names."""
    finetuned_head_sets: dict[HeadSetName, HeadSetConfig] = {}  # noqa: RUF012  # pydantic copies the default.
    """No class belongs to more than one of them."""

    @property
    def head_sets(self) -> dict[str, HeadSetConfig]:
        """All head sets by name. The first is the base head set, which has this config's `head` and `resolution`."""
        return {BASE_HEAD_SET: HeadSetConfig(head=self.head, resolution=self.resolution)} | self.finetuned_head_sets


class LossConfig(Config):
    point: NonNegativeFloat = 1.0
    """This weights the loss on the first-stage logits: of the patches, or of all regions."""
    box: NonNegativeFloat = 2.0
    """This weights the voting head's L1 and generalized IoU loss."""
    proposal: NonNegativeFloat = 1.0
    """This weights the region head's loss on the anchors' boxes and objectness."""
    refinement: NonNegativeFloat = 1.0
    """This weights the region head's loss on the refined boxes and their predicted IoU."""
    naming: NonNegativeFloat = 1.0
    """This weights the region head's classification loss, of class names against all regions."""
    exemplar: NonNegativeFloat = 1.0
    """This weights the region head's loss on example prompts."""
    score: NonNegativeFloat = 1.0
    """This weights the loss on the final instance scores."""
    mask: NonNegativeFloat = 1.0
    """This weights the cross-entropy and Dice loss on masks."""
    gram: NonNegativeFloat = 1.0
    """This weights Gram anchoring to the initial encoder, and 0 disables it."""
    feature: NonNegativeFloat = 0.0
    """This weights the cosine distance between each patch feature and the initial encoder's."""


class LoraConfig(Config):
    rank: PositiveInt = 8
    """The update to each matrix and each expert has this rank."""
    alpha: PositiveInt = 16
    """Updates are scaled by alpha / rank."""


class GroundingRecipe(Config):
    # `resolve_auto_settings` may replace a null in these keys.
    AUTOMATIC_KEYS: ClassVar = ("specialist", "tune_encoder", "resolution", "variants")

    task: Literal["grounding"] = "grounding"
    student: str | None = None
    """The model is built on this student, stock SigLIP2 or DINO: a directory or a hub id. A pipeline fills it in."""
    encoder: EncoderConfig | None = None
    """The model is built on this randomly initialized encoder instead."""
    init: str | None = None
    """This trained grounder is fine-tuned instead. It keeps its `vlm` and `head`."""
    specialist: bool | None = False
    """With `init`, true trains a fine-tuned head set for the data's classes and leaves all other answers unchanged.
    With null, that is done if the data has class labels and no sentences."""
    head_set: HeadSetName | None = None
    """With `init`, training continues from this fine-tuned head set. On class labels it is trained in place, and on
    sentences it replaces the base head set. With null, it is chosen from the data."""
    fit_to_data: bool = False
    """With `init`, `resolution` and `variants` are chosen from the data where they are null."""
    tune_encoder: bool | None = True
    """With false, the pretrained encoder is frozen whatever `train.pretrained_lr_scale` is. With null, it trains on a
    GPU and is frozen on a CPU."""
    gpu_batch_factor: int = Field(default=1, ge=1, le=64)
    """On a GPU, `train.tokens` is multiplied by this. Setting `train.tokens` yourself resets it to 1."""
    rehearsal_photos: NonNegativeInt = 1000
    """With `init` and sentences alone, the initial model pseudo-labels up to this many images with its classes, and
    training replays those labels to prevent forgetting."""
    lora: LoraConfig | None = None
    """With `init`, the fusion blocks get low-rank adapters, which train with the head and are merged at the end."""
    vlm: FusionConfig | None = None
    """These are the settings of the VLM. With null, they are those of `init`, or the defaults."""
    head: HeadConfig | None = None
    """These are the settings of the head. With null, they are those of `init`, or the defaults."""
    background_nouns: int | None = Field(default=None, ge=1, le=955)
    """A new region head measures each text against this many built-in nouns. With null, it uses all of them."""
    prior_share: float | None = Field(default=None, ge=0, le=1)
    """At inference, the region head moves a logit this fraction of the way down to SigLIP's calibrated similarity,
    which helps with unseen words. With null, it is that of `init`, or 0."""
    resolution: Resolution | None = None
    """The model sees images at this size. With null, it is chosen by `fit_to_data`, or is that of `init`, or is from
    384² to 448² pixels."""
    scales: tuple[PositiveFloat, ...] = Field(default=(1.0,), min_length=1, max_length=16)
    """Training batches take these multiples of the resolution's side in turn."""
    scale_jitter: float = Field(default=0.0, ge=0, lt=1)
    """Training also shrinks the side by this fraction in a third of the batches, and by half of it in another third."""
    crop: float = Field(default=0.0, ge=0, lt=1)
    """Training crops up to this fraction off the sides of half of the images. A crop keeps every sentence's target."""
    mosaic: float = Field(default=0.0, ge=0, le=1)
    """At the largest of `scales`, an image without sentences becomes a mosaic of four with this probability."""
    variants: PositiveInt | None = None
    """Each image has this many fixed augmentations, so that cached features serve later epochs. With null, every
    augmentation is new."""
    redraws: bool = False
    """With `variants`, an image's expressions are resampled in each epoch from texts that are already encoded."""
    labels: LabelsConfig = LabelsConfig()
    """These settings resolve ambiguous label files."""
    expressions: ExpressionsConfig = ExpressionsConfig()
    """These settings control the texts that are generated from boxes, and the pseudo-labels that they use."""
    loss: LossConfig = LossConfig()
    """These are the weights of the loss terms."""
    data_weights: tuple[PositiveFloat, ...] = ()
    """An epoch passes over each --data this many times, once by default. A shared image takes the largest weight."""
    validation_images: NonNegativeInt = 300
    """This many training images, and at most a tenth of them, are held out for validation."""
    eval_data: tuple[Path, ...] = ()
    """The images of these evaluation sets are excluded from training."""
    train: TrainConfig = TrainConfig()
    """These are the settings of the training loop and the optimizer."""

    @model_validator(mode="after")
    def _validate_combinations(self) -> Self:
        if sum(start is not None for start in (self.student, self.encoder, self.init)) > 1:
            raise ValueError("set only one of student, encoder and init")
        for key in ("lora", "specialist", "head_set"):
            if getattr(self, key) and (self.student or self.encoder):
                raise ValueError(f"{key} adapts a trained grounder, so set init instead of student or encoder")
        is_regions = self.head is not None and self.head.kind == "regions"
        if self.init is None and is_regions and not (self.resolution and self.resolution.square):
            raise ValueError("the region head needs resolution.square=true")
        if self.init is None and self.vlm and self.vlm.window and not is_regions:
            raise ValueError("vlm.window needs the region head")
        if self.resolution and self.resolution.max_pixels * max(self.scales) ** 2 > 4 * MAX_RESOLUTION**2:
            raise ValueError(f"resolution.max_pixels, at the largest of scales, cannot exceed {4 * MAX_RESOLUTION**2}")
        if self.mosaic and self.variants:
            raise ValueError("a mosaic is never the same twice, so set variants=null or mosaic=0")
        return self

    @property
    def models(self) -> dict[str, str]:
        """The pretrained models that the recipe names, by key, other than the one that it starts from."""
        text = self.vlm and self.vlm.text_encoder
        models = {"vlm.text_encoder": text} if text and text != TEACHER and self.init is None else {}
        return models | self.expressions.models
