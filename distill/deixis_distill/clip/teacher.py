"""Loads a pretrained CLIP or SigLIP as two towers."""

from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from deixis_core.errors import UserError
from deixis_core.nn.encoder import Encoder
from deixis_core.nn.pooler import Pooler
from deixis_core.pretrained import hub
from deixis_core.pretrained.text import read_tokenizer
from deixis_core.pretrained.vision import load_vit
from deixis_core.serialization.files import read_json
from deixis_core.serialization.model_card import ModelCard, get_public_name
from deixis_core.serialization.weights import SkipWeightInit, load_weights_strictly
from deixis_distill.clip.config import ImageSpec, TextSpec
from deixis_distill.clip.image_towers import ImageTower
from deixis_distill.clip.model import Clip
from deixis_distill.clip.text_towers import TextTower
from deixis_distill.open_clip_models import OpenClipCheckpoint, read_open_clip

_NAFLEX_SIDE = 256


def load_clip_teacher(source: str) -> Clip:
    """Load the frozen model at a Hub id or directory, in transformers or open_clip format, on the CPU."""
    directory = hub.resolve_model(source)
    with SkipWeightInit():
        checkpoint = read_open_clip(directory)
        width, image, text, scale = _load_open_clip(directory, checkpoint) if checkpoint else _load_transformers(source)
    image.is_pretrained = text.is_pretrained = True
    return (
        Clip(width, image, text, float(scale), ModelCard(sources=(get_public_name(source),)))
        .eval()
        .requires_grad_(False)
    )


def build_encoder_tower(encoder: Encoder, pooler: Pooler | None, width: int, **transform: Any) -> ImageTower:
    """Wrap `encoder` in a tower with embeddings of `width`. `transform` holds further fields of `ImageSpec`."""
    config = encoder.config
    if (size := transform["size"]) % config.patch_size:
        raise UserError(f"image.size is {size}. Make it a multiple of the patch size, {config.patch_size}.")
    settings = {"encoder": config.model_dump(mode="json"), "pooler": pooler and pooler.config.model_dump()}
    spec = ImageSpec(kind="encoder", settings=settings, mean=config.pixel_mean, std=config.pixel_std, **transform)
    with torch.device("meta"):
        tower = ImageTower.build(spec, width)
    tower.network, tower.pooler = encoder, pooler  # type: ignore[assignment]
    for layer in tower.get_head_layers():
        layer.to_empty(device="cpu").reset_parameters()
    return tower


def _load_transformers(source: str) -> tuple[int, ImageTower, TextTower, Tensor]:
    directory = hub.resolve_model(source)
    family = read_json(directory / "config.json").get("model_type")
    if family not in ("clip", "siglip", "siglip2"):
        raise UserError(f"{source} is a {family} model. Give a CLIP or SigLIP with both of its towers.")
    from transformers import AutoModel

    model = hub.load_pretrained(AutoModel, directory, dtype=torch.float32)
    vision = hub.remove_unsafe_keys(model.config.vision_config.to_dict())
    text_cfg = hub.remove_unsafe_keys(model.config.text_config.to_dict())
    resample = read_json(directory / "preprocessor_config.json").get("resample")
    interpolation = "bilinear" if resample == Image.Resampling.BILINEAR else "bicubic"
    transform = {"size": vision.get("image_size", _NAFLEX_SIDE), "interpolation": interpolation}
    tokenizer, pad_id = read_tokenizer(directory)
    kind: Any = family.removesuffix("2")
    spec = TextSpec(
        kind=kind, settings=text_cfg, length=text_cfg["max_position_embeddings"], pad_id=pad_id, clean="lower"
    )
    width = model.config.projection_dim if family == "clip" else vision["hidden_size"]
    text = TextTower.build(spec, width, tokenizer)
    if family == "clip":
        mean, std = hub.read_pixel_statistics(directory)
        image = ImageTower.build(ImageSpec(kind="clip", settings=vision, mean=mean, std=std, **transform), width)
        _copy_tower(model, ("vision_model.", "visual_projection."), image.network, source)
    else:
        vit = load_vit(source)
        transform["size"] -= transform["size"] % vit.patch_size
        image = build_encoder_tower(vit.encoder, vit.pooler, width, resize_mode="squash", **transform)
    _copy_tower(model, ("text_model.", "text_projection."), text.network, source)
    return width, image, text, model.logit_scale


def _copy_tower(model: nn.Module, prefixes: tuple[str, str], network: nn.Module, origin: str) -> None:
    """Copy one tower's weights. Depending on the transformers version, a standalone tower drops the first prefix."""
    dropped = "" if hasattr(network, prefixes[0][:-1]) else prefixes[0]
    weights = {name.removeprefix(dropped): w for name, w in model.state_dict().items() if name.startswith(prefixes)}
    load_weights_strictly(network, weights, origin)


def _load_open_clip(directory: Path, checkpoint: OpenClipCheckpoint) -> tuple[int, ImageTower, TextTower, Tensor]:
    settings, transform, weights = checkpoint
    width, vision, text_cfg = settings["embed_dim"], settings["vision_cfg"], settings["text_cfg"]
    shared = {"quick_gelu": settings.get("quick_gelu", False)}
    size = vision.get("image_size", 224)
    if not isinstance(size, int) or transform.get("resize_mode") == "longest" or text_cfg.get("tokenizer_mode"):
        raise UserError(f"{directory} uses non-square or padded images, or a tokenizer_mode. Choose another teacher.")
    transform = {key: transform[key] for key in transform.keys() & {"mean", "std", "resize_mode", "interpolation"}}
    image_spec = ImageSpec(kind="open_clip", settings=shared | {"vision_cfg": vision}, size=size, **transform)
    tokenizer, pad_id = read_tokenizer(directory) if text_cfg.get("hf_tokenizer_name") else (None, None)
    clean = (text_cfg.get("tokenizer_kwargs") or {}).get("clean", "whitespace")
    length = text_cfg.get("context_length", 77)
    spec = TextSpec(
        kind="open_clip", settings=shared | {"text_cfg": text_cfg}, length=length, pad_id=pad_id, clean=clean
    )
    image, text = ImageTower.build(image_spec, width), TextTower.build(spec, width, tokenizer)
    load_weights_strictly(image.network, checkpoint.get_weights("visual."), directory)
    load_weights_strictly(text.network, checkpoint.get_weights("text."), directory)
    return width, image, text, weights["logit_scale"]
