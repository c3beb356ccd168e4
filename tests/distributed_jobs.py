"""Jobs whose results must not depend on the number of ranks. `accelerate launch` runs this file as a script."""

import socket
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import static_task
import tiny
import tiny_clip
import torch
from safetensors.torch import load_file

import deixis
from deixis.clip_datasets import load_clip_data
from deixis.recipes import load_recipe
from deixis_core.data.discovery import find_images
from deixis_core.data.shards import ImageFiles
from deixis_core.training import distributed
from deixis_core.training.engine import TrainingEngine
from deixis_core.training.sharding import gather_full_tensor
from deixis_core.training.task import DeviceContext
from deixis_distill import builder as distill_builder
from deixis_distill.clip import builder as clip_builder
from deixis_distill.curation import clustering
from deixis_distill.dataset import ImageSources
from deixis_grounding.training import builder as grounding_builder
from deixis_grounding.training.transforms import View

# Each rank's part of a global batch of 7 samples, by world size.
UNEVEN_SLICES = {1: [slice(7)], 2: [slice(1), slice(1, 7)], 3: [slice(1), slice(1, 3), slice(3, 7)]}


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def compute_gradients(task, samples, recipe):
    torch.manual_seed(1)
    for parameter in (p for p in task.parameters() if p.requires_grad):
        parameter.data.add_(0.05 * torch.randn_like(parameter))
    for name, buffer in task.named_buffers():
        if name.endswith(".experts.balance"):
            buffer[0] = -10  # This expert gets no tokens.
    pack = samples[UNEVEN_SLICES[distributed.get_world_size()][distributed.get_rank()]]
    TrainingEngine(task, recipe.train, task.device_context).accumulate_gradients([pack])
    return {name: gather_full_tensor(p.grad) for name, p in task.named_parameters() if p.requires_grad}


def load_samples(task):
    return [task.samples.load(position, np.random.default_rng(position)) for position in range(7)]


def run_distillation(recipes, run, shard):
    recipe = load_recipe(recipes / "student.yaml", {"init": str(run), "encoder": None, "train.shard": shard})
    context, sources = DeviceContext.from_config(recipe.train), ImageSources([ImageFiles(find_images(run / "scenes"))])
    task = distill_builder.build_task(recipe, sources, context)
    with torch.no_grad():
        task.calibrate()
        results = {"scores": task.eval().validate(), "scale": task.phi_s["dinov2"].scale}
    task = distill_builder.build_task(recipe, sources, context)
    return results | compute_gradients(task, load_samples(task), recipe)


def run_clip(recipes, run, shard):
    # A timm tower's batch norm would see only its own rank's images.
    overrides = {"image": {"timm": None, "encoder": tiny.ENCODER}, "train.shard": shard}
    recipe = load_recipe(recipes / "clip.yaml", overrides)
    with tempfile.TemporaryDirectory() as directory:
        data = load_clip_data(
            recipe, [tiny_clip.write_captions(run / "scenes", Path(directory, "captions.jsonl"))], None
        )
    task = clip_builder.build_task(recipe, data, DeviceContext.from_config(recipe.train))
    samples = load_samples(task)
    # Rank 0 has no text and, with three ranks, rank 1 has no image.
    samples[:3] = [replace(samples[0], text=None), *(replace(sample, pixels=()) for sample in samples[1:3])]
    return compute_gradients(task, samples, recipe)


def run_static_steps(recipes, run, shard):
    """Four Muon steps with dropout, EMA and expert balancing, each on six batches of two image sizes."""
    positions = range(distributed.get_rank(), 6, distributed.get_world_size())
    return static_task.run_steps(*static_task.make_engine(shard=shard), 4, positions)[1]


def run_step_jobs(recipes, run, shard):
    return {job.__name__: job(recipes, run, shard) for job in (run_distillation, run_clip, run_static_steps)}


def train_grounder(recipes, run, directory, head, **train):
    """Train on a global batch of two packs, with scale jitter and an unreadable image. Returns the exported weights."""
    overrides = {"student": str(run), "scale_jitter": 0.4, "validation_images": 0}
    train |= {"accumulation": 2 // distributed.get_world_size(), "average": 0.5, "steps": 8}
    head_overrides = tiny.REGIONS if head == "regions" else {}
    overrides = head_overrides | overrides | {"train": head_overrides.get("train", {}) | train}
    dataset_class = grounding_builder.GroundingDataset

    def build_dataset(*arguments, **options):
        # The region head gets the static shapes and the flat gradient buffer that it has on a GPU.
        return dataset_class(*arguments, **options | {"static_shapes": head == "regions"})

    def load_pixels(view, load_pixels=View.load_pixels):
        if view.record.name.endswith("3.png"):
            raise deixis.UserError(f"{view.record.name} cannot be decoded.")
        return load_pixels(view)

    with (
        mock.patch.object(grounding_builder, "GroundingDataset", build_dataset),
        mock.patch.object(View, "load_pixels", load_pixels),
    ):
        deixis.train(
            recipes / "grounder.yaml", run / "scenes/train.json", out=directory, overrides=overrides, resume=True
        )
    return load_file(directory / "model/model.safetensors")


def run_curation(run, directory):
    """Curate images, and more vectors than one part holds, with and without refinement."""
    directory.mkdir(exist_ok=True)
    vectors = directory / f"{distributed.get_rank()}.npy"
    np.save(vectors, np.random.default_rng(0).normal(size=(70_000, 16)) ** 3)
    tree = {"levels": [900, 30], "rounds": 2}
    jobs = [(vectors, {"tree": tree}), (vectors, {"tree": tree | {"refine_up_to": 100}})]
    jobs.append((run / "scenes/train", {"model": run / "student"}))
    with mock.patch.object(clustering, "_MAX_SINGLE_STAGE_CLUSTERS", 100):
        paths = [deixis.curate(source, 20, out=directory / str(n), **keys) for n, (source, keys) in enumerate(jobs)]
    return [path.read_text() for path in paths]


def main(recipes, run, directory):
    distributed.init_distributed()
    results = {shard: run_step_jobs(recipes, run, shard) for shard in (False, True)}
    results["eval"] = deixis.evaluate(run, run / "scenes/test.jsonl", out=directory / "eval")
    if distributed.get_world_size() == 2:
        results["curation"] = run_curation(run, directory / "curation")
        for head in ("voting", "regions"):
            for shard in (False, True):
                arguments = recipes, run, directory / f"{head}-{shard}", head
                results[head, shard] = train_grounder(*arguments, shard=shard, recompute=shard)
    if distributed.get_rank() == 0:
        torch.save(results, directory / "results.pt")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
