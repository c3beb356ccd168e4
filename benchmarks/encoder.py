"""Encoder throughput of deixis-base and three released students, against peak FLOP/s and the authors' code."""

import argparse
import copy
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from benchmarks.synthetic import fill_zeros, generate_image
from benchmarks.timing import DEVICE, ON_GPU, compare_timings, count_flops, measure_matmul_rate, require_close
from deixis.recipes import load_recipe
from deixis_core.data.config import Resolution
from deixis_core.data.packing import ImagePack
from deixis_core.nn.config import EncoderConfig, ExpertsConfig, FeatureHeadConfig, PoolerConfig
from deixis_core.process import configure_process
from deixis_core.reporting.console import print_tables
from deixis_distill.config import StudentConfig
from deixis_distill.importer import convert_state_dict
from deixis_distill.student import Student

MODELS = {
    "dense 30M": ("distill/paper-dense-30m", "dense-30M"),
    "MoE top-2": ("distill/paper-top2", "siglino-0.15B"),
    "MoE top-6": ("distill/paper-stage1", "siglino-0.3B"),
}
COPIES = 8 if ON_GPU else 1
BATCHES = {
    f"{8 * COPIES} images of 256²": [(16, 16)] * 8 * COPIES,
    f"{6 * COPIES} of 96 to 768 patches": sorted([(8, 12), (12, 16), (16, 16), (16, 24), (24, 20), (24, 32)] * COPIES),
}
BASE_BATCHES = {"one of 256²": [(16, 16)], "five tiles of 256²": [(16, 16)] * 5}
DTYPE = torch.bfloat16 if ON_GPU else torch.float32


def build_student(recipe: str) -> Student:
    pooler = PoolerConfig(heads=16, hidden_width=4304, norm_eps=1e-5)
    heads = {
        "dinov3": FeatureHeadConfig(source="", width=1024),
        "siglip2": FeatureHeadConfig(source="", width=1152, pooler=pooler),
    }
    student = Student(StudentConfig(encoder=load_recipe(recipe).encoder, heads=heads, resolution=Resolution()))
    fill_zeros(student)
    return student.eval().to(DEVICE)


def build_base_student() -> Student:
    """Build the encoder of deixis-base: SigLIP2-base, with experts beside its upper feed-forward networks."""
    experts = ExpertsConfig(count=4, active=1, width=96)
    options = {"class_token": False, "registers": 0, "positions": "learned", "bias": True, "activation": "gelu_tanh"}
    encoder = EncoderConfig.make_standard(768, 64, 3072, layers=12, dense_layers=6, experts=experts, **options)
    student = Student(StudentConfig(encoder=encoder, heads={}, resolution=Resolution()))
    fill_zeros(student)
    return student.eval().to(DEVICE)


def build_reference_pair(checkout: Path, name: str) -> tuple[Student, Any]:
    """Return a student and the authors' randomly initialized model that it is imported from."""
    sys.path.insert(0, str(checkout))
    from siglino import attention, configs, model

    # Without a device, the authors' block mask fails on a CPU.
    attention.create_block_mask = partial(attention.create_block_mask, device=DEVICE)
    reference = model.SigLino(settings := configs.siglino_configs[name]).to(DEVICE).eval()
    reference.init_weights()
    fill_zeros(reference)
    return convert_state_dict(reference.state_dict(), settings.moe_args.top_k, name).to(DEVICE), reference.to(DTYPE)


def make_reference_forward(reference: Any, pack: ImagePack) -> Callable[[], Any]:
    patches = pack.normalize_pixels([0.5] * 3, [0.5] * 3).to(DTYPE).split(pack.patches.lengths)
    grids = torch.tensor(pack.grids, device=DEVICE)
    return partial(reference, pad_sequence(list(patches), batch_first=True), pack.patches.valid.float(), grids, ON_GPU)


def iter_models(checkout: Path | None) -> Iterator[tuple[str, Student, Any, dict[str, Any]]]:
    for name, (recipe, reference_name) in MODELS.items():
        student, reference = (
            build_reference_pair(checkout, reference_name) if checkout else (build_student(recipe), None)
        )
        yield name, student, reference, BATCHES
    yield "SigLIP2-base with experts", build_base_student(), None, BASE_BATCHES


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--siglino", type=Path, help="a checkout of tiiuae/siglino; it needs einops")
    # The same process settings as `deixis embed`, for both implementations.
    configure_process()
    checkout, rate, rows = parser.parse_args().siglino, measure_matmul_rate(DTYPE), []
    for name, student, reference, batches in iter_models(checkout):
        students = {"ours": student} | ({"ours, compiled": copy.deepcopy(student).compile()} if ON_GPU else {})
        for batch, grids in batches.items():
            images = [
                np.asarray(generate_image((16 * width, 16 * height), n)) for n, (height, width) in enumerate(grids)
            ]
            pack = ImagePack.from_images(images, 16).to(DEVICE)
            # A new pack for each call, so that its cached indices are not reused.
            jobs = {key: lambda s=s, p=pack: s.infer(ImagePack(p.pixels, p.grids)) for key, s in students.items()}
            outputs = [job()["student"].patches_PC for job in jobs.values()]
            if reference is not None:
                jobs["authors"] = make_reference_forward(reference, pack)
                expected = pack.patches.unpad(jobs["authors"]()["patch_features"]["siglino"])
                for output in outputs:
                    # In bfloat16 the two implementations route near ties differently.
                    require_close(output, expected, 0.15 if ON_GPU else 0.01)
            lengths = [length + student.config.encoder.prefix_tokens for length in pack.patches.lengths]
            times = compare_timings(jobs, 15 if ON_GPU else 3)
            for key, time in times.items():
                ratio = f"{times['authors'] / time:.2f}" if reference else "-"
                utilization = count_flops(student, lengths) / time / rate
                rows.append([name, batch, key, f"{sum(lengths) / time:,.0f}", f"{utilization:.0%}", ratio])
    print_tables([[["model", "batch", "code", "tokens/s", f"of {rate / 1e9:,.0f} GFLOP/s", "ratio"], *rows]])


if __name__ == "__main__":
    main()
