from dataclasses import replace

import pytest
import tiny
import torch

from deixis.datasets import RunData
from deixis.recipes import load_recipe
from deixis_core.training.task import DeviceContext
from deixis_grounding.training.builder import build_task


@pytest.fixture
def make_task(recipes, run, scenes):
    """Build an untrained region-head task on the generated scenes, given recipe overrides."""

    def build(*overrides, device="cpu", base=tiny.REGIONS):
        recipe = load_recipe(recipes["grounder"], base, [f"student={run}", *overrides])
        data = RunData([scenes / "train.json"], None, []).build_grounding_data(recipe)
        context = replace(DeviceContext.from_config(recipe.train), device=torch.device(device))
        task = build_task(recipe, data, context)
        if device != "meta":
            with torch.no_grad():
                task.eval().calibrate()
        return task.train()

    return build
