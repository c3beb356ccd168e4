"""The wall time and peak memory of a command, including start-up."""

import subprocess
import sys
import time
from typing import NamedTuple


class ProcessCost(NamedTuple):
    seconds: float
    gigabytes: float

    def format_cells(self) -> list[str]:
        return [f"{self.seconds:.2f}" if self.seconds < 1 else f"{self.seconds:.1f}", f"{self.gigabytes:.2f}"]


def measure_command(*arguments: object, fails: bool = False) -> ProcessCost:
    return measure_python("-m", "deixis", *arguments, fails=fails)


def measure_python(*arguments: object, fails: bool = False) -> ProcessCost:
    # A child's peak RSS starts at its parent's, so a small wrapper process starts the command.
    wrapper = "import resource as r, subprocess as s, sys; c = s.call(sys.argv[1:], stdout=2); "
    wrapper += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss); sys.exit(c)"
    command = [sys.executable, "-S", "-c", wrapper, sys.executable, *map(str, arguments)]
    start_time = time.perf_counter()
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if bool(result.returncode) != fails:
        sys.exit(f"{arguments[:4]} exited with status {result.returncode}:\n{result.stderr[-2000:]}")
    return ProcessCost(time.perf_counter() - start_time, int(result.stdout) * 1024 / 1e9)
