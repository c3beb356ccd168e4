from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from deixis_core.data.sampler import MixtureSampler, StorageBlocks


@given(st.lists(st.integers(0, 300), min_size=1, max_size=9).filter(any), st.integers(1, 4))
def test_each_epoch_visits_each_item_as_often_as_its_weight(sizes, window):
    sets = [StorageBlocks(np.array(sizes), window), StorageBlocks.from_count(0), StorageBlocks.from_count(40)]
    sampler = MixtureSampler(sets, [1, 1, 2.5])
    epochs = [[sampler[epoch * len(sampler) + index] for index in range(len(sampler))] for epoch in range(2)]
    for epoch in epochs:
        assert sorted(item for dataset, item in epoch if dataset == 0) == list(range(sum(sizes)))
    assert Counter(item for epoch in epochs for dataset, item in epoch if dataset == 2) == dict.fromkeys(range(40), 5)
    assert epochs[0] != epochs[1]


def test_200_million_items_are_read_from_few_shards_at_a_time():
    sampler = MixtureSampler([StorageBlocks(np.full(20_000, 10_000), 4)])
    assert len({sampler[position][1] // 10_000 for position in range(150_000_000, 150_002_000)}) == 4


def test_epoch_of_several_segments_is_a_permutation():
    sampler = MixtureSampler([StorageBlocks.from_count(6000), StorageBlocks.from_count(3000)])
    assert len({sampler[position] for position in range(9000)}) == 9000
