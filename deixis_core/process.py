"""Process-wide performance settings. The command line applies them; the library never changes its host process."""

import ctypes
import gc
import os
import platform
import sys
import threading

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_OPENMP_SPIN_COUNT = 1000
_MIN_CACHED_KERNELS, _MAX_CACHED_KERNELS = 1024, 4096
_BYTES_PER_KERNEL = 700_000
_KERNEL_CACHE_MEMORY_FRACTION = 0.1
_STARTUP_GC_THRESHOLD, _STARTUP_SECONDS = 200_000, 10


def configure_process() -> None:
    """Tune OpenMP, oneDNN, malloc and the garbage collector, before torch is imported. The user's variables stay."""
    if not os.environ.keys() & {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"}:
        # When another program runs, a spinning thread takes the core from the thread that it waits for.
        # A few microseconds of spinning still bridge the gap between two operators.
        os.environ.update(OMP_WAIT_POLICY="PASSIVE", GOMP_SPINCOUNT=str(_OPENMP_SPIN_COUNT))
    if platform.libc_ver()[0] == "glibc":
        # oneDNN builds a kernel per shape, and packs have more shapes than its default cache of 1,024 holds.
        memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        capacity = min(int(_KERNEL_CACHE_MEMORY_FRACTION * memory_bytes / _BYTES_PER_KERNEL), _MAX_CACHED_KERNELS)
        os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", str(max(capacity, _MIN_CACHED_KERNELS)))
        _keep_freed_memory()
    if "torch" not in sys.modules:
        # Collections during imports free nothing and cost 0.3 s. Later, delaying them would keep large tensors alive.
        timer = threading.Timer(_STARTUP_SECONDS, gc.set_threshold, gc.get_threshold())
        timer.daemon = True
        timer.start()
        gc.set_threshold(_STARTUP_GC_THRESHOLD)


def _keep_freed_memory() -> None:
    """By default glibc unmaps each large tensor, and the next one's page faults cost 20% of a training step."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
