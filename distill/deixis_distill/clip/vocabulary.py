"""Trims SigLIP2's vocabulary, whose 256,000 embeddings are half of the base model's parameters."""

import json
import string
from collections.abc import Iterable

from deixis_core.errors import UserError

# The first ids include the special tokens and the byte tokens, and are kept unchanged.
_RESERVED_COUNT = 512
_WORD_START = "▁"


def trim_vocabulary(tokenizer_json: str | None, size: int, texts: Iterable[str]) -> tuple[str, list[int]]:
    """Return the JSON of a tokenizer with the `size` most frequent tokens, and their ids in the original tokenizer.

    Input is lowercased, so only lowercase tokens in ASCII or in the characters of `texts` are kept. Other words are
    split into shorter tokens.
    """
    content = json.loads(tokenizer_json or "{}")
    model = content.get("model", {})
    if model.get("type") != "BPE" or not model.get("byte_fallback"):
        raise UserError("text.vocabulary requires a SigLIP2 teacher in transformers' format. Set it to null.")
    alphabet = set(_WORD_START + string.printable.lower()).union(*(text.lower() for text in texts))
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    # Ids are ordered by frequency, except that single characters come last. Those are needed to spell other words.
    usable = sorted(
        (token for token in tokens[_RESERVED_COUNT:] if alphabet.issuperset(token)), key=lambda t: len(t) > 1
    )
    old_ids = sorted(model["vocab"][token] for token in [*tokens[:_RESERVED_COUNT], *usable][:size])
    kept = model["vocab"] = {tokens[old]: new for new, old in enumerate(old_ids)}
    model["merges"] = [pair for pair in model["merges"] if all(token in kept for token in (*pair, "".join(pair)))]
    added = (token for token in content["added_tokens"] if token["content"] in kept)
    content["added_tokens"] = [token | {"id": kept[token["content"]]} for token in added]
    return json.dumps(content), old_ids
