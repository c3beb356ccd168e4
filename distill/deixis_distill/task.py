"""Multi-teacher distillation as a task of the training loop."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from statistics import fmean

import torch.nn.functional as F
from torch import Tensor, nn

from deixis_core.data.config import Resolution
from deixis_core.device import make_autocast
from deixis_core.nn.ragged import Ragged
from deixis_core.pretrained.vision import VitFeatures
from deixis_core.training import distributed
from deixis_core.training.task import DeviceContext, Task
from deixis_distill import losses
from deixis_distill.calibration import fit_patch_statistics, fit_summary_shortcuts
from deixis_distill.config import DistillRecipe
from deixis_distill.dataset import DistillationDataset, ImageSample, ImageSources
from deixis_distill.phi_s import PhiS
from deixis_distill.student import Student
from deixis_distill.targets import DistillationBatch, TeacherTargets
from deixis_distill.teachers import Teacher


class DistillTask(Task[ImageSample]):
    title = "Distilling"
    samples: DistillationDataset
    SHARED_ATTRIBUTES = ("targets",)

    def __init__(
        self,
        recipe: DistillRecipe,
        student: Student,
        teachers: Mapping[str, Teacher],
        sources: ImageSources,
        context: DeviceContext,
        inherited_heads: Collection[str] = (),
    ) -> None:
        """`inherited_heads` names the heads whose weights come from the recipe's `init` student."""
        super().__init__()
        self.recipe, self.student, self.device_context = recipe, student, context
        self._inherited_heads = inherited_heads
        self._phi_s = {name: PhiS(teacher.width) for name, teacher in teachers.items() if recipe.loss.phi_s}
        self.phi_s = nn.ModuleDict(self._phi_s)
        patch_sizes = {student.config.encoder.patch_size, *(teacher.patch_size for teacher in teachers.values())}
        self.samples = DistillationDataset(sources, recipe, student.config.encoder, patch_sizes)
        self.targets = TeacherTargets(recipe, teachers, self.samples, context)

    def count_loss_units(self, samples: list[ImageSample]) -> dict[str, int]:
        return {"images": len(samples), "packs": 1}

    def get_frozen_helpers(self) -> list[nn.Module]:
        return [teacher.model for teacher in self.targets.teachers.values()]

    def prepare_inputs(self, samples: list[ImageSample]) -> DistillationBatch:
        return self.targets.prepare_batch(samples)

    def compute_losses(self, inputs: DistillationBatch, loss_scales: Mapping[str, Tensor]) -> dict[str, Tensor]:
        terms, weighted_terms = {}, []
        for name, prediction, target, patches in self._iter_predictions(inputs):
            for term, value in self._compute_terms(name, prediction, target, patches).items():
                terms[f"{name}/{term}"] = scaled = value * loss_scales["packs" if term == "relational" else "images"]
                weighted_terms.append(getattr(self.recipe.loss, term) * scaled)
        return {"loss": sum(weighted_terms[1:], weighted_terms[0]), **terms}

    def _iter_predictions(self, batch: DistillationBatch) -> Iterator[tuple[str, VitFeatures, VitFeatures, Ragged]]:
        """Yield each teacher's name, the student's prediction, the target and the patch count of each image."""
        x_TD = batch.run_encoder(self.student.encoder)
        for name, target in batch.targets.items():
            prediction = self.student.get_head(name)(x_TD, batch.layout, self._phi_s.get(name))
            yield name, prediction, target, batch.layout.pack.patches

    def _compute_terms(
        self, name: str, prediction: VitFeatures, target: VitFeatures, patches: Ragged
    ) -> dict[str, Tensor]:
        terms = {
            "summary": losses.compute_summary_loss(prediction.summary_BC, target.summary_BC).sum(),
            "patch": losses.compute_patch_loss(prediction.patches_PC, target.patches_PC, patches).sum(),
        }
        if name in self._phi_s:
            # The rotation preserves distances, so this equals the squared error in PHI-S space.
            terms["patch"] = terms["patch"] / self._phi_s[name].scale ** 2
        if prediction.registers_BRC.shape[1] == target.registers_BRC.shape[1] > 0:
            terms["registers"] = losses.compute_register_loss(prediction.registers_BRC, target.registers_BRC).sum()
        if (relation := self.recipe.loss.relation) != "none":
            summaries = (distributed.gather_rows(features.summary_BC.float()) for features in (prediction, target))
            terms["relational"] = losses.compute_relational_loss(*summaries, asymmetric=relation == "arkd")
        return terms

    def get_pretrained_parameters(self) -> set[nn.Parameter]:
        if self.recipe.init is not None:
            inherited = nn.ModuleList([self.student.encoder, *map(self.student.get_head, self._inherited_heads)])
            return set(inherited.parameters())
        if (warm_start := self.recipe.warm_start) is None:
            return set()
        # Shortcuts to other teachers were fitted on few images, and must adapt to the experts' output.
        heads = map(self.student.get_head, self.student.heads)
        fixed_heads = [h for h in heads if h.config.source == warm_start.source or not warm_start.train_shortcuts]
        shortcuts = {weight for head in fixed_heads for name, weight in head.named_parameters() if "shortcut" in name}
        return shortcuts | {p for name, p in self.student.encoder.named_parameters() if ".experts." not in name}

    def calibrate(self) -> None:
        def iter_batches(title: str) -> Iterator[DistillationBatch]:
            keys = self.samples.get_calibration_keys(self.recipe.calibration_images)
            return map(self.targets.prepare_batch, self.samples.iter_batches(keys, title))

        warm_source = self.recipe.warm_start.source if self.recipe.warm_start else None
        if warm_source or self._phi_s:
            fit_patch_statistics(self.student, self._phi_s, iter_batches("Measuring the teachers"), warm_source)
        # Randomly initialized heads are equally valid in either space, so they need no conversion.
        if self.recipe.encoder is None:
            for name, phi_s in self._phi_s.items():
                self.student.get_head(name).convert_to_phi_s_space(phi_s)
        if warm_source:
            fit_summary_shortcuts(self.student, self._phi_s, iter_batches("Fitting the heads"))

    def validate(self) -> dict[str, float | None]:
        """Return the mean cosine between the student's and each teacher's features, at each training resolution."""
        cosines: dict[str, list[float]] = defaultdict(list)
        for area, square in sorted({(size.max_pixels, size.square) for size in self.recipe.sizes}):
            # Small images are enlarged, so that the metric is measured at the resolution in its name.
            resolution = Resolution(min_pixels=area * 3 // 4, max_pixels=area, square=square)
            load_item = partial(self.samples.load_item, resolution=resolution)
            for batch in self.samples.iter_batches(self.samples.get_validation_keys(), "Validating", load_item):
                with make_autocast(self.device_context.device, self.device_context.dtype):
                    for name, prediction, target, patches in self._iter_predictions(self.targets.prepare_batch(batch)):
                        summary, patch = (F.cosine_similarity(prediction[i].float(), target[i].float()) for i in (0, 1))
                        prefix = f"{name}/{round(area**0.5)}px"
                        cosines[f"{prefix}/summary_cosine"] += summary.tolist()
                        cosines[f"{prefix}/patch_cosine"] += patches.average_rows(patch).tolist()
        by_rank = distributed.gather_objects(dict(cosines))
        means = {key: fmean(x for part in by_rank for x in part.get(key, [])) for key in max(by_rank, key=len)}
        if self.recipe.train.keep_best and means:
            means[self.selection_metric] = fmean(means.values())
        return {**means}

    def finalize_model(self) -> Student:
        for name, phi_s in self._phi_s.items():
            self.student.get_head(name).convert_to_teacher_space(phi_s)
        return self.student
