"""Closed-form fits before the first step: PHI-S statistics, and a warm start's linear shortcuts."""

from collections.abc import Iterable, Mapping

import torch
import torch.nn.functional as F

from deixis_distill.heads import concat_class_and_mean
from deixis_distill.moments import PATCH_STRIDE, RunningMoments, fit_ridge
from deixis_distill.phi_s import PhiS
from deixis_distill.student import Student
from deixis_distill.targets import DistillationBatch


def fit_patch_statistics(
    student: Student, phi_s: Mapping[str, PhiS], batches: Iterable[DistillationBatch], warm_source: str | None
) -> None:
    """Fit each teacher's PHI-S transform and, for a warm start, each head's shortcut.

    Args:
        student: Its heads are modified in place, and predict in the teachers' own feature spaces afterwards.
        phi_s: The transforms to fit, by teacher name.
        batches: The calibration images with their teacher features.
        warm_source: The pretrained ViT that the student copies, or None.
    """
    device, input_width = student.encoder.prefix.device, student.config.encoder.width if warm_source else 0
    moments = {name: RunningMoments(input_width + head.width, device) for name, head in student.config.heads.items()}
    for batch in batches:
        inputs = [batch.layout.select_patches(batch.run_encoder(student.encoder))] if warm_source else []
        is_sampled_P = batch.layout.pack.patches.position % PATCH_STRIDE == 0
        for name, target in batch.targets.items():
            moments[name].add_rows(torch.cat([x[is_sampled_P].float() for x in (*inputs, target.patches_PC)], dim=1))
    for name, head_moments in moments.items():
        head = student.get_head(name)
        if head.config.source == warm_source:
            # Ridge regression would shrink the low-variance directions, which encode rare concepts.
            head.init_identity()
        elif warm_source:
            weight, bias = fit_ridge(head_moments, input_width)
            head.set_last_layer(F.pad(weight, (head.out.in_features, 0)), bias)
        if name in phi_s:
            mean, covariance, _ = head_moments.compute_statistics()
            phi_s[name].fit_statistics(mean[input_width:], covariance[input_width:, input_width:])


def fit_summary_shortcuts(student: Student, phi_s: Mapping[str, PhiS], batches: Iterable[DistillationBatch]) -> None:
    """Regress each head's summary residual on the encoder's class token and mean patch."""
    device, input_width = student.encoder.prefix.device, 2 * student.config.encoder.width
    moments = {name: RunningMoments(input_width + head.width, device) for name, head in student.config.heads.items()}
    for batch in batches:
        x_TD, layout = batch.run_encoder(student.encoder), batch.layout
        for name, target in batch.targets.items():
            residual_BC = target.summary_BC.float() - student.get_head(name)(x_TD, layout, phi_s.get(name)).summary_BC
            moments[name].add_rows(torch.cat([concat_class_and_mean(x_TD, layout), residual_BC], dim=1))
    for name, head_moments in moments.items():
        weight, bias = fit_ridge(head_moments, input_width)
        student.get_head(name).get_submodule("summary_shortcut").load_state_dict({"weight": weight, "bias": bias})
