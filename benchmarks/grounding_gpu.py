"""Times grounding steps from JPEG files to the optimizer. By default it uses random weights and generated images."""

import argparse
import json
import random
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.synthetic import fill_zeros, write_images, write_siglip_base
from benchmarks.timing import ON_GPU, measure_matmul_rate, measure_seconds
from deixis.datasets import RunData
from deixis.recipes import load_recipe
from deixis_core.data.loader import PackStream
from deixis_core.device import get_default_worker_count, make_autocast
from deixis_core.reporting.console import print_result, print_tables
from deixis_core.training.engine import TrainingEngine
from deixis_core.training.task import DeviceContext
from deixis_grounding.expressions.nouns import NOUNS
from deixis_grounding.training.builder import build_task
from deixis_grounding.training.task import GroundingTask

# Both are multiples of the three scales that the recipes cycle through. The timed steps outlast the loader's prefetch.
WARMUP_STEPS, TIMED_STEPS = (48, 120) if ON_GPU else (3, 3)
CLASS_COUNT, OBJECTS_PER_IMAGE = 80, 8


def write_labels(directory: Path, image_count: int) -> Path:
    """Write generated JPEG files and a COCO file of random triangles, and return the file."""
    rng, images, objects = random.Random(0), [], []
    for image_id, path in enumerate(sorted(write_images(directory / "images", image_count, 550).iterdir())):
        width, height = Image.open(path).size
        images.append({"id": image_id, "file_name": f"images/{path.name}", "width": width, "height": height})
        for category in rng.choices(rng.sample(range(CLASS_COUNT), 3), k=OBJECTS_PER_IMAGE):
            w, h = rng.uniform(20, width / 2), rng.uniform(20, height / 2)
            x, y = rng.uniform(0, width - w), rng.uniform(0, height - h)
            shape = {"bbox": [x, y, w, h], "segmentation": [[x, y, x + w, y + h / 2, x, y + h]]}
            objects.append({"id": len(objects), "image_id": image_id, "category_id": category, **shape})
    categories = [{"id": index, "name": name} for index, name in enumerate(NOUNS[:CLASS_COUNT])]
    content = {"images": images, "annotations": objects, "categories": categories}
    (path := directory / "labels.json").write_text(json.dumps(content))
    return path


def count_step_flops(task: GroundingTask) -> float:
    """Return the mean matmul FLOPs of the model's forward and backward pass. Encoding new texts is not counted."""
    context, batches = task.device_context, [task.samples.load(n, np.random.default_rng(n)) for n in range(3)]
    with torch.compiler.set_stance("force_eager"), make_autocast(context.device, context.dtype):
        for batch in batches:
            task.prepare_inputs([batch])
        with FlopCounterMode(display=False) as counter:
            for batch in batches:
                task([batch])["loss"].backward()
    return counter.get_total_flops() / len(batches)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--recipe", default="grounding/base")
    parser.add_argument("--data", action="append", type=Path, help="real labels, in place of generated ones")
    parser.add_argument("--profile", action="store_true", help="also print the device time of each kernel")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        start = {"expressions": {"labeller": None, "regions": None}}
        if not any(override.startswith("student=") for override in arguments.overrides):
            start["student"] = write_siglip_base(Path(scratch, "siglip"))
        recipe = load_recipe(arguments.recipe, start, arguments.overrides)
        paths = arguments.data or [write_labels(Path(scratch), 600 if ON_GPU else 30)]
        context = DeviceContext.from_config(recipe.train)
        task = build_task(recipe, RunData(paths, None, []).build_grounding_data(recipe), context)
        fill_zeros(task.grounder.head_sets)
        with torch.no_grad(), make_autocast(context.device, context.dtype):
            task.calibrate()
        engine, workers = TrainingEngine(task, recipe.train, context), get_default_worker_count(context.device)
        stream = PackStream(
            task.samples, recipe.train.tokens, 0, workers=workers, prefetch_count=2, device=context.device
        )
        with closing(iter(stream)) as packs:

            def run_steps(count: int) -> None:
                for _ in range(count):
                    start_time = time.perf_counter()
                    pack = next(packs)
                    steps.append((len(pack[0].cache_keys), time.perf_counter() - start_time))
                    engine.run_step([pack], 1, 0.01)

            steps = []
            warmup_seconds = measure_seconds(lambda: run_steps(WARMUP_STEPS))
            steps.clear()
            seconds = measure_seconds(lambda: run_steps(TIMED_STEPS))
            image_count, wait_seconds = np.sum(steps, axis=0)
            peak_bytes = torch.cuda.max_memory_reserved() if ON_GPU else 0
            if arguments.profile:
                with torch.profiler.profile() as profiler:
                    measure_seconds(lambda: run_steps(3))
                table = profiler.key_averages().table("self_device_time_total", row_limit=70, max_name_column_width=150)
                print_result(table)
        flops, rate = count_step_flops(task), measure_matmul_rate(context.dtype)
    results = {
        "images/s": f"{image_count / seconds:,.0f}",
        "ms per step": f"{1000 * seconds / TIMED_STEPS:.1f}",
        f"of {rate / 1e12:.1f} TFLOP/s": f"{flops * TIMED_STEPS / seconds / rate:.0%}",
        "waiting for data": f"{wait_seconds / seconds:.1%}",
        "peak GiB": f"{peak_bytes / 2**30:.1f}",
        "warm-up s": f"{warmup_seconds:.0f}",
    }
    print_tables([[list(results), list(results.values())]])


if __name__ == "__main__":
    main()
