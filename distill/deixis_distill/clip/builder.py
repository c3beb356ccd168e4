"""Builds the CLIP distillation task from its recipe."""

from torch import nn

from deixis_core.training.task import DeviceContext
from deixis_distill.clip.config import ClipRecipe
from deixis_distill.clip.dataset import ClipData, ClipDataset, count_validation_items
from deixis_distill.clip.items import ListedItems, generate_vocabulary_items
from deixis_distill.clip.student import build_student
from deixis_distill.clip.task import ClipTask
from deixis_distill.clip.teacher import load_clip_teacher


def build_task(recipe: ClipRecipe, data: ClipData, context: DeviceContext) -> ClipTask:
    teacher = load_clip_teacher(recipe.teacher)
    item_lists = [source.items for source in data.sets if isinstance(source, ListedItems)]
    training_items = (item for items in item_lists for item in items[count_validation_items(len(items), recipe) :])
    captions = [pair.teacher_text for item in training_items for pair in item.texts]
    student, text_count = build_student(recipe, teacher, captions), recipe.vocabulary_texts
    generated = [generate_vocabulary_items(student.text.list_words(), captions, text_count)] if text_count else []
    dataset = ClipDataset(data.sets, generated, recipe, [student.config.image, teacher.config.image])
    task = ClipTask(recipe, student, teacher, dataset, context)
    # Autocast would cast each frozen weight again in every forward pass.
    for module in teacher.to(context.device).modules():
        if isinstance(module, nn.Linear) and not isinstance(module, nn.modules.linear.NonDynamicallyQuantizableLinear):
            module.to(context.dtype)
    return task
