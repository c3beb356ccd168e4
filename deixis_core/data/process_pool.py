"""A parallel map over fresh Python processes, for work that the GIL would serialize.

`multiprocessing` does not suit a library: `spawn` runs the user's script again in each worker, and `fork` is unsafe
beside threads and CUDA. These workers import only the mapped function's module, and exit when their input closes.
"""

import os
import pickle
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from deixis_core.errors import UserError

_PENDING_TASKS_PER_WORKER = 4
# One thread per worker. Without the thresholds, glibc returns each image buffer to the system and faults it in again.
_WORKER_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**28),
}


def count_usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def map_in_processes[T, R](function: Callable[[T], R], tasks: Iterable[T], worker_count: int) -> Iterator[R]:
    """Yield `function(task)` for each task, in order. The function, the tasks and the results must be picklable."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | _WORKER_ENVIRONMENT
    command = [sys.executable, "-m", __name__]
    workers: list[Any] = [
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
        for _ in range(worker_count)
    ]
    idle_workers = SimpleQueue[Any]()
    for worker in workers:
        idle_workers.put(worker)

    def run_task(task: T) -> R:
        worker = idle_workers.get()
        try:
            pickle.dump((function, task), worker.stdin)
            worker.stdin.flush()
            return pickle.load(worker.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            raise UserError("A worker process ended unexpectedly. Check the free memory, and try again.") from None
        finally:
            idle_workers.put(worker)

    executor, pending = ThreadPoolExecutor(worker_count), deque[Future[R]]()
    try:
        for task in tasks:
            pending.append(executor.submit(run_task, task))
            if len(pending) > _PENDING_TASKS_PER_WORKER * worker_count:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
    finally:
        for worker in workers:
            worker.kill()
        executor.shutdown(cancel_futures=True)
        for worker in workers:
            worker.communicate()


def _serve_tasks() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    with suppress(EOFError, BrokenPipeError):
        while True:
            function, task = pickle.load(sys.stdin.buffer)
            pickle.dump(function(task), sys.stdout.buffer)
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve_tasks()
