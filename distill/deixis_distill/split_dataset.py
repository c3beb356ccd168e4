"""The train/validation split and the sample order that both distillation tasks use."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from deixis_core.data.batching import batch_by_tokens
from deixis_core.data.loader import Sample
from deixis_core.data.prefetch import prefetch_map
from deixis_core.data.sampler import MixtureSampler, StorageBlocks
from deixis_core.reporting.console import show_progress
from deixis_core.training import distributed
from deixis_core.training.config import TrainConfig

ItemKey = tuple[int, int]
"""The index of a source, and the index of an item in that source."""


class SplitDataset[SampleT: Sample](ABC):
    """Holds out the first `validation_counts[i]` items of source i, and trains on the next `training_counts[i]`."""

    def __init__(
        self,
        blocks: Sequence[StorageBlocks],
        validation_counts: Sequence[int],
        training_counts: Sequence[int],
        weights: Sequence[float],
        config: TrainConfig,
    ) -> None:
        self._validation_counts, self._token_budget = validation_counts, config.tokens
        parts = list(map(StorageBlocks.slice_items, blocks, validation_counts, training_counts))
        self._sampler = MixtureSampler(parts, weights, config.seed)

    def __len__(self) -> int:
        return len(self._sampler)

    @abstractmethod
    def load_item(self, key: ItemKey, rng: np.random.Generator) -> SampleT: ...

    def load(self, position: int, rng: np.random.Generator) -> SampleT:
        return self.load_item(self._get_key(position), rng)

    def get_calibration_keys(self, count: int) -> list[ItemKey]:
        """Return the keys of the first `count` training items."""
        return [self._get_key(position) for position in range(min(count, len(self)))]

    def get_validation_keys(self) -> list[ItemKey]:
        return [(source, index) for source, count in enumerate(self._validation_counts) for index in range(count)]

    def iter_batches(
        self, keys: Sequence[ItemKey], title: str, load_item: Callable[..., SampleT] | None = None
    ) -> Iterator[list[SampleT]]:
        """Yield this rank's shard of `keys` in batches, skipping unreadable items. `title` labels the progress bar."""
        local_keys, load = distributed.get_local_shard(keys), load_item or self.load_item
        samples = prefetch_map(lambda key: load(key, np.random.default_rng(key)), local_keys, skip_unreadable=True)
        with show_progress(title, len(local_keys)) as advance:
            for batch in batch_by_tokens(samples, lambda sample: sample.tokens, self._token_budget):
                yield batch
                advance(len(batch))

    def _get_key(self, position: int) -> ItemKey:
        source, index = self._sampler[position]
        return source, self._validation_counts[source] + index
