"""Builds the distillation task from its recipe."""

import copy
from collections.abc import Mapping

from deixis_core.data.config import Resolution
from deixis_core.errors import UserError
from deixis_core.nn.config import FeatureHeadConfig
from deixis_core.nn.encoder import Encoder
from deixis_core.pretrained.vision import load_vit
from deixis_core.serialization.model_card import ModelCard, get_public_name
from deixis_core.training.task import DeviceContext
from deixis_distill.config import DistillRecipe, StudentConfig
from deixis_distill.dataset import ImageSources
from deixis_distill.student import Student
from deixis_distill.task import DistillTask
from deixis_distill.teachers import Teacher, load_teacher


def build_task(recipe: DistillRecipe, sources: ImageSources, context: DeviceContext) -> DistillTask:
    teachers = {name: load_teacher(s, context.device, context.dtype) for name, s in recipe.teacher_sources.items()}
    initial = Student.from_pretrained(recipe.init, "cpu") if recipe.init else None
    inherited_heads = teachers.keys() & initial.heads.keys() if initial else set()
    return DistillTask(recipe, _build_student(recipe, teachers, initial), teachers, sources, context, inherited_heads)


def _build_student(recipe: DistillRecipe, teachers: Mapping[str, Teacher], initial: Student | None) -> Student:
    resolution = Resolution(
        min_pixels=min(size.min_pixels for size in recipe.sizes),
        max_pixels=max(size.max_pixels for size in recipe.sizes),
        square=all(size.square for size in recipe.sizes),
    )
    card = ModelCard(sources=tuple(map(get_public_name, recipe.models.values())))
    if initial:
        encoder, card = initial.encoder, card.inherit_from(initial.config.card)
    elif warm := recipe.warm_start:
        encoder = load_vit(warm.source, warm.experts, warm.dense_layers, experts_norm=warm.experts_norm).encoder
    else:
        assert recipe.encoder is not None
        encoder = Encoder(recipe.encoder)
    heads = {name: _make_head_config(recipe, name, teacher, initial) for name, teacher in teachers.items()}
    student = Student(StudentConfig(encoder=encoder.config, heads=heads, resolution=resolution, card=card), encoder)
    for name, teacher in teachers.items():
        if initial and name in initial.heads:
            student.heads[name] = initial.heads[name]
        else:
            student.get_head(name).pooler = copy.deepcopy(teacher.pooler)
    return student


def _make_head_config(recipe: DistillRecipe, name: str, teacher: Teacher, initial: Student | None) -> FeatureHeadConfig:
    inherited = initial.config.heads.get(name) if initial else None
    if inherited is None:
        return FeatureHeadConfig(
            source=teacher.source,
            width=teacher.width,
            hidden_width=recipe.head_widths.get(name),
            pooler=teacher.pooler.config if teacher.pooler else None,
            shortcuts=bool(recipe.warm_start),
        )
    if inherited.width != teacher.width:
        raise UserError(
            f"{recipe.init} has a {name} head of width {inherited.width}, but {teacher.source} has width "
            f"{teacher.width}. Give this teacher another name to train a new head."
        )
    return inherited.model_copy(update={"source": teacher.source})
