"""Training throughput on an idle CPU and beside one busy process. It fails if less than 45% remains.

Run it on an otherwise idle machine.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.processes import measure_command
from deixis.recipes import load_recipe
from deixis_core.reporting.console import print_tables
from deixis_grounding.data.synthetic import write_scenes

MIN_FRACTION = 0.45
LOG_EVERY = 10


@contextmanager
def run_busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def measure_throughput(labels: Path, steps: int) -> float:
    """Return the tokens per second of the command line, which sets OpenMP's wait policy."""
    encoder = load_recipe("distill/quickstart").encoder.model_dump_json()
    overrides = [f"encoder={encoder}", "validation_images=0", f"train.steps={steps}", f"train.log_every={LOG_EVERY}"]
    with tempfile.TemporaryDirectory() as output_directory:
        measure_command("train", "grounding/quickstart", *overrides, "--data", labels, "--out", output_directory)
        lines = map(json.loads, Path(output_directory, "metrics.jsonl").read_text().splitlines())
    # The first steps build kernels.
    return statistics.median(line["tokens_per_second"] for line in lines if line["step"] > LOG_EVERY)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60, help="steps per run; at least 20")
    steps = parser.parse_args().steps
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OMP_WAIT_POLICY", "GOMP_SPINCOUNT"):
        os.environ.pop(name, None)
    with tempfile.TemporaryDirectory() as scratch:
        write_scenes(scenes := Path(scratch, "scenes"), 500, 1, load_recipe("grounding/quickstart").expressions.kinds)
        idle = measure_throughput(scenes / "train.json", steps)
        with run_busy_process():
            busy = measure_throughput(scenes / "train.json", steps)
    header = ["tokens/s", "idle", "beside a busy process", "fraction"]
    print_tables([[header, ["grounding/quickstart", f"{idle:,.0f}", f"{busy:,.0f}", f"{busy / idle:.0%}"]]])
    if busy < MIN_FRACTION * idle:
        sys.exit(f"Less than {MIN_FRACTION:.0%} of the throughput remains.")


if __name__ == "__main__":
    main()
