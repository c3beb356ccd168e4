import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from deixis_core.errors import UserError
from deixis_core.pretrained import tokenizer as tokenizer_module
from deixis_core.pretrained.tokenizer import LazyTokenizer

WORDS = "the man in the red coat there another mane aaaa aaa naïve 猫 <eos> <b>".split()  # noqa: SIM905


@pytest.fixture(scope="module", autouse=True)
def _index_small_tokenizers():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tokenizer_module, "_MIN_INDEXED_BYTES", 0)
        yield


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """A small BPE tokenizer with the same structure as SigLIP2's."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    corpus = [" ".join(WORDS[start : start + 3]) for start in range(12)]
    trainer = trainers.BpeTrainer(special_tokens=["<pad>", "<eos>", "<unk>", "<b>"], show_progress=False)
    tokenizer.train_from_iterator(corpus, trainer)
    tokenizer.post_processor = processors.TemplateProcessing("$A <eos>", special_tokens=[("<eos>", 1)])
    content = json.loads(tokenizer.to_str())
    content["model"]["vocab"] |= {f"<0x{byte:02X}>": 1000 + byte for byte in range(0xF0)}
    (path := tmp_path_factory.mktemp("tokenizer") / "tokenizer.json").write_text(json.dumps(content))
    return path


@given(st.lists(st.lists(st.sampled_from([*WORDS, " ", " ", "▁"]) | st.text(max_size=2)).map("".join), max_size=4))
def test_subset_tokenizer_equals_the_complete_one(path, texts):
    expected, tokenizer = Tokenizer.from_file(str(path)), LazyTokenizer(path, 20)
    expected.enable_truncation(20)
    assert tokenizer.encode_texts(texts) == [expected.encode(text).ids for text in texts]
    assert tokenizer.find_token_id("<b>") == 3
    assert tokenizer._complete is None


def test_unsupported_tokenizer_and_unwritable_cache_use_the_complete_tokenizer(path, tmp_path, monkeypatch):
    lowercasing = Tokenizer.from_file(str(path))
    lowercasing.normalizer = normalizers.Lowercase()
    lowercasing.save(str(tmp_path / "lowercasing.json"))
    expected = [lowercasing.encode("coat").ids]
    assert LazyTokenizer(tmp_path / "lowercasing.json").encode_texts(["COAT"]) == expected
    monkeypatch.setenv("DEIXIS_CACHE", str(path))
    assert LazyTokenizer(path).encode_texts(["coat"]) == expected


def test_truncated_tokenizer_is_reported_by_name(path, tmp_path):
    (tmp_path / "tokenizer.json").write_bytes(path.read_bytes()[:-100])
    with pytest.raises(UserError, match=r"tokenizer\.json is not a valid tokenizer"):
        LazyTokenizer(tmp_path / "tokenizer.json").encode_texts(["coat"])
