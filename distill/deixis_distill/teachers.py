"""Loads teachers. transformers ViTs run packed in our encoder; timm and open_clip ViTs run unmodified, per grid."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deixis_core.data.packing import ImagePack, stitch_tiles
from deixis_core.device import make_autocast
from deixis_core.errors import UserError
from deixis_core.pretrained import hub
from deixis_core.pretrained.vision import PretrainedVit, VitFeatures, load_vit
from deixis_core.serialization.weights import load_weights_strictly
from deixis_distill import open_clip_models
from deixis_distill.open_clip_models import TRUNK_PREFIX, OpenClipCheckpoint


@dataclass(frozen=True)
class StockTeacher:
    """A timm or open_clip ViT, with the interface of `PretrainedVit`."""

    source: str
    model: nn.Module
    extract_features: Callable[[Any, Tensor], VitFeatures]
    """Maps `model` and normalized images of shape (B, 3, H, W) to features."""
    width: int
    patch_size: int
    preprocessing: dict[str, Any]
    dtype: torch.dtype
    pooler: None = None

    @torch.no_grad()
    def __call__(self, pack: ImagePack) -> VitFeatures:
        pixels = pack.normalize_pixels(self.preprocessing["mean"], self.preprocessing["std"]).view(pack.pixels.shape)
        with make_autocast(pack.device, self.dtype):
            per_grid = [self.extract_features(self.model, stitch_tiles(x)) for (x,) in pack.split_by_grid(pixels)]
        return VitFeatures(*(torch.cat(parts).to(self.dtype) for parts in zip(*per_grid)))


Teacher = PretrainedVit | StockTeacher


def load_teacher(source: str, device: torch.device, dtype: torch.dtype = torch.float32) -> Teacher:
    """Load the frozen ViT at a Hub id or directory. It computes and returns its features in `dtype`."""
    directory = hub.resolve_model(source)
    checkpoint = open_clip_models.read_open_clip(directory) or open_clip_models.read_timm(directory)
    # DINOv3's activations can exceed the range of float16.
    wide_dtype = torch.float32 if dtype == torch.float16 else dtype
    if checkpoint is None:
        vit = load_vit(source)
        return vit.to_frozen(device, wide_dtype if vit.encoder.config.positions == "axial" else dtype)
    dtype = wide_dtype if "dinov3" in str(checkpoint.settings["vision_cfg"]) else dtype
    teacher = _build_stock_teacher(source, checkpoint, dtype)
    teacher.model.to(device).eval().requires_grad_(False)
    return teacher


def _build_stock_teacher(source: str, checkpoint: OpenClipCheckpoint, dtype: torch.dtype) -> StockTeacher:
    settings, preprocessing, _ = checkpoint
    vision = settings["vision_cfg"]
    unsupported = UserError(f"A teacher must be a plain ViT that accepts any image size, and {source} is not.")
    if is_timm := bool(vision.get("timm_model_name")):
        vision = open_clip_models.add_timm_arguments(vision, dynamic_img_size=True)
    elif not isinstance(vision.get("layers", 12), int) or vision.get("attentional_pool"):
        raise unsupported
    tower_settings = {"vision_cfg": vision, "quick_gelu": settings.get("quick_gelu", False)}
    try:
        model = open_clip_models.build_open_clip(settings.get("embed_dim", 1), tower_settings).visual
    except open_clip_models.UnsupportedTowerError as error:
        raise UserError(f"{unsupported} {error}") from None

    if not is_timm:
        load_weights_strictly(model, checkpoint.get_weights("visual."), source)
        model.proj, model.output_tokens = None, True
        width, patch_size = model.transformer.width, model.patch_size[0]
        return StockTeacher(source, model, _run_open_clip, width, patch_size, preprocessing, dtype)
    model = model.trunk
    if not hasattr(model, "num_prefix_tokens"):
        raise unsupported
    load_weights_strictly(model, checkpoint.get_weights(TRUNK_PREFIX), source)
    width, patch_size = model.embed_dim, model.patch_embed.patch_size[0]
    return StockTeacher(source, model, _run_timm, width, patch_size, preprocessing, dtype)


def _run_timm(model: Any, images: Tensor) -> VitFeatures:
    tokens, has_class_token = model.forward_features(images), model.cls_token is not None
    # timm pools DINOv3 by averaging patches, although the class token is the summary that it was trained to produce.
    has_trained_pooling = not isinstance(model.fc_norm, nn.Identity) or getattr(model, "attn_pool", None) is not None
    uses_class_token = has_class_token and not has_trained_pooling
    summary = tokens[:, 0] if uses_class_token else model.forward_head(tokens, pre_logits=True)
    prefix_length = model.num_prefix_tokens
    registers = tokens[:, int(has_class_token) : prefix_length]
    return VitFeatures(summary, tokens[:, prefix_length:].flatten(0, 1), registers)


def _run_open_clip(model: Any, images: Tensor) -> VitFeatures:
    """Interpolates the position embedding to the images' grid, as open_clip does when it loads for another size."""
    table, grid = model.positional_embedding, [side // model.patch_size[0] for side in images.shape[2:]]
    resized = F.interpolate(table[1:].T.unflatten(1, model.grid_size)[None], grid, mode="bicubic", antialias=True)
    parameters = {"positional_embedding": torch.cat([table[:1], resized[0].flatten(1).T])}
    summary, patches = torch.func.functional_call(model, parameters, (images,))
    return VitFeatures(summary, patches.flatten(0, 1), patches[:, :0])
