import pytest
import torch

from deixis_core.training import feature_cache
from deixis_core.training.feature_cache import FeatureCache

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("capacities_gb", "expected_misses"),
    [((1, 0), [4]), ((9 / 2**30, 0), [3, 4]), ((0, 1), [4]), ((5 / 2**30, 5 / 2**30), [3, 4])],
)
def test_key_is_recomputed_only_if_cache_was_full(capacities_gb, expected_misses, monkeypatch):
    monkeypatch.setattr(feature_cache, "_MIN_FREE_BYTES", 0)
    cache = FeatureCache(*capacities_gb)

    def list_misses(keys):
        misses = []

        def compute_features(indices):
            misses.extend(keys[index] for index in indices)
            return [(torch.tensor([10.0 * keys[index]]),) for index in indices]

        assert cache.get_or_compute(keys, compute_features, CPU)[0].tolist() == [10 * key for key in keys]
        return sorted(misses)

    assert list_misses([1, 2, 1, 3, 2]) == [1, 2, 3]
    assert list_misses([4, 3, 2, 1, 4]) == expected_misses


@pytest.mark.parametrize(("min_free_bytes", "expected_calls"), [(0, 1), (2**62, 2)])
def test_disk_cache_round_trips_and_leaves_free_space(min_free_bytes, expected_calls, monkeypatch):
    monkeypatch.setattr(feature_cache, "_MIN_FREE_BYTES", min_free_bytes)
    features = torch.randn(5, 3).bfloat16().T, torch.arange(7, dtype=torch.int8)
    cache, calls = FeatureCache(0, 1), []

    def compute_features(indices):
        calls.append(indices)
        return [features]

    for _ in range(2):
        torch.testing.assert_close(cache.get_or_compute(["a"], compute_features, CPU), features, atol=0, rtol=0)
    assert len(calls) == expected_calls


@pytest.mark.parametrize(("capacity_bytes", "expected_seconds"), [(100, (9, 21)), (8, (6, 0))])
def test_fill_time_is_extrapolated_until_the_cache_is_full(capacity_bytes, expected_seconds, monkeypatch):
    cache, calls = FeatureCache(capacity_bytes / 2**30), []
    monkeypatch.setattr(feature_cache.time, "monotonic", lambda: 3 * len(calls))

    def compute_features(indices):
        calls.append(indices)
        return [(torch.zeros(1),)]

    for key in "abac":
        cache.get_or_compute([key], compute_features, CPU)
    assert cache.estimate_fill_seconds(10) == expected_seconds
