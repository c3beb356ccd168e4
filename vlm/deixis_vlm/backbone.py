"""The pretrained backbone of a VLM: a vision encoder, and the heads that predict its teachers' features."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from torch import nn

from deixis_core.nn.config import EncoderConfig, FeatureHeadConfig
from deixis_core.nn.encoder import Encoder
from deixis_core.nn.feature_head import FeatureHead
from deixis_core.pretrained import hub
from deixis_core.pretrained.vision import load_vit
from deixis_core.serialization.model_card import ModelCard, get_public_name
from deixis_core.serialization.model_directory import ModelDirectory
from deixis_core.serialization.weights import SkipWeightInit, load_weights_strictly

ADDED_POOLS = ("text_experts", "shared_experts")
"""The names of the expert pools that the VLM adds to each fusion block."""


def open_student(source: str | Path) -> ModelDirectory:
    """Open the student in `source` or, if it holds a grounder and no student, that grounder."""
    if not (hub.resolve_model(source) / "student").is_dir():
        directory = ModelDirectory.open(source)
        if directory.kind == "grounder":
            return directory
    return ModelDirectory.open(source, "student")


@dataclass(frozen=True)
class Backbone:
    encoder: Encoder
    heads: dict[str, FeatureHead] = field(default_factory=dict)
    card: ModelCard = field(default_factory=ModelCard)

    @classmethod
    def load(cls, source: str | Path) -> "Backbone":
        """Load a student, a grounder's encoder, or a stock SigLIP, SigLIP2, DINOv2 or DINOv3, by path or hub id."""
        return cls._load_student(source) if ModelDirectory.is_deixis_model(source) else cls._load_stock_vit(str(source))

    @classmethod
    def _load_student(cls, source: str | Path) -> "Backbone":
        directory = open_student(source)
        card, weights = directory.parse_config(ModelCard, "card"), directory.load_weights()
        if directory.kind == "grounder":
            directory = replace(directory, settings=directory.settings["vlm"])
            prefixes = ("vlm.encoder.", "vlm.heads.")
            weights = {name.removeprefix("vlm."): each for name, each in weights.items() if name.startswith(prefixes)}
        with SkipWeightInit():
            encoder = Encoder(directory.parse_config(EncoderConfig, "encoder"))
            heads = {
                name: FeatureHead(encoder.config.width, FeatureHeadConfig.model_validate(settings))
                for name, settings in directory.settings.get("heads", {}).items()
            }
        # The summary shortcut predicts a whole-image feature, which a grounder does not use.
        unused_modules = {"summary_shortcut", *ADDED_POOLS}
        weights = {name: each for name, each in weights.items() if unused_modules.isdisjoint(name.split("."))}
        load_weights_strictly(
            nn.ModuleDict({"encoder": encoder, "heads": nn.ModuleDict(heads)}), weights, directory.path
        )
        return cls(encoder, heads, card)

    @classmethod
    def _load_stock_vit(cls, source: str) -> "Backbone":
        vit, card = load_vit(source), ModelCard(sources=(get_public_name(source),))
        if vit.pooler is None:
            return cls(vit.encoder, card=card)
        config = FeatureHeadConfig(source=source, width=vit.width, pooler=vit.pooler.config, shortcuts=True)
        head = FeatureHead(vit.width, config)
        head.pooler = vit.pooler
        head.init_identity()
        return cls(vit.encoder, {"siglip2": head}, card)

    @property
    def aligned_head(self) -> str | None:
        """The name of the head whose features are aligned with a SigLIP text tower, if there is one."""
        return next((name for name, head in self.heads.items() if head.pooler is not None), None)
