import pytest
import torch
import torch.nn.functional as F
import transformers

from deixis_core.errors import UserError
from deixis_core.nn.config import TextTowerConfig
from deixis_core.pretrained.text import TextTokenizer, TextTower, load_text_tower
from deixis_core.pretrained.text_cache import TextFeatureCache
from deixis_core.pretrained.text_calibration import calibrate_text_tower


@pytest.fixture
def tower(pretrained):
    return load_text_tower(str(pretrained / "siglip"))


@pytest.fixture
def tokenizer(pretrained, tower):
    return TextTokenizer(pretrained / "siglip", tower.config)


def make_token_ids(text_count, max_length):
    lengths_Q = torch.randint(1, max_length + 1, (text_count,))
    return torch.randint(1, 32, (text_count, 64)) * (torch.arange(64) < lengths_Q[:, None]), lengths_Q.tolist()


@torch.no_grad()
def test_tower_equals_the_stock_model(pretrained, tower, tokenizer):
    ids_QL, lengths = tokenizer(["Red circle", "the blue square left of the cross"])
    stock = transformers.SiglipModel.from_pretrained(pretrained / "siglip").text_model.double()
    last_inputs = []
    stock.encoder.layers[-1].register_forward_pre_hook(lambda _, arguments: last_inputs.append(arguments[0]))
    embeddings_QE = F.normalize(stock(input_ids=ids_QL).pooler_output)
    states_QLD = sum(F.layer_norm(x, (32,)) for x in (last_inputs[0], stock.embeddings.token_embedding(ids_QL)))
    assert lengths == [4, 9]
    for actual, expected in zip(tower.encode_tokens(ids_QL, lengths), (embeddings_QE, states_QLD)):
        torch.testing.assert_close(actual, expected.float(), atol=1e-4, rtol=0)


def test_approximation_improves_with_the_budget_and_long_texts_stay_exact(tower):
    calibration, (ids_QL, lengths) = make_token_ids(48, 6), make_token_ids(24, 9)
    expected, is_long_Q, errors = tower(ids_QL), torch.tensor(lengths) > 6, []
    for position_count in (2, 12, 64):
        calibrate_text_tower(tower, *calibration, [(3, position_count), (6, position_count)])
        loaded = TextTower(TextTowerConfig(**tower.config.model_dump()))
        loaded.load_state_dict(tower.state_dict())
        actual = loaded.encode_tokens(ids_QL, lengths)
        torch.testing.assert_close(actual.embeddings_QE[is_long_Q], expected.embeddings_QE[is_long_Q])
        errors.append([float((x - y).norm() / (y - y.mean(0)).norm()) for x, y in zip(actual, expected)])
    for coarse, fine, complete in zip(*errors):
        assert complete < 1e-3 < fine < min(0.2, coarse / 2)
    with pytest.raises(UserError, match=r"\(20, 8\) needs calibration texts"):
        calibrate_text_tower(tower, *calibration, [(6, 8), (20, 8)])


@pytest.fixture
def cache_path(tmp_path, monkeypatch):
    monkeypatch.setenv("DEIXIS_CACHE", str(tmp_path))
    return tmp_path / "text-features-v1/features.sqlite"


def test_cached_features_persist_for_one_tower_and_variant(tower, tokenizer, cache_path):
    features = torch.randn(8), torch.randn(3, 8).bfloat16()
    TextFeatureCache(tower, tokenizer, "cpu").save_features({"secret text": features})
    loaded = TextFeatureCache(tower, tokenizer, "cpu").load_features(["other", "secret text"])
    torch.testing.assert_close(loaded, {"secret text": features}, atol=0, rtol=0)
    assert b"secret" not in cache_path.read_bytes()
    assert not TextFeatureCache(tower, tokenizer, "cuda").load_features(["secret text"])
    tower.head.weight += 1e-3
    assert not TextFeatureCache(tower, tokenizer, "cpu").load_features(["secret text"])


def test_cache_evicts_the_oldest_entries(tower, tokenizer, cache_path):
    cache, texts = TextFeatureCache(tower, tokenizer, max_bytes=200_000), list(map(str, range(50)))
    cache.save_features({text: [torch.ones(5000)] for text in texts})
    kept = list(cache.load_features(texts))
    assert len(kept) >= 7 and kept == texts[-len(kept) :]
    assert cache_path.stat().st_size < 230_000


@pytest.mark.parametrize("start", [0, 100, 4096, -5000])
def test_corrupt_cache_misses_and_then_recovers(tower, tokenizer, cache_path, start):
    cache, features = TextFeatureCache(tower, tokenizer), {"cat": (torch.ones(5000),)}
    cache.save_features(features)
    content = cache_path.read_bytes()
    cache_path.write_bytes(content[:start].ljust(len(content), b"\0"))
    for _ in range(2):
        torch.testing.assert_close(dict(features, **cache.load_features(["cat"])), features)
        cache.save_features(features)
    torch.testing.assert_close(cache.load_features(["cat"]), features)
