"""Recipe settings for generated expressions and pseudo-labels."""

from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from deixis_core.config import Config

ExpressionKind = Literal[
    "class",
    "attribute",
    "position",
    "order",
    "depth",
    "size",
    "relation",
    "plural",
    "absent",
    "region",
    "negation",
    "description",
    "near miss",
]
_DEFAULT_KINDS: dict[ExpressionKind, float] = {
    "class": 3.5,
    "attribute": 6,
    "position": 5,
    "order": 1,
    "depth": 1.5,
    "size": 1,
    "relation": 3,
    "plural": 0.5,
    "absent": 2,
    "region": 0,
    "negation": 0,
    "description": 0,
    "near miss": 0,
}


class LabellerConfig(Config):
    model: str = "google/siglip2-base-patch16-224"
    """This hub id or directory names the SigLIP2 model that classifies color, clothing, age, pose and material."""
    crop_size: PositiveInt = 224
    """Each object is cropped and resized to a square with this side, in pixels. Below 176, accuracy drops sharply."""
    min_area: float = Field(default=0.02, ge=0, le=1)
    """A class is labeled in an image only if its largest object covers this fraction of the image."""
    max_images: NonNegativeInt | None = None
    """At most this many images are labeled, first those with several objects of a class, or all if it is null."""


class RegionsConfig(Config):
    detector: str = "google/owlvit-base-patch32"
    """This hub id or directory names the OWL-ViT model that finds parts, clothing, stuff and unlisted objects."""
    detector_size: PositiveInt = 768
    """The detector sees each image as a square with this side, in pixels, rounded to whole patches."""
    region_photos: NonNegativeInt | None = None
    """The detector runs on at most this many images, or on all of them if it is null."""
    segmenter: str = "facebook/sam2.1-hiera-tiny"
    """This hub id or directory names the SAM 2 model that predicts masks for boxes that have none."""
    segmenter_size: int = Field(default=448, ge=64, le=1024, multiple_of=32)
    """The segmenter sees each image as a square with this side, in pixels."""
    mask_photos: NonNegativeInt | None = None
    """The segmenter runs on at most this many images, or on all of them if it is null."""
    weight: PositiveInt = 1
    """An epoch shows each image that has regions this many times."""

    @model_validator(mode="before")
    @classmethod
    def _drop_point_grid_keys(cls, settings: Any) -> Any:
        """Recipes stored by 0.3.0 configure a point-grid search, which the detector replaces."""
        if not isinstance(settings, dict):
            return settings
        removed_keys = ("points_per_side", "namer", "namer_size", "crop_size")
        return {key: value for key, value in settings.items() if key not in removed_keys}


class ExpressionsConfig(Config):
    per_image: PositiveInt = 16
    """At most this many expressions share one forward pass over an image."""
    more_sentences: NonNegativeInt = 0
    """This many dataset sentences are used beyond `per_image`, which costs less than showing their image again."""
    caption_phrases: NonNegativeInt = 2
    """At most this many of `per_image` come from the image's captions, if a `--data` file has any."""
    kinds: dict[ExpressionKind, NonNegativeFloat] = _DEFAULT_KINDS
    """Each kind of expression is generated from detection labels in proportion to its weight here."""
    rivals_weight: PositiveInt = 2
    """An epoch shows each image that has several large objects of one class this many times."""
    sentences_weight: PositiveInt = 1
    """An epoch shows each image that has sentences this many times. The repeats of the three weights add up."""
    mirror: bool = True
    """Half of the training views are flipped horizontally, with left and right exchanged in their texts."""
    labeller: LabellerConfig | None = None
    """These settings add pseudo-labeled attributes to the objects, and null turns that off."""
    regions: RegionsConfig | None = None
    """These settings add pseudo-labeled regions, absent nouns and masks, and null turns that off."""

    @property
    def models(self) -> dict[str, str]:
        """The pretrained models that pseudo-labeling loads, by their keys in a recipe."""
        models = {"expressions.labeller.model": self.labeller.model} if self.labeller else {}
        if self.regions and self.regions.region_photos != 0:
            models["expressions.regions.detector"] = self.regions.detector
        if self.regions and self.regions.mask_photos != 0:
            models["expressions.regions.segmenter"] = self.regions.segmenter
        return models

    @model_validator(mode="after")
    def _validate_kinds(self) -> Self:
        if not any(self.kinds.values()):
            raise ValueError("give at least one of the kinds a weight above 0")
        return self
