"""Prepares the head sets of a trained model for fine-tuning."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from deixis_core.data.config import Resolution
from deixis_grounding.config import BASE_HEAD_SET, HeadConfig, HeadSetConfig
from deixis_grounding.inference.head_routing import route_text
from deixis_grounding.modeling.grounder import GroundingModel
from deixis_grounding.modeling.head_set import HeadSet


def add_finetuned_head_set(
    model: GroundingModel, classes: Sequence[str], resolution: Resolution | None, existing: str | None
) -> str:
    """Give `classes` to a fine-tuned head set, and return its name.

    That is `existing`, if the model has it. Otherwise it is a new copy of the head set that has most of the classes,
    or of the base head set. Other head sets keep their remaining classes, and are removed if none remains.
    """
    head_sets = model.config.head_sets
    owners = Counter(_find_owner(head_sets, name) for name in classes)
    source = existing if existing in head_sets else max(owners, key=lambda name: (name != BASE_HEAD_SET, owners[name]))
    assert source is not None
    taken = {name.casefold() for name in classes}
    remaining = {
        name: settings.model_copy(update={"classes": kept})
        for name, settings in model.config.finetuned_head_sets.items()
        if (kept := tuple(each for each in settings.classes if each.casefold() not in taken))
    }
    numbered = (f"finetuned-{number}" for number in range(1, len(head_sets) + 1))
    name = existing or next(name for name in numbered if name not in remaining)
    if name in remaining:
        classes = [*remaining[name].classes, *classes]

    initial, resolution = head_sets[source], resolution or head_sets[source].resolution
    head = _scale_proposal_count(initial.head, initial.resolution, resolution)
    if source == BASE_HEAD_SET:
        head = head.add_detail_layers().model_copy(update={"exemplars": False})
    modules = HeadSet(model.vlm, head, model.config.vocabulary_size)
    if initial.has_own_blocks:
        modules.copy_blocks(model.head_sets[source].blocks)
    # The added layers start at zero, so the copy answers as its source does.
    modules.load_state_dict(model.head_sets[source].state_dict(), strict=False)
    for removed in model.config.finetuned_head_sets.keys() - remaining.keys():
        del model.head_sets[removed]
    model.head_sets[name] = modules
    settings = HeadSetConfig(
        head=head, resolution=resolution, classes=tuple(classes), has_own_blocks=initial.has_own_blocks
    )
    _update_config(model, finetuned_head_sets=remaining | {name: settings})
    return name


def prepare_base_head_set(
    model: GroundingModel, texts: Sequence[str], resolution: Resolution | None, existing: str | None
) -> None:
    """Prepare the base head set for training on `texts`.

    If `existing` names a fine-tuned head set, or most of the texts are routed to one, that one replaces the base head
    set first. Otherwise the training would not change what answers those texts.
    """
    config = model.config
    if existing is None and texts and config.finetuned_head_sets:
        existing = Counter(route_text(text, config) for text in texts).most_common(1)[0][0]
    if existing in config.finetuned_head_sets:
        _promote_head_set(model, existing)
    config = model.config
    resolution = resolution or config.resolution
    model.head_sets[BASE_HEAD_SET].head.config = head = _scale_proposal_count(
        config.head, config.resolution, resolution
    )
    _update_config(model, head=head, resolution=resolution)


def isolate_blocks(model: GroundingModel, head_set: str) -> None:
    """Copy the fusion blocks as needed, so that training those of `head_set` changes no other's answers."""
    finetuned = model.config.finetuned_head_sets
    for name in finetuned if head_set == BASE_HEAD_SET else [head_set]:
        if not finetuned[name].has_own_blocks:
            model.head_sets[name].copy_blocks(model.vlm.fusion_blocks)
            update_head_set(model, name, has_own_blocks=True)


def set_threshold(model: GroundingModel, head_set: str, threshold: float) -> None:
    """Make the model claim exactly those instances of `head_set` whose uncalibrated score reaches `threshold`.

    The model has one threshold, which belongs to the base head set. Fine-tuned head sets get a logit bias to match it.
    """
    shift = _to_logit(threshold) - _to_logit(model.config.threshold)
    if head_set != BASE_HEAD_SET:
        return update_head_set(model, head_set, logit_bias=-shift)
    for name, settings in model.config.finetuned_head_sets.items():
        update_head_set(model, name, logit_bias=settings.logit_bias + shift)
    _update_config(model, threshold=threshold)


def remove_classes(model: GroundingModel, head_set: str, classes: Sequence[str]) -> None:
    """Stop routing `classes` to a fine-tuned head set, and drop it from the config if it has no others."""
    finetuned = model.config.finetuned_head_sets
    if kept := tuple(name for name in finetuned[head_set].classes if name not in classes):
        return update_head_set(model, head_set, classes=kept)
    _update_config(model, finetuned_head_sets={name: each for name, each in finetuned.items() if name != head_set})


def update_head_set(model: GroundingModel, name: str, **changes: Any) -> None:
    finetuned = model.config.finetuned_head_sets
    _update_config(model, finetuned_head_sets=finetuned | {name: finetuned[name].model_copy(update=changes)})


def _promote_head_set(model: GroundingModel, name: str) -> None:
    settings = model.config.finetuned_head_sets[name]
    if settings.has_own_blocks:
        isolate_blocks(model, BASE_HEAD_SET)
        for block, own in zip(model.vlm.fusion_blocks, model.head_sets[name].blocks):
            block.load_state_dict(own.state_dict())
    model.head_sets[BASE_HEAD_SET] = model.head_sets.pop(name)
    model.head_sets[BASE_HEAD_SET].blocks = model.head_sets[BASE_HEAD_SET].prototypes = None
    others = {key: value for key, value in model.config.finetuned_head_sets.items() if key != name}
    _update_config(
        model, head=settings.head, resolution=settings.resolution, prior_share=0.0, finetuned_head_sets=others
    )
    _update_config(model, base_classes=tuple(dict.fromkeys([*model.config.base_classes, *settings.classes])))
    set_threshold(model, BASE_HEAD_SET, 1 / (1 + math.exp(settings.logit_bias - _to_logit(model.config.threshold))))


def _find_owner(head_sets: dict[str, HeadSetConfig], class_name: str) -> str:
    owners = (name for name, each in head_sets.items() if class_name.casefold() in map(str.casefold, each.classes))
    return next(owners, BASE_HEAD_SET)


def _scale_proposal_count(head: HeadConfig, old: Resolution, new: Resolution) -> HeadConfig:
    """An object gets a classification loss only if it is proposed, and a larger image has more competing anchors."""
    count = round(head.training_candidates * math.sqrt(new.max_pixels / old.max_pixels))
    return head.model_copy(update={"training_candidates": min(max(count, 1), head.candidates)})


def _update_config(model: GroundingModel, **changes: Any) -> None:
    model.config = model.config.model_copy(update=changes)


def _to_logit(probability: float) -> float:
    probability = min(max(probability, 1e-6), 1 - 1e-6)
    return math.log(probability / (1 - probability))
