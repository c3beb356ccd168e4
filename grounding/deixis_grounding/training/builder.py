"""Builds the grounding task from its recipe and data."""

from collections.abc import Sequence

import torch

from deixis_core.data.config import Resolution
from deixis_core.errors import UserError
from deixis_core.nn.encoder import Encoder
from deixis_core.serialization.model_card import ModelCard, get_public_name
from deixis_core.training.task import DeviceContext
from deixis_grounding.config import BASE_HEAD_SET, GrounderConfig, GroundingRecipe, HeadConfig
from deixis_grounding.data.records import ImageRecord
from deixis_grounding.data.splits import TrainingData
from deixis_grounding.expressions.nouns import NOUNS
from deixis_grounding.expressions.sampler import collect_class_names, iterate_training_texts
from deixis_grounding.inference.grounder import Grounder
from deixis_grounding.modeling.grounder import GroundingModel
from deixis_grounding.pseudo_labels.runner import add_pseudo_labels
from deixis_grounding.training.collation import Collator
from deixis_grounding.training.dataset import GroundingDataset
from deixis_grounding.training.freezing import freeze_parameters, tunes_encoder
from deixis_grounding.training.head_sets import add_finetuned_head_set, isolate_blocks, prepare_base_head_set
from deixis_grounding.training.replay import add_replay_labels
from deixis_grounding.training.task import GroundingTask
from deixis_vlm.backbone import Backbone
from deixis_vlm.build import build_vlm
from deixis_vlm.config import FusionConfig

_DEFAULT_RESOLUTION = Resolution(min_pixels=384**2, max_pixels=448**2)


def build_task(recipe: GroundingRecipe, data: TrainingData, device_context: DeviceContext) -> GroundingTask:
    """Pseudo-label the data, build or load the model, and decide what trains.

    `recipe` has been through `resolve_auto_settings`.
    """
    records = [record for records in data.sets for record in records]
    add_pseudo_labels(records, data.validation, recipe.expressions, device_context)
    # Pseudo-labelling draws random numbers only on a cache miss, which must not change the initial weights.
    torch.manual_seed(recipe.train.seed)
    classes = collect_class_names(records)
    card = ModelCard(sources=tuple(map(get_public_name, list_hub_models(recipe, records))), classes=classes)
    with_masks = any(target.mask for record in records for target in record.iterate_targets())
    head_set, initial_config = BASE_HEAD_SET, None
    if recipe.init is None:
        model = _build_model(recipe, data, card, with_masks)
    else:
        model = GroundingModel.from_pretrained(recipe.init, "cpu")
        initial_config = model.config
        card = card.model_copy(update={"base_model": get_public_name(recipe.init)})
        changes = {"has_masks": with_masks or model.config.has_masks, "card": card.inherit_from(model.config.card)}
        model.config = model.config.model_copy(update=changes)
        head_set = _prepare_head_set(model, recipe, records, classes)
        if not classes:
            data = add_replay_labels(data, Grounder(model.to(device_context.device).eval()), recipe.rehearsal_photos)
    if head_set == BASE_HEAD_SET:
        base_classes = tuple(dict.fromkeys([*model.config.base_classes, *classes]))
        model.config = model.config.model_copy(update={"base_classes": base_classes})
    settings = model.config.head_sets[head_set]
    is_regions = settings.head.kind == "regions"
    if is_regions and recipe.prior_share is not None:
        model.config = model.config.model_copy(update={"prior_share": recipe.prior_share})

    with_exemplars = is_regions and settings.head.exemplars and bool(classes)
    scope = freeze_parameters(model, recipe, head_set, with_masks=with_masks, with_exemplars=with_exemplars)
    scope = scope._replace(initial_config=initial_config)
    collate = Collator(
        model.vlm.text.tokenize_text,
        model.config.vlm.encoder.patch_size,
        with_masks=with_masks,
        with_exemplars=with_exemplars,
        ignore_unlabelled=head_set != BASE_HEAD_SET,
    )
    static_shapes = settings.resolution.square and device_context.device.type not in ("cpu", "mps")
    dataset = GroundingDataset(
        data.sets,
        recipe,
        settings.resolution,
        collate,
        with_classes=is_regions,
        shared_classes=classes if head_set != BASE_HEAD_SET else (),
        static_shapes=static_shapes,
    )
    return GroundingTask(recipe, model, scope, dataset, data.validation, device_context)


def list_hub_models(recipe: GroundingRecipe, records: Sequence[ImageRecord]) -> list[str]:
    """Return the pretrained models that the stage needs, other than the one that it starts from."""
    has_objects = any(record.objects for record in records)
    needed = (source for key, source in recipe.models.items() if has_objects or key != "expressions.labeller.model")
    return list(dict.fromkeys(needed))


def _build_model(recipe: GroundingRecipe, data: TrainingData, card: ModelCard, has_masks: bool) -> GroundingModel:
    backbone = Backbone(Encoder(recipe.encoder)) if recipe.encoder else Backbone.load(str(recipe.student))
    fusion, head = recipe.vlm or FusionConfig(), recipe.head or HeadConfig()
    vlm = build_vlm(backbone, fusion, lambda: iterate_training_texts(data.sets, recipe.expressions))
    is_regions = head.kind == "regions"
    if is_regions and vlm.config.text_tower is None:
        raise UserError(
            "The region head needs SigLIP's text tower. Set vlm.text_encoder to `teacher`, or to a SigLIP2."
        )
    config = GrounderConfig(
        vlm=vlm.config,
        head=head,
        resolution=recipe.resolution or _DEFAULT_RESOLUTION,
        has_masks=has_masks,
        card=card.inherit_from(backbone.card),
        vocabulary_size=(recipe.background_nouns or len(NOUNS)) if is_regions else 0,
    )
    return GroundingModel(config, vlm)


def _prepare_head_set(
    model: GroundingModel, recipe: GroundingRecipe, records: Sequence[ImageRecord], classes: Sequence[str]
) -> str:
    """Return the name of the head set to train, after adding or adapting it."""
    resolution, head_set = recipe.resolution, BASE_HEAD_SET
    if resolution is not None:
        resolution = resolution.model_copy(update={"square": resolution.square or model.config.resolution.square})
    if recipe.specialist:
        head_set = add_finetuned_head_set(model, classes, resolution, recipe.head_set)
    else:
        texts = [expression.text for record in records for expression in record.expressions]
        prepare_base_head_set(model, texts or classes, resolution, recipe.head_set)
    if recipe.lora or tunes_encoder(recipe):
        isolate_blocks(model, head_set)
    return head_set
