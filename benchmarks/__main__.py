"""Runs every benchmark that needs no dataset and no download, each in its own process."""

import argparse
import subprocess
import sys
from pathlib import Path

from benchmarks.timing import ON_GPU

ON_ANY_DEVICE = ["encoder", "inference"]
NAMES = (
    ["distill_gpu", "grounding_gpu", *ON_ANY_DEVICE]
    if ON_GPU
    else [*ON_ANY_DEVICE, "loading", "scoring", "commands", "cpu_contention"]
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--siglino", type=Path, help="a checkout of tiiuae/siglino, to compare with the authors' encoder"
    )
    checkout, failed = parser.parse_args().siglino, []
    for name in NAMES:
        print(f"\n{name}", flush=True)
        options = ["--siglino", str(checkout)] if checkout and name == "encoder" else []
        if subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *options], check=False).returncode:
            failed.append(name)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
