"""CLIP distillation as a task of the training loop."""

import math
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deixis_core.device import make_autocast
from deixis_core.errors import UserError
from deixis_core.nn.layers.linear import Linear
from deixis_core.training import distributed
from deixis_core.training.task import DeviceContext, Task
from deixis_distill.clip import losses
from deixis_distill.clip.calibration import fit_patch_map, fit_projection
from deixis_distill.clip.config import ClipRecipe
from deixis_distill.clip.dataset import ClipDataset, ClipSample
from deixis_distill.clip.layer_runner import LayerRunner, set_frozen_modules_to_eval
from deixis_distill.clip.losses import Embeddings
from deixis_distill.clip.model import Clip
from deixis_distill.clip.targets import MODALITIES, TeacherTower, TowerInputs, select_inputs
from deixis_distill.evaluation.metrics import compute_recalls
from deixis_distill.losses import compute_relational_loss

_INTERMEDIATE_COUNT = 3
# CLIP clamps its logit scale at 100, but SigLIP teachers exceed that slightly.
_MAX_LOGIT_SCALE = 200


class ClipTask(Task[ClipSample]):
    title = "Distilling"
    samples: ClipDataset
    SHARED_ATTRIBUTES = ("_teachers", "_runners", "_teacher_scale")
    has_unused_parameters = True

    def __init__(
        self, recipe: ClipRecipe, student: Clip, teacher: Clip, dataset: ClipDataset, context: DeviceContext
    ) -> None:
        super().__init__()
        self.recipe, self.student, self.samples, self.device_context = recipe, student, dataset, context
        self.patience, self._teacher_scale = recipe.patience, teacher.logit_scale.exp().to(context.device)
        depth_count, width = _INTERMEDIATE_COUNT if recipe.loss.intermediate else 0, student.config.width
        # Frozen layers' outputs are hundreds of times as large as the teacher's embeddings, so get most of the cache.
        teacher_gb, student_gb = recipe.train.cache_gb / 8, recipe.train.cache_gb * 3 / 8
        self._teachers = {m: TeacherTower(getattr(teacher, m), width, depth_count, teacher_gb) for m in MODALITIES}
        self._runners = {m: LayerRunner(self._get_tower(m), recipe.train, depth_count, student_gb) for m in MODALITIES}
        self.adapters = nn.ModuleDict()
        for modality, runner in self._runners.items():
            for index, widths in enumerate(
                zip(runner.intermediate_widths, self._teachers[modality].intermediate_widths)
            ):
                self.adapters[f"{modality}{index}"] = nn.Sequential(nn.LayerNorm(widths[0]), Linear(*widths))
            frozen, layer_count = getattr(recipe.freeze, modality), runner.layer_count
            if frozen != "all" and frozen > layer_count:
                raise UserError(f"freeze.{modality} is {frozen}, but that tower has {layer_count} layers. Lower it.")
            if frozen == "all" or recipe.freeze.thaw_by is None:
                frozen_count = layer_count + 1 if frozen == "all" else frozen
                runner.freeze_layers(self._get_tower(modality), frozen_count, permanent=True)
        self.discriminator = Linear(width, 1, std=0) if recipe.loss.modality else None

    def _get_tower(self, modality: str) -> Any:
        return getattr(self.student, modality)

    def prepare_step(self, progress: float) -> None:
        for modality, runner in self._runners.items():
            thaw_by, initial_count = self.recipe.freeze.thaw_by, getattr(self.recipe.freeze, modality)
            if thaw_by and initial_count != "all":
                frozen_count = max(0, math.ceil(initial_count * (1 - progress / thaw_by)))
                if frozen_count != runner.frozen_count:
                    runner.freeze_layers(self._get_tower(modality), frozen_count)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        set_frozen_modules_to_eval(self.student)
        return self

    def count_loss_units(self, samples: list[ClipSample]) -> dict[str, int]:
        return {"packs": 1}

    def get_frozen_helpers(self) -> list[nn.Module]:
        return [teacher.tower for teacher in self._teachers.values()]

    def get_pretrained_parameters(self) -> set[nn.Parameter]:
        towers = nn.ModuleList(tower for tower in map(self._get_tower, MODALITIES) if tower.is_pretrained)
        new_layers = nn.ModuleList(layer for modality in MODALITIES for layer in self._get_new_layers(modality))
        return set(towers.parameters()) - set(new_layers.parameters())

    def _get_new_layers(self, modality: str) -> list[nn.Linear]:
        return [] if getattr(self.recipe, modality).teacher_layers else self._get_tower(modality).get_head_layers()

    def get_clip_groups(self) -> list[tuple[nn.Module, float]]:
        return [(self.student.text, self.recipe.text_clip_norm)]

    def compute_losses(self, inputs: list[ClipSample], loss_scales: Mapping[str, Tensor]) -> dict[str, Tensor]:
        terms, _ = self._compute_global_terms([inputs])
        return {name: value * loss_scales["packs"] for name, value in terms.items()}

    def _embed_modality(self, batch: list[ClipSample], modality: str) -> Tensor:
        """Return (items, 2 x width + 1): the student's unit embedding, the teacher's, and the intermediate error."""
        tower, runner, config = self._get_tower(modality), self._runners[modality], getattr(self.recipe, modality)
        inputs, teacher_inputs = select_inputs(batch, modality)
        targets_BC, *intermediate_targets = self._teachers[modality](teacher_inputs)
        item_count, errors_B1 = len(targets_BC), targets_BC.new_zeros(len(targets_BC), 1)
        is_untruncated = config.teacher_layers == "all" and not getattr(config, "vocabulary", None)
        equals_teacher = is_untruncated and getattr(self.recipe.freeze, modality) == "all"
        # FSDP gathers each layer collectively, so every rank must run each layer exactly once, even without items.
        is_sharded = hasattr(self, "unshard")
        if (equals_teacher and inputs.keys == teacher_inputs.keys) or not (item_count or is_sharded):
            return torch.cat([targets_BC, targets_BC, errors_B1], dim=1)
        keys = inputs.keys if self.training and not is_sharded else None
        embeddings_BC, mean_tokens = runner.run_tower(tower, inputs.items or [tower.make_example()], keys)
        for index, (depth, target) in enumerate(zip(runner.intermediate_depths, intermediate_targets)):
            if depth in mean_tokens:
                prediction = self.adapters[f"{modality}{index}"](mean_tokens[depth])[:item_count]
                errors_B1 = (
                    errors_B1 + losses.compute_intermediate_errors(prediction, target)[:, None] / _INTERMEDIATE_COUNT
                )
        return torch.cat([F.normalize(embeddings_BC.float())[:item_count], targets_BC, errors_B1], dim=1)

    def _compute_global_terms(self, batches: Iterable[list[ClipSample]]) -> tuple[dict[str, Tensor], Tensor]:
        """Return the losses on the union of all ranks' `batches`, and the student's logits among its pairs."""
        device, width = self.device_context.device, self.student.config.width
        empty = torch.zeros(0, 2 * width + 1, device=device)
        parts = {(modality, is_paired): [empty] for modality in MODALITIES for is_paired in (True, False)}
        for batch in batches:
            paired = [sample for sample in batch if sample.pixels and sample.text]
            unpaired = [sample for sample in batch if not (sample.pixels and sample.text)]
            for modality in MODALITIES:
                rows = self._embed_modality(paired + unpaired, modality)
                parts[modality, True].append(rows[: len(paired)])
                parts[modality, False].append(rows[len(paired) :])
        gathered = {key: distributed.gather_rows(torch.cat(rows)) for key, rows in parts.items()}
        pair_count = len(gathered["image", True])
        images, texts = (torch.cat([gathered[m, True], gathered[m, False]]).split(width, dim=1) for m in MODALITIES)
        with torch.autocast(device.type, enabled=False):
            student = Embeddings(images[0], texts[0], self.student.logit_scale.exp().clamp(max=_MAX_LOGIT_SCALE))
            terms = self._compare_embeddings(student, Embeddings(images[1], texts[1], self._teacher_scale), pair_count)
            if self.recipe.loss.intermediate:
                terms["intermediate"] = losses.compute_mean(images[2]) + losses.compute_mean(texts[2])
            weighted = [getattr(self.recipe.loss, name.split("/")[-1]) * value for name, value in terms.items()]
            return {"loss": torch.stack(weighted).sum(), **terms}, student.compute_logits()[:pair_count, :pair_count]

    def _compare_embeddings(self, student: Embeddings, teacher: Embeddings, pair_count: int) -> dict[str, Tensor]:
        config, logits_BQ = self.recipe.loss, student.compute_logits()
        terms = {"contrastive": losses.compute_contrastive_loss(logits_BQ, pair_count)}
        terms["similarity"] = losses.compute_similarity_loss(logits_BQ, teacher.compute_logits(), config.temperature)
        for modality, *pair in zip(MODALITIES, student, teacher):
            terms[f"{modality}/feature"] = losses.compute_feature_loss(*pair)
            if config.relational:
                terms[f"{modality}/relational"] = compute_relational_loss(*pair, asymmetric=config.relation == "arkd")
        if self.discriminator is not None:
            terms["modality"] = losses.compute_modality_loss(*map(self.discriminator, student[:2]))
        return terms

    def calibrate(self) -> None:
        keys = self.samples.get_calibration_keys(self.recipe.calibration_items)
        for modality in MODALITIES:
            tower, is_untruncated = self._get_tower(modality), getattr(self.recipe, modality).teacher_layers == "all"
            if not (keys and tower.is_pretrained and tower.projection) or is_untruncated:
                continue
            for layer in self._get_new_layers(modality):
                layer.weight.zero_()
                layer.bias.zero_()
            fits: list[Any] = [fit_patch_map, fit_projection] if getattr(tower, "patch_map", None) else [fit_projection]
            for fit in fits:
                batches = self.samples.iter_batches(keys, f"Fitting the {modality} head")
                inputs = (select_inputs(batch, modality) for batch in batches)
                fit(tower, partial(self._embed_inputs, modality), self._teachers[modality], inputs)

    def _embed_inputs(self, modality: str, inputs: TowerInputs) -> Tensor:
        return self._runners[modality].run_tower(self._get_tower(modality), *inputs)[0]

    def validate(self) -> dict[str, float | None]:
        if not (keys := self.samples.get_validation_keys()):
            return {}
        with make_autocast(self.device_context.device, self.device_context.dtype):
            terms, logits = self._compute_global_terms(self.samples.iter_batches(keys, "Validating"))
        recalls = compute_recalls(logits, torch.arange(len(logits), device=logits.device)) if len(logits) else {}
        return {name: float(value) for name, value in terms.items()} | {"t2i_r1": recalls.get("t2i_r1")}

    def finalize_model(self) -> Clip:
        return self.student
