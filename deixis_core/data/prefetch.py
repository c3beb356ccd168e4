"""Prefetching in a thread pool. Pillow releases the GIL while it decodes, so threads run in parallel."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from deixis_core.errors import UserError
from deixis_core.reporting.console import log_skipped_once

_MAX_THREADS = 8
_PREFETCH_PER_THREAD = 4


def prefetch_map[T, R](load: Callable[[T], R], items: Iterable[T], *, skip_unreadable: bool = False) -> Iterator[R]:
    """Yield `load(item)` in order. With `skip_unreadable`, an item that raises UserError is logged and omitted."""
    for future in _iter_futures(load, items):
        if skip_unreadable and isinstance(error := future.exception(), UserError):
            log_skipped_once(str(error))
        else:
            yield future.result()


def _iter_futures[T, R](load: Callable[[T], R], items: Iterable[T]) -> Iterator[Future[R]]:
    thread_count, futures = min(_MAX_THREADS, os.cpu_count() or 1), deque[Future[R]]()
    with ThreadPoolExecutor(thread_count) as pool:
        for item in items:
            futures.append(pool.submit(load, item))
            if len(futures) > thread_count * _PREFETCH_PER_THREAD:
                yield futures.popleft()
        yield from futures
