"""Decides which parameters train. Nothing else in a grounding run sets `requires_grad`."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from deixis_grounding.config import BASE_HEAD_SET, GrounderConfig, GroundingRecipe
from deixis_grounding.modeling.grounder import GroundingModel
from deixis_vlm.backbone import ADDED_POOLS
from deixis_vlm.lora import add_lora_adapters


class TrainingScope(NamedTuple):
    """What a run trains.

    Attributes:
        head_set: The head set that trains.
        backbone_trains: Whether any parameter of its image path trains.
        pretrained: The parameters that train at `train.pretrained_lr_scale`.
        initial_config: The config of the recipe's `init`, if it has one.
    """

    head_set: str
    backbone_trains: bool
    pretrained: set[nn.Parameter]
    initial_config: GrounderConfig | None = None


def tunes_encoder(recipe: GroundingRecipe) -> bool:
    """Return whether the recipe trains the vision encoder's own weights, without LoRA."""
    is_pretrained = recipe.encoder is None
    return not recipe.lora and (not is_pretrained or bool(recipe.tune_encoder and recipe.train.pretrained_lr_scale))


def freeze_parameters(
    model: GroundingModel, recipe: GroundingRecipe, head_set: str, *, with_masks: bool, with_exemplars: bool
) -> TrainingScope:
    """Freeze every parameter that must not train, or that would get no gradient.

    Nothing that another head set uses may change, so its answers stay exactly the same.
    """
    vlm, modules = model.requires_grad_(False).vlm, model.head_sets[head_set]
    modules.head.requires_grad_(True)
    modules.mask_head.requires_grad_(with_masks)
    if matcher := getattr(modules.head, "exemplar_matcher", None):
        matcher.requires_grad_(with_exemplars)

    blocks: Any = nn.ModuleList(modules.blocks or vlm.fusion_blocks)
    is_only_head_set = head_set == BASE_HEAD_SET and len(model.head_sets) == 1
    added: list[Any] = [block.pools[name] for block in blocks for name in ADDED_POOLS if name in block.pools]
    encoder: nn.Module = blocks
    if is_only_head_set:
        added += [vlm.position_color, vlm.text_projection, vlm.text_norm, None if vlm.text.IS_FROZEN else vlm.text]
        encoder = nn.ModuleList([blocks, vlm.encoder.norm]) if vlm.fusion.frozen_layers else vlm.encoder
    added_parameters = {parameter for module in added if module for parameter in module.parameters()}
    vision_parameters = set(encoder.parameters()) - added_parameters if tunes_encoder(recipe) else set()
    if vision_parameters or (is_only_head_set and not recipe.lora):
        nn.ParameterList(added_parameters | vision_parameters).requires_grad_(True)

    image_path = vlm.extract_image_encoder(modules.blocks)
    backbone_trains = recipe.lora is not None or any(parameter.requires_grad for parameter in image_path.parameters())
    return TrainingScope(head_set, backbone_trains, vision_parameters if recipe.encoder is None else set())


def add_adapters(model: GroundingModel, recipe: GroundingRecipe, head_set: str) -> Callable[[], object] | None:
    """Add the recipe's LoRA adapters to the head set's fusion blocks, and return the function that merges them."""
    blocks = model.head_sets[head_set].blocks or model.vlm.fusion_blocks
    return add_lora_adapters(blocks, recipe.lora.rank, recipe.lora.alpha) if recipe.lora else None
