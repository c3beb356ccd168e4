"""Builds the student's towers from a recipe."""

import copy
from collections.abc import Sequence
from typing import Any

from deixis_core.errors import UserError
from deixis_core.nn.encoder import Encoder
from deixis_core.pretrained import hub
from deixis_core.pretrained.vision import load_vit
from deixis_core.serialization.files import read_text
from deixis_core.serialization.model_card import ModelCard, get_public_name
from deixis_core.serialization.model_directory import ModelDirectory
from deixis_core.serialization.weights import load_weights_strictly
from deixis_distill.clip.config import ClipRecipe, ImageSpec, ImageTowerConfig, LayerCount, TextSpec, TextTowerConfig
from deixis_distill.clip.image_towers import ImageTower
from deixis_distill.clip.model import TOKENIZER_FILE, Clip
from deixis_distill.clip.teacher import build_encoder_tower
from deixis_distill.clip.text_towers import TextTower
from deixis_distill.clip.vocabulary import trim_vocabulary
from deixis_distill.open_clip_models import (
    TRUNK_PREFIX,
    OpenClipCheckpoint,
    add_timm_arguments,
    import_timm,
    make_timm_config,
    read_timm,
)
from deixis_distill.student import Student

_MAX_BERT_LENGTH = 77


def build_student(recipe: ClipRecipe, teacher: Clip, captions: Sequence[str]) -> Clip:
    """Build the untrained student. `captions` determine which characters a trimmed vocabulary keeps."""
    image, text = _build_image_tower(recipe.image, teacher), _build_text_tower(recipe.text, teacher, captions)
    sources = (recipe.image.warm_start, recipe.image.timm if image.is_pretrained else None, recipe.text.pretrained)
    card = ModelCard(sources=tuple(map(get_public_name, filter(None, sources)))).inherit_from(teacher.config.card)
    return Clip(teacher.config.width, image, text, float(teacher.logit_scale), card)


def _build_image_tower(config: ImageTowerConfig, teacher: Clip) -> ImageTower:
    width = teacher.config.width
    if config.teacher_layers is not None:
        tower = ImageTower.build(_truncate_spec(teacher.image, config.teacher_layers), width)
        return _load_teacher_weights(teacher.image.state_dict(), tower)
    # The student must see the same crop as the teacher.
    transform = {"size": config.size, "resize_mode": teacher.config.image.resize_mode}
    if config.timm is not None:
        return _build_timm_tower(config.timm, width, transform)
    if config.warm_start is None:
        assert config.encoder is not None
        encoder = Encoder(config.encoder)
    elif ModelDirectory.is_deixis_model(config.warm_start):
        encoder = Student.from_pretrained(config.warm_start, "cpu").encoder
    else:
        encoder = load_vit(config.warm_start).encoder
    if not encoder.config.class_token:
        raise UserError(
            "The image tower needs a class token. For a SigLIP's tower_cfg tower, set image.teacher_layers."
        )
    pooler = copy.deepcopy(getattr(teacher.image, "pooler", None)) if config.warm_start else None
    tower = build_encoder_tower(encoder, pooler, width, **transform)
    tower.is_pretrained = config.warm_start is not None
    return tower


def _build_timm_tower(source: str, width: int, transform: dict[str, Any]) -> ImageTower:
    timm = import_timm()
    if timm.is_model(source) and "/" not in source:
        defaults = timm.get_pretrained_cfg(source) or timm.models.PretrainedCfg()
        checkpoint = OpenClipCheckpoint({"vision_cfg": make_timm_config(source)}, vars(defaults), weights={})
    elif pretrained := read_timm(hub.resolve_model(source)):
        checkpoint = pretrained
    else:
        raise UserError(f"{source} is not a timm model. Check image.timm.")
    vision, statistics = checkpoint.settings["vision_cfg"] | {"image_size": transform["size"]}, checkpoint.preprocessing
    if vision["timm_model_name"].startswith(("vit", "deit", "eva")):
        vision = add_timm_arguments(vision, dynamic_img_size=True, dynamic_img_pad=True)
    spec = ImageSpec(
        kind="open_clip", settings={"vision_cfg": vision}, mean=statistics["mean"], std=statistics["std"], **transform
    )
    tower = ImageTower.build(spec, width)
    if checkpoint.weights:
        load_weights_strictly(tower.network.trunk, checkpoint.get_weights(TRUNK_PREFIX), source)
        tower.is_pretrained = True
    return tower


def _build_text_tower(config: TextTowerConfig, teacher: Clip, captions: Sequence[str]) -> TextTower:
    width = teacher.config.width
    if config.teacher_layers is not None:
        tokenizer = teacher.text.tokenizer and teacher.text.tokenizer.to_str()
        spec, weights = _truncate_spec(teacher.text, config.teacher_layers), teacher.text.state_dict()
        if config.vocabulary is not None:
            tokenizer, kept_ids = trim_vocabulary(
                tokenizer if spec.kind == "siglip" else None, config.vocabulary, captions
            )
            # The tower uses neither id, and transformers would warn that their defaults exceed vocab_size.
            overrides = {"vocab_size": len(kept_ids), "bos_token_id": None, "eos_token_id": None}
            spec = spec.model_copy(update={"settings": spec.settings | overrides})
            weights |= {name: table[kept_ids] for name, table in weights.items() if "token_embedding" in name}
        return _load_teacher_weights(weights, TextTower.build(spec, width, tokenizer))
    if (shape := config.transformer) is not None:
        text_cfg = shape.model_dump(exclude={"length"}) | {"heads": shape.width // 32, "context_length": shape.length}
        spec = TextSpec(kind="open_clip", settings={"text_cfg": text_cfg}, length=shape.length)
        return TextTower.build(spec, width, None)
    assert config.pretrained is not None
    model = hub.load_text_encoder(config.pretrained)
    length = min(_MAX_BERT_LENGTH, model.config.max_position_embeddings - 2)
    spec = TextSpec(
        kind="bert", settings=hub.get_model_settings(model), length=length, pad_id=model.config.pad_token_id or 0
    )
    tower = TextTower.build(spec, width, read_text(hub.resolve_model(config.pretrained) / TOKENIZER_FILE))
    load_weights_strictly(tower.network, model.state_dict(), config.pretrained)
    tower.is_pretrained = True
    return tower


def _truncate_spec(tower: ImageTower | TextTower, layers: LayerCount) -> Any:
    """Return the spec of `tower` with only its first `layers` layers."""
    if layers == "all":
        return tower.spec
    if layers > len(tower.layers):
        raise UserError(f"teacher_layers is {layers}, but that tower has {len(tower.layers)}. Lower it.")
    settings = copy.deepcopy(tower.spec.settings)
    tower_cfg = settings.get("encoder") or settings.get("vision_cfg") or settings.get("text_cfg")
    if tower_cfg is None:
        settings["num_hidden_layers"] = layers
    elif tower_cfg.get("timm_model_name", "").startswith(("vit", "eva")):
        tower_cfg |= add_timm_arguments(tower_cfg, depth=layers)
    elif tower_cfg.get("timm_model_name") or not isinstance(tower_cfg.get("layers", 12), int):
        raise UserError("teacher_layers requires a transformer. Set image.timm or image.warm_start instead.")
    else:
        tower_cfg["layers"] = layers
    return tower.spec.model_copy(update={"settings": settings})


def _load_teacher_weights(weights: dict[str, Any], tower: Any) -> Any:
    load_weights_strictly(tower, {name: weights[name] for name in tower.state_dict()}, "the teacher")
    tower.is_pretrained = True
    return tower
