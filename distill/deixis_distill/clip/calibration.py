"""Ridge regressions before the first step, which start a pretrained tower's head near the teacher's output."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deixis_distill.clip.image_towers import EncoderTower
from deixis_distill.clip.targets import TeacherTower, TowerInputs
from deixis_distill.clip.tower import Tower
from deixis_distill.moments import PATCH_STRIDE, RunningMoments, fit_ridge

Batches = Iterable[tuple[TowerInputs, TowerInputs]]
"""The student's and the teacher's inputs."""
Embed = Callable[[TowerInputs], Tensor]
# A pretrained head covers far more words than the calibration data. A stronger penalty preserves them.
_PRETRAINED_PENALTY_SCALE = 30


def fit_patch_map(tower: EncoderTower, embed: Embed, teacher: TeacherTower, batches: Batches) -> None:
    """Fit the linear map from the student's patch features to the teacher's. Each image gives many samples."""
    assert tower.patch_map is not None and isinstance(teacher.tower, EncoderTower)
    moments, used_keys = RunningMoments(sum(tower.patch_map.weight.shape), tower.device), set[Hashable]()
    for batch in batches:
        # For a repeated image, the teacher would return its cached embedding without computing patch features.
        indices = list({key: index for index, key in enumerate(batch[0].keys) if key not in used_keys}.values())
        if not indices:
            continue
        inputs, teacher_inputs = (TowerInputs(*([field[i] for i in indices] for field in side)) for side in batch)
        used_keys.update(inputs.keys)
        with _record_calls(tower.network) as student_calls, _record_calls(teacher.tower.network) as teacher_calls:
            embed(inputs)
            teacher(teacher_inputs)
        student_BDYX = tower.to_feature_maps(student_calls[0][1])
        teacher_BCYX = teacher.tower.to_feature_maps(torch.cat([output for _, output in teacher_calls]))
        maps = torch.cat([student_BDYX, F.interpolate(teacher_BCYX, student_BDYX.shape[2:], mode="bilinear")], dim=1)
        moments.add_rows(maps.flatten(2).mT[:, ::PATCH_STRIDE].flatten(0, 1))
    _add_regression(tower.patch_map, moments)


def fit_projection(tower: Tower, embed: Embed, teacher: TeacherTower, batches: Batches) -> None:
    """Regress the tower's residual error on the input of its projection, and add the result to the projection."""
    assert tower.projection is not None
    moments = RunningMoments(sum(tower.projection.weight.shape), tower.device)
    for inputs, teacher_inputs in (batch for batch in batches if batch[0].items):
        with _record_calls(tower.projection) as calls:
            embeddings_BC = embed(inputs).float()
        # A zero-initialized projection is fitted to channels of unit RMS, the scale that the learning rate assumes.
        norms_B1 = embeddings_BC.norm(dim=1, keepdim=True)
        norms_B1 = norms_B1.where(norms_B1 > 0, embeddings_BC.shape[1] ** 0.5)
        moments.add_rows(torch.cat([calls[0][0].float(), norms_B1 * teacher(teacher_inputs)[0] - embeddings_BC], dim=1))
    _add_regression(tower.projection, moments)


def _add_regression(layer: nn.Linear, moments: RunningMoments) -> None:
    if moments.count_rows() > 1:
        weight, bias = fit_ridge(moments, layer.in_features, _PRETRAINED_PENALTY_SCALE if layer.weight.any() else 1)
        layer.weight.add_(weight.to(layer.weight))
        layer.bias.add_(bias.to(layer.bias))
    elif not layer.weight.any():
        layer.reset_parameters()


@contextmanager
def _record_calls(module: nn.Module) -> Iterator[list[tuple[Any, Tensor]]]:
    """Collect the first input and the output of each call of `module`."""
    calls: list[tuple[Any, Tensor]] = []
    with module.register_forward_hook(lambda _, inputs, output: calls.append((inputs[0], output))):
        yield calls
