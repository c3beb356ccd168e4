import multiprocessing
import os
import signal
import subprocess
import sys
import time
from itertools import combinations, islice
from typing import NamedTuple

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from deixis.recipes import load_recipe
from deixis_core.data.images import compute_patch_grid
from deixis_core.data.loader import PackStream, reshard_stream_state, select_fullest_pack
from deixis_core.errors import UserError


class Item(NamedTuple):
    position: int
    tokens: int


class Items:
    def __init__(self, chunk=1, is_corrupt=lambda position: False, count_tokens=lambda rng: int(rng.integers(1, 10))):
        self.chunk, self.is_corrupt, self.count_tokens = chunk, is_corrupt, count_tokens

    def __len__(self):
        return 100

    def load(self, position, rng):
        if self.is_corrupt(position):
            raise UserError(f"item {position} is corrupt")
        return Item(position, self.count_tokens(rng))


class Batch(NamedTuple):
    arrays: dict
    load_errors: list
    tokens: int = 5


class Batches(Items):
    batch_size = 10

    def load(self, position, rng):
        values = torch.from_numpy(rng.normal(size=(70, 30)))
        arrays = {
            "bytes": values.byte()[0, :3],
            "transposed": values.bfloat16().T,
            "scalar": values[1, 1],
            "empty": torch.empty(0, 4),
            "mask": values > 0,
            "numpy": values.numpy()[::-1].copy().T,
            "small": np.arange(3),
        }
        return Batch(arrays, [f"image {position} is corrupt"] * (position % 2))


@given(st.lists(st.integers(1, 12), min_size=1, max_size=8), st.integers(1, 40))
def test_selected_pack_is_fullest_that_contains_oldest_item(sizes, budget):
    sums = (sizes[0] + sum(subset) for n in range(len(sizes)) for subset in combinations(sizes[1:], n))
    expected = max((total for total in sums if total <= budget), default=sizes[0])
    assert sum(sizes[index] for index in select_fullest_pack(sizes, budget)) == expected


@given(st.integers(0, 12), st.integers(4, 40), st.sampled_from([1, 7]))
def test_resumed_stream_continues_at_same_pack(stop, budget, chunk):
    reference, first, second = (PackStream(Items(chunk, lambda p: p % 11 == 3), budget, 0) for _ in range(3))
    before = list(islice(first, stop))
    second.state = first.state
    assert before + list(islice(second, 15 - stop)) == list(islice(reference, 15))


@settings(max_examples=10)
@given(st.lists(st.integers(1, 4), min_size=2, max_size=4), st.sampled_from([1, 7]))
def test_changing_world_size_loses_and_repeats_no_position(world_sizes, chunk):
    positions, states = [], None
    for world_size, pack_count in zip(world_sizes, [*[5] * (len(world_sizes) - 1), 200]):
        streams = [PackStream(Items(chunk), 20, 0, rank=rank, world_size=world_size) for rank in range(world_size)]
        for stream, state in zip(streams, reshard_stream_state(states, world_size, chunk) if states else []):
            stream.state = state
        positions += [item.position for stream in streams for pack in islice(stream, pack_count) for item in pack]
        states = [stream.state for stream in streams]
    assert len(positions) == len(set(positions))
    assert set(range(500)) <= set(positions)


def test_packs_of_mixed_resolutions_are_97_percent_full():
    recipe = load_recipe("distill/paper-stage2")
    weights, budget = np.array([size.weight for size in recipe.sizes]), recipe.train.tokens

    def count_tokens(rng):
        size = recipe.sizes[rng.choice(len(weights), p=weights / weights.sum())]
        rows, columns = compute_patch_grid(
            rng.integers(*{(1,): (200, 500), (2,): (1000, 2200)}[size.data], 2), 16, size
        )
        return int(rows * columns + 5)

    streams = [PackStream(Items(count_tokens=count_tokens), budget, 0, rank=rank, world_size=4) for rank in range(4)]
    totals = np.array([[sum(item.tokens for item in pack) for pack in islice(stream, 100)] for stream in streams])
    assert 0.97 * budget <= totals.min() <= totals.max() <= budget


def test_workers_preserve_order_ignore_stop_signals_and_exit_with_stream():
    packs = iter(PackStream(Items(is_corrupt=lambda position: position == 5), 20, 0, workers=1))
    first = next(packs)
    (worker,) = multiprocessing.active_children()
    for number in (signal.SIGTERM, signal.SIGINT):
        os.kill(worker.pid, number)
    assert [first, *islice(packs, 40)] == list(islice(PackStream(Items(1, lambda position: position == 5), 20, 0), 41))
    packs.close()
    assert not worker.is_alive()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_collated_batches_arrive_unchanged_and_without_lookahead(device):
    reference, stream = (
        PackStream(Batches(), 20, 0),
        PackStream(Batches(), 20, 0, workers=2, device=torch.device(device)),
    )
    for (expected,), (actual,) in islice(zip(reference, stream), 6):
        torch.testing.assert_close(actual.arrays, expected.arrays, atol=0, rtol=0)
        assert device == "cpu" or actual.arrays["mask"].is_pinned()
    assert stream.state == reference.state == {"pending": [], "next_chunk": 6}
    assert reference.unreadable_count == 3


def test_too_many_unreadable_images_stop_stream():
    with pytest.raises(UserError, match="Too many images cannot be read"):
        list(islice(PackStream(Items(is_corrupt=lambda position: position % 2), 20, 0), 100))


SCRIPT = """
import types, multiprocessing, time
from deixis_core.data.loader import PackStream

class Samples:
    chunk = 1
    def __len__(self):
        return 100
    def load(self, position, rng):
        return types.SimpleNamespace(tokens=1, pixels=bytes(200_000))

next(packs := iter(PackStream(Samples(), 1, 0, workers=2)))
print(*(worker.pid for worker in multiprocessing.active_children()), flush=True)
time.sleep(600)
"""


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_workers_of_script_without_main_guard_exit_when_it_is_killed(tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE) as parent:
        workers = [psutil.Process(int(pid)) for pid in parent.stdout.readline().split()]
        parent.kill()
    deadline = time.monotonic() + 20
    while any(map(is_alive, workers)) and time.monotonic() < deadline:
        time.sleep(0.05)
    survivors = list(filter(is_alive, workers))
    for worker in survivors:
        worker.kill()
    assert (len(workers), survivors) == (2, [])
