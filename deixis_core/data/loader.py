"""An infinite, resumable stream of packs. Each rank fills its own packs to the same token budget."""

import gc
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import chain, count
from typing import Any, Protocol, TypedDict

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, Dataset

from deixis_core.data.shared_memory import SharedMessage
from deixis_core.device import get_worker_start_method
from deixis_core.errors import UserError
from deixis_core.reporting.console import log_skipped_once

# A pack is selected from this many token budgets of samples.
_LOOKAHEAD_BUDGETS = 2
_SAMPLES_PER_MESSAGE = 8
_PREFETCHED_SAMPLES_PER_WORKER = 32
_MAX_UNREADABLE_FRACTION = 0.3
# A corrupt shard may come first, so the fraction's denominator is at least this or the size of the dataset.
_MIN_UNREADABLE_DENOMINATOR = 100_000


class Sample(Protocol):
    @property
    def tokens(self) -> int: ...


class SampleSource[SampleT: Sample](Protocol):
    """A dataset that is indexed by positions, which continue through any number of epochs.

    A source whose samples are whole collated batches also defines `batch_size`, the typical number of images in one.
    Each such sample is a pack of its own, and may define `pin_memory()` and `load_errors`, the messages
    for the images that it skipped.
    """

    @property
    def chunk(self) -> int:
        """The number of consecutive positions that are stored together, and that one worker should load."""

    def __len__(self) -> int:
        """The number of samples in an epoch."""

    def load(self, position: int, rng: np.random.Generator) -> SampleT:
        """Load a sample, using only `rng` for randomness. Raises UserError for an unreadable file."""


class StreamState(TypedDict):
    """One rank's progress. Chunks of positions are assigned to the ranks round-robin."""

    pending: list[int]
    """Positions that are assigned to the rank and not yet trained on."""
    next_chunk: int


def reshard_stream_state(states: Sequence[StreamState], world_size: int, chunk_size: int) -> list[StreamState]:
    """Redistribute the ranks' `states` among `world_size` ranks, so that no position is lost or repeated."""
    if len(states) == world_size:
        return list(states)
    frontier = max(state["next_chunk"] for state in states)
    pending = [position for state in states for position in state["pending"]]
    for state in states:
        for chunk in range(state["next_chunk"], frontier, len(states)):
            pending += _get_positions(chunk, chunk_size)
    pending.sort()
    return [StreamState(pending=pending[rank::world_size], next_chunk=frontier + rank) for rank in range(world_size)]


