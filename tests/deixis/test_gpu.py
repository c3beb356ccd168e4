"""Whole training steps on a GPU, with random weights and generated data."""

from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from PIL import Image

import deixis
from benchmarks.synthetic import build_paper_teachers, write_siglip_base
from deixis.datasets import RunData
from deixis.recipes import load_recipe
from deixis_core.device import make_autocast
from deixis_core.training.checkpoint import Checkpoint
from deixis_core.training.engine import TrainingEngine
from deixis_core.training.task import DeviceContext
from deixis_distill import builder as distill_builder
from deixis_grounding.training import builder as grounding_builder

pytestmark = pytest.mark.gpu
STAGES = ["student", "voting", "regions"]
REGIONS = ["variants=null", "train.pretrained_lr_scale=0.1", "head.text_styles=true", "head.exemplars=true"]


def make_task(stage, recipes, run, overrides, device="cuda"):
    """Return a calibrated task whose weights are the same on every device, and its training settings."""
    data = RunData([run / "scenes/train.json"], None, [])
    if stage == "student":
        recipe = load_recipe(recipes[stage], [f"init={run}", "encoder=null", *overrides])
        builder, stage_data = distill_builder, data.build_image_sources(recipe)
    else:
        base, changes = (tiny.REGIONS, REGIONS) if stage == "regions" else ({}, [])
        recipe = load_recipe(recipes["grounder"], base, [f"student={run}", "train.cache_gb=0", *changes, *overrides])
        builder, stage_data = grounding_builder, data.build_grounding_data(recipe)
    context = replace(DeviceContext.from_config(recipe.train), device=torch.device(device))
    task = builder.build_task(recipe, stage_data, context).to(device)
    torch.manual_seed(0)
    with torch.no_grad(), make_autocast(context.device, context.dtype):
        for parameter in (each for each in task.parameters() if each.requires_grad):
            parameter.add_(torch.randn(parameter.shape).to(parameter), alpha=0.02)
        if stage == "regions":
            task.calibrate()
    return task, recipe.train


def load_pack(task, index=0):
    count = 1 if hasattr(task.samples, "batch_size") else 6
    return [task.samples.load(n, np.random.default_rng(n)) for n in range(index * count, (index + 1) * count)]


@pytest.mark.parametrize(
    "setting", ["train.seed=0", "train.recompute=true", "train.compile=true", "train.precision=bf16"]
)
@pytest.mark.parametrize("stage", STAGES)
def test_losses_and_gradients_equal_the_cpus(stage, setting, recipes, run, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    task, _ = make_task(stage, recipes, run, [], "cpu")
    (expected_loss := task(pack := load_pack(task))["loss"]).backward()
    gpu_task, config = make_task(stage, recipes, run, [setting])
    loss = TrainingEngine(gpu_task, config, gpu_task.device_context).accumulate_gradients([pack])["loss"]
    gradients = [
        torch.cat([p.grad.flatten().cpu() for p in each.parameters() if p.requires_grad]) for each in (task, gpu_task)
    ]
    is_half_precision = "bf16" in setting
    assert loss.item() == pytest.approx(expected_loss.item(), rel=0.05 if is_half_precision else 1e-3)
    assert torch.cosine_similarity(*gradients, dim=0) > (0.9 if is_half_precision else 0.999)


@pytest.mark.parametrize("stage", STAGES)
def test_step_never_synchronizes(stage, recipes, run):
    task, config = make_task(
        stage, recipes, run, ["train.precision=bf16", "train.cache_gb=0", "train.cuda_graphs=false"]
    )
    engine, pack = TrainingEngine(task, config, task.device_context), load_pack(task)
    engine.run_step([pack], 1, 1)
    torch.cuda.set_sync_debug_mode("error")
    try:
        metrics = engine.run_step([pack], 2, 1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert metrics["gradient_norm"].isfinite()


def test_graphed_grounding_steps_equal_eager_ones(recipes, run):
    losses, graph_counts = [], []
    for use_graphs in ("false", "true"):
        overrides = [f"train.cuda_graphs={use_graphs}", "scales=[1, 2]", "vlm.window=4", "mosaic=0.5", "train.lr=1e-4"]
        task, config = make_task("regions", recipes, run, overrides)
        engine = TrainingEngine(task, config, task.device_context)
        losses.append([engine.run_step([load_pack(task, index)], index + 1, 1)["loss"].item() for index in range(10)])
        graph_counts.append(len(engine.accumulator.graph_runner.graphs))
    assert graph_counts == [0, 2]
    assert losses[1] == pytest.approx(losses[0], rel=0.01)


def test_paper_pipeline_trains_within_40_gb(tmp_path, monkeypatch):
    # Its checkpoints would take 25 GB.
    monkeypatch.setattr(Checkpoint, "save", lambda *_: None)
    teachers = {name: str(tmp_path / name) for name in build_paper_teachers(tmp_path)}
    (images := tmp_path / "images").mkdir()
    for index in range(40):
        Image.effect_noise((900 + 10 * index, 800), 60).save(images / f"{index}.jpg")
    rows = [
        {"image": f"images/{n % 40}.jpg", "text": f"object {n} on the left", "boxes": [[9, 9, 400, 500]]}
        for n in range(280)
    ]
    short = {"train": {"steps": 2, "max_epochs": None, "accumulation": 1, "compile": False}}
    distillation = short | {"teachers": teachers, "calibration_images": 40}
    # The random teacher has no text tower.
    grounder = short | {"vlm": {"text_encoder": str(write_siglip_base(tmp_path / "text"))}}
    overrides = {"first_student": distillation, "student": distillation, "grounder": grounder}
    torch.cuda.reset_peak_memory_stats()
    data = [images, images, tiny.write_json_lines(tmp_path / "rows.jsonl", rows)]
    deixis.train("pipeline/paper", data, out=tmp_path / "run", overrides=overrides)
    print(f"{torch.cuda.max_memory_allocated() / 2**30:.1f} GiB")
    assert torch.cuda.max_memory_allocated() < 38 * 2**30
