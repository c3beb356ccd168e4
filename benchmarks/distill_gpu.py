"""Times distillation steps on one GPU, from JPEG files to the optimizer, with random weights and generated images."""

import argparse
import tempfile
import time
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks.synthetic import fill_zeros, write_images
from benchmarks.timing import DEVICE, count_flops, measure_matmul_rate, measure_seconds
from deixis.recipes import load_recipe
from deixis_core.data.discovery import find_images
from deixis_core.data.loader import PackStream
from deixis_core.data.shards import ImageFiles
from deixis_core.device import get_default_worker_count, get_fast_dtype
from deixis_core.nn.config import BlockConfig, EncoderConfig, ExpertsConfig, PoolerConfig
from deixis_core.nn.encoder import Encoder
from deixis_core.nn.pooler import Pooler
from deixis_core.pretrained.vision import PretrainedVit
from deixis_core.reporting.console import print_tables
from deixis_core.training.engine import TrainingEngine
from deixis_core.training.task import DeviceContext
from deixis_distill import builder
from deixis_distill.dataset import ImageSources
from deixis_distill.task import DistillTask

WARMUP_STEPS = 3
SIGLIP = {"activation": "gelu_tanh", "class_token": False, "registers": 0, "positions": "learned"}
# Width, head width, MLP width and further settings, by a substring of the Hub id.
ARCHITECTURES: dict[str, tuple[int, int, int, dict[str, Any]]] = {
    "siglip2-base": (768, 64, 3072, SIGLIP | {"layers": 12, "position_grid": 14}),
    "siglip2-so400m": (1152, 72, 4304, SIGLIP | {"layers": 27, "position_resize": "bilinear"}),
    "dinov2-with-registers-base": (768, 64, 3072, {"layers": 12, "patch_size": 14, "positions": "learned"}),
    "dinov3-vitl16": (1024, 64, 4096, {"layers": 24, "positions": "axial"}),
}


def build_random_vit(
    source: str, experts: ExpertsConfig | None = None, dense_layers: int = 0, *, experts_norm: bool = False
) -> PretrainedVit:
    """A replacement for `load_vit` that reads no files."""
    *widths, settings = next(architecture for name, architecture in ARCHITECTURES.items() if name in source)
    block = BlockConfig.make_standard(*widths, bias=True, experts=experts, experts_norm=experts_norm)
    config = EncoderConfig(**block.model_dump() | settings, dense_layers=dense_layers)
    pooler_config = PoolerConfig(heads=config.heads, hidden_width=config.dense_width, norm_eps=1e-6)
    fill_zeros(encoder := Encoder(config))
    return PretrainedVit(source, encoder, None if config.class_token else Pooler(config.width, pooler_config))


def count_step_flops(task: DistillTask, lengths: Sequence[int]) -> float:
    """Count the matmul FLOPs that training needs: shared blocks once, and no gradients of frozen weights."""
    encoder, total = task.student.encoder, 3 * count_flops(task.student.heads, lengths)
    for teacher in task.get_frozen_helpers():
        extra_tokens = teacher.config.prefix_tokens - encoder.config.prefix_tokens
        total += count_flops(teacher, [length + extra_tokens for length in lengths])
    needs_input_gradient = encoder.patch_projection.weight.requires_grad
    for block in encoder.blocks[0 if needs_input_gradient else encoder.config.dense_layers :]:
        modules = (block.attention, *block.pools.values())
        trainable = sum(count_flops(module, lengths) for module in modules if next(module.parameters()).requires_grad)
        total += count_flops(block, lengths) * (1 + needs_input_gradient) + trainable
        needs_input_gradient = needs_input_gradient or trainable > 0
    return total


def measure_recipe(name: str, overrides: list[str], step_count: int, matmul_rate: float) -> list[str]:
    scratch_start = ["encoder={}"] if name.endswith("stage2") else []
    recipe = load_recipe(name, ["validation_images=0", *scratch_start, *overrides])
    config, lengths, loader_seconds = recipe.train, [], []
    context = DeviceContext.from_config(config)

    def load_teacher(source: str, device: torch.device, dtype: torch.dtype) -> PretrainedVit:
        return build_random_vit(source).to_frozen(device, dtype)

    def run_steps(count: int) -> None:
        lengths.clear()
        loader_seconds.clear()
        for step in range(1, count + 1):
            started = time.perf_counter()
            packs = list(islice(pack_iterator, config.accumulation))
            loader_seconds.append(time.perf_counter() - started)
            lengths.extend(sample.tokens for pack in packs for sample in pack)
            engine.run_step(packs, step, 0.01)

    with tempfile.TemporaryDirectory() as scratch:
        shapes = [(96, 450), (12, 1500)][: len(recipe.data_weights) or 1]
        directories = [write_images(Path(scratch, str(side)), count, side) for count, side in shapes]
        sources = ImageSources([ImageFiles(find_images(directory) * 100) for directory in directories])
        with DEVICE, mock.patch.multiple(builder, load_vit=build_random_vit, load_teacher=load_teacher):
            task = builder.build_task(recipe, sources, context).to(context.device)
        fill_zeros(task.student)
        engine, workers = TrainingEngine(task, config, context), get_default_worker_count(context.device)
        stream = PackStream(task.samples, config.tokens, 0, workers=workers, prefetch_count=config.accumulation)
        with closing(iter(stream)) as pack_iterator:
            warmup_seconds = measure_seconds(partial(run_steps, WARMUP_STEPS))
            with torch.compiler.set_stance("fail_on_recompile"):
                seconds = measure_seconds(partial(run_steps, step_count))
    memory = [torch.cuda.max_memory_allocated() / 1e9, torch.cuda.max_memory_reserved() / 1e9]
    return [
        name,
        f"{count_step_flops(task, lengths) / seconds / matmul_rate:.1%}",
        f"{sum(lengths) / seconds:,.0f}",
        f"{1000 * seconds / step_count:.0f}",
        f"{sum(loader_seconds) / seconds:.1%}",
        *(f"{gigabytes:.1f}" for gigabytes in memory),
        f"{warmup_seconds:.1f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipe", default="distill/base")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    arguments, rate = parser.parse_args(), measure_matmul_rate(get_fast_dtype(DEVICE))
    row = measure_recipe(arguments.recipe, arguments.overrides, arguments.steps, rate)
    header = [f"of {rate / 1e12:.0f} TFLOP/s", "tokens/s", "ms per step", "waiting for data", "peak GB", "reserved GB"]
    print_tables([[[torch.cuda.get_device_name() if DEVICE.type == "cuda" else "CPU", *header, "warmup s"], row]])


if __name__ == "__main__":
    main()