class PackStream[SampleT: Sample]:
    """Yields lists of samples with at most `budget` tokens in all. A larger sample is a pack of its own."""

    def __init__(
        self,
        samples: SampleSource[SampleT],
        budget: int,
        seed: int,
        *,
        rank: int = 0,
        world_size: int = 1,
        workers: int = 0,
        prefetch_count: int = 1,
        device: torch.device | None = None,
    ) -> None:
        """With `workers`, a thread keeps `prefetch_count` packs ready, and pins collated batches for a GPU `device`."""
        self._samples, self._budget, self._seed = samples, budget, seed
        self._world_size, self._workers, self._prefetch_count = world_size, workers, prefetch_count if workers else 0
        self._batch_size: int | None = getattr(samples, "batch_size", None)
        self._pin_device = device if self._batch_size and device and device.type == "cuda" else None
        self.state = StreamState(pending=[], next_chunk=rank)
        """The state after the last pack that was yielded."""
        self.unreadable_count = 0

    @property
    def epochs(self) -> float:
        consumed = self.state["next_chunk"] * self._samples.chunk - len(self.state["pending"]) * self._world_size
        return consumed / len(self._samples)

    def __iter__(self) -> Generator[list[SampleT], None, None]:
        """Closing the iterator stops its workers."""
        with closing(self._iter_packs()) as packs:
            # The first pack starts the workers from this thread. A background thread receives all later ones.
            pack, self.state = next(packs)
            with ThreadPoolExecutor(1) as reader:
                futures = deque(reader.submit(next, packs) for _ in range(self._prefetch_count))
                while True:
                    yield pack
                    pack, self.state = futures.popleft().result() if futures else next(packs)
                    if self._prefetch_count:
                        futures.append(reader.submit(next, packs))

    def _iter_packs(self) -> Generator[tuple[list[SampleT], StreamState], None, None]:
        next_chunk, unloaded = self.state["next_chunk"], deque(self.state["pending"])
        buffer: list[tuple[int, SampleT]] = []
        token_count = 0
        for load_count, sample in enumerate(self._iter_samples(list(unloaded), next_chunk), 1):
            if not unloaded:
                unloaded.extend(_get_positions(next_chunk, self._samples.chunk))
                next_chunk += self._world_size
            position = unloaded.popleft()
            for error in [sample] if isinstance(sample, UserError) else getattr(sample, "load_errors", ()):
                self._record_unreadable(str(error), load_count)
            if isinstance(sample, UserError):
                continue
            buffer.append((position, sample))
            token_count += sample.tokens
            while buffer and (self._batch_size or token_count >= _LOOKAHEAD_BUDGETS * self._budget):
                selected = select_fullest_pack([each.tokens for _, each in buffer], self._budget)
                pack = [buffer.pop(index)[1] for index in reversed(selected)][::-1]
                token_count -= sum(each.tokens for each in pack)
                yield (
                    pack,
                    StreamState(pending=[*(position for position, _ in buffer), *unloaded], next_chunk=next_chunk),
                )

    def _iter_samples(self, pending: list[int], next_chunk: int) -> Iterator[Any]:
        chunk_size = self._samples.chunk
        assigned = chain.from_iterable(_get_positions(n, chunk_size) for n in count(next_chunk, self._world_size))
        message_size = (
            _SAMPLES_PER_MESSAGE if self._workers and chunk_size == 1 and not self._batch_size else chunk_size
        )
        prefetch_factor = max(2, _PREFETCHED_SAMPLES_PER_WORKER // message_size) if not self._batch_size else 2
        uses_shared_memory = self._workers and hasattr(os, "memfd_create")
        loader = DataLoader(
            _SeededDataset(self._samples, self._seed),
            batch_sampler=chain(*(BatchSampler(each, message_size, drop_last=False) for each in (pending, assigned))),
            num_workers=self._workers,
            multiprocessing_context=get_worker_start_method(self._workers),
            collate_fn=SharedMessage.from_object if uses_shared_memory else list,
            worker_init_fn=_init_worker,
            prefetch_factor=prefetch_factor if self._workers else None,
        )
        for message in loader:
            # The current device is thread-local, and pinning would otherwise create a CUDA context on GPU 0.
            with torch.cuda.device(self._pin_device or -1):
                is_pinned = self._pin_device is not None
                samples = message.read_object(pin_memory=is_pinned) if uses_shared_memory else message
                samples = [x.pin_memory() if is_pinned and hasattr(x, "pin_memory") else x for x in samples]
            yield from samples

    def _record_unreadable(self, message: str, load_count: int) -> None:
        self.unreadable_count += 1
        log_skipped_once(message)
        image_count, epoch_size = (size * (self._batch_size or 1) for size in (load_count, len(self._samples)))
        denominator = max(image_count, 20, min(epoch_size, _MIN_UNREADABLE_DENOMINATOR))
        if self.unreadable_count > _MAX_UNREADABLE_FRACTION * denominator:
            raise UserError(
                f"Too many images cannot be read: {self.unreadable_count:,} of {image_count:,}. Last error: {message}"
            )


def select_fullest_pack(sizes: Sequence[int], budget: int) -> list[int]:
    """Return the indices of the subset that includes item 0 and best fills `budget`. Ties prefer earlier items."""
    capacity = max(0, budget - sizes[0])
    # Subset sum: bit n of `sums[i]` is set if some of the items from index i onward add up to n.
    sums = [1] * (len(sizes) + 1)
    for index in range(len(sizes) - 1, 0, -1):
        sums[index] = (sums[index + 1] | sums[index + 1] << sizes[index]) & ((2 << capacity) - 1)
    selected, remaining = [0], sums[1].bit_length() - 1
    for index, size in enumerate(sizes[1:], 1):
        if size <= remaining and sums[index + 1] >> (remaining - size) & 1:
            selected.append(index)
            remaining -= size
    return selected


def _init_worker(worker_index: int) -> None:
    # Launchers and terminals signal all processes, and a worker's death would abort the run before it has saved.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    # Collecting inherited objects would copy their memory pages, and would crash on a CUDA tensor.
    gc.freeze()
    threading.Thread(target=_wait_for_parent_exit, daemon=True).start()


def _wait_for_parent_exit() -> None:
    """Exit with the parent. torch's watchdog shuts down cleanly, which blocks on a pipe that has no reader."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _get_positions(chunk: int, chunk_size: int) -> range:
    return range(chunk * chunk_size, (chunk + 1) * chunk_size)


class _SeededDataset(Dataset[Any]):
    def __init__(self, samples: SampleSource[Any], seed: int) -> None:
        self._samples, self._seed = samples, seed

    def __getitem__(self, position: int) -> Any:
        try:
            return self._samples.load(position, np.random.default_rng([self._seed, 1, position]))
        except UserError as error:
            return error
