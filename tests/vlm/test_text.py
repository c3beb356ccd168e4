import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

from deixis_vlm.text_encoders import BertTextEncoder, LearnedTextEncoder, SiglipTextEncoder, pad_token_ids
from deixis_vlm.text_features import TextFeatures, locate_tokens
from deixis_vlm.text_table import TextTable

TEXTS = ["the red circle", "a square", "left blue triangle of the cross", "person"]


def encode_text(encoder, text):
    return encoder(pad_token_ids([encoder.tokenize_text(text)]))[0][0]


def test_bert_encoder_equals_the_stock_model_also_in_training_mode(tmp_path):
    stock, encoder = tiny.save_bert(tmp_path), BertTextEncoder.from_pretrained(str(tmp_path)).train()
    states, _ = encoder(
        pad_token_ids([encoder.tokenize_text(text) for text in ("a photo of the person", "red circle")])
    )
    torch.testing.assert_close(states[1, :4], stock(torch.tensor([[2, 8, 14, 3]]))[0][0], atol=1e-5, rtol=0)


def test_sentencepiece_ignores_case_and_accepts_any_script():
    encoder = LearnedTextEncoder.from_texts([*TEXTS, "".join(map(chr, range(0x4E00, 0x4F00)))], 64, 8)
    assert encoder.tokenize_text("The RED  circle") == encoder.tokenize_text("the red circle")
    assert encoder.tokenize_text("一") != encoder.tokenize_text("丁")


def test_out_of_vocabulary_characters_get_distinct_states():
    encoder = LearnedTextEncoder.from_texts(TEXTS, 64, 32)
    three, four, known = (encode_text(encoder, text) for text in ("red 3", "red 4", "red"))
    assert not torch.allclose(three[-1], four[-1], atol=0.5)
    assert torch.equal(three[: len(known)], known)
    assert all((encoder.embedding.weight == state).all(1).any() for state in known)


@given(st.lists(st.integers(0, 4), min_size=1, max_size=5).filter(any), st.integers(0, 6))
def test_tokens_are_located_and_pooled_as_in_a_plain_loop(lengths, padding):
    expected = [(query, position) for query, length in enumerate(lengths) for position in range(length)]
    token_count = len(expected) + padding
    queries, positions = locate_tokens(torch.tensor([lengths]), token_count)
    assert list(zip(queries[0].tolist(), positions[0].tolist())) == (expected * token_count)[:token_count]
    tokens = torch.randn(1, token_count, 3)
    pooled = TextFeatures(tokens, torch.tensor([lengths])).pool_queries(tokens)[0]
    for actual, own in zip(pooled, tokens[0, : len(expected)].split(lengths)):
        torch.testing.assert_close(actual, torch.cat([own[0], own.mean(0)]) if len(own) else torch.zeros(6))


@pytest.mark.parametrize("capacity_bytes", [0, 2**20])
def test_table_returns_the_encoders_output_and_encodes_each_text_once(
    pretrained, capacity_bytes, monkeypatch, tmp_path
):
    monkeypatch.setenv("DEIXIS_CACHE", str(tmp_path))
    encoder, encoded_counts = SiglipTextEncoder.from_pretrained(str(pretrained / "siglip")), []
    table = TextTable(encoder, torch.device("cpu"), torch.float32, capacity_bytes)
    expected = {text: encode_text(encoder, text) for text in TEXTS}
    encoder.register_forward_hook(lambda _, inputs, __: encoded_counts.append(len(inputs[0])))
    for queries in ([TEXTS[:2], TEXTS[1:2]], [TEXTS[::-1], []]):
        features = table.encode_queries(queries)
        for texts, states, masks in zip(queries, features.states_BTC, features.get_token_mask()):
            assert not masks[len(texts) :].any()
            for text, mask in zip(texts, masks):
                torch.testing.assert_close(states[mask], expected[text], atol=1e-4, rtol=0)
    assert sum(encoded_counts) == len(TEXTS)
