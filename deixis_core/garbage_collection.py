"""Control of Python's cycle collector."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_MIN_FROZEN_OBJECTS = 500_000


@contextmanager
def pause_garbage_collection(*, freeze_survivors: bool = True) -> Iterator[None]:
    """Disable the cycle collector, which would otherwise traverse a growing dataset again and again.

    With `freeze_survivors`, a large dataset is then frozen. Later collections skip it, so they stay short, and forked
    workers do not copy its memory pages by writing to the collector's headers. Reference counting still frees it.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            if freeze_survivors and gc.get_count()[0] >= _MIN_FROZEN_OBJECTS:
                gc.freeze()
            gc.enable()
