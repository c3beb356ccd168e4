"""A tokenizer.json that is ready in milliseconds.

Parsing SigLIP2's tokenizer (256,000 tokens and 580,000 merges) takes longer than a prediction. BPE can only produce
substrings of its input, so a tokenizer restricted to the tokens and merges that are substrings of the given texts
returns exactly the same ids. Those are looked up in an index that is built once and kept in the disk cache.
"""

import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import xxhash

from deixis_core.errors import UserError, WriteError
from deixis_core.serialization.disk_cache import DiskCache

_MIN_INDEXED_BYTES = 2**21
# The complete tokenizer is parsed once the subsets have cost about as much as that does. Costs are in characters.
_MAX_SUBSET_COST = 50_000
_COST_PER_CALL = 20
_BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]


class LazyTokenizer:
    """Encodes texts without padding, truncated to `max_length` tokens if that is given."""

    def __init__(self, path: Path, max_length: int | None = None) -> None:
        try:
            self.content = path.read_bytes()
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error.strerror}. Copy the model again.") from None
        self._path, self._max_length = path, max_length
        self._complete: Any = None
        self._subset_cost = 0

    def __deepcopy__(self, memo: object) -> Self:
        """Copies of a model share its tokenizer, which is immutable."""
        return self

    @property
    def json(self) -> str:
        return self.content.decode("utf-8-sig")

    @cached_property
    def checksum(self) -> str:
        return xxhash.xxh3_128_hexdigest(self.content)

    def encode_texts(self, texts: Sequence[str]) -> list[list[int]]:
        """Return each text's token ids, including special tokens."""
        tokenizer = self._get_tokenizer(texts)
        return [tokenizer.encode(text).ids for text in texts]

    def find_token_id(self, token: str) -> int | None:
        return self._get_tokenizer([token]).token_to_id(token)

    def load_complete(self) -> None:
        """Parse the complete tokenizer now. That takes seconds, and saves about a millisecond in each later call."""
        if self._complete is None:
            self._complete = self._parse_tokenizer(self.content)

    def _get_tokenizer(self, texts: Sequence[str]) -> Any:
        self._subset_cost += _COST_PER_CALL + sum(map(len, texts))
        if self._complete is None and self._subset_cost <= _MAX_SUBSET_COST and self._index is not None:
            return self._parse_tokenizer(json.dumps(self._index.build_subset(texts)).encode())
        self.load_complete()
        return self._complete

    def _parse_tokenizer(self, content: bytes) -> Any:
        from tokenizers import Tokenizer

        try:
            tokenizer = Tokenizer.from_str(content.decode("utf-8-sig"))
        # The library raises plain Exceptions.
        except Exception as error:
            raise UserError(f"{self._path} is not a valid tokenizer ({error}). Copy the model again.") from None
        tokenizer.no_padding()
        tokenizer.enable_truncation(self._max_length) if self._max_length else tokenizer.no_truncation()
        return tokenizer

    @cached_property
    def _index(self) -> "_BpeIndex | None":
        """None if the tokenizer is small, invalid or unsupported, or if the cache is not writable."""

        def write_index(path: Path) -> None:
            with path.open("wb") as file:
                np.savez(file, allow_pickle=False, **_build_index_arrays(json.loads(self.json)))

        if len(self.content) < _MIN_INDEXED_BYTES:
            return None
        try:
            path = DiskCache("tokenizers-v1").ensure_entry(f"{self.checksum}.npz", write_index)
        except (WriteError, ValueError, KeyError):
            return None
        with np.load(path) as arrays:
            return _BpeIndex(dict(arrays)) if arrays else None


class _BpeIndex:
    """A BPE vocabulary sorted by token hash, with the merges that produce each token."""

    def __init__(self, arrays: dict[str, np.ndarray]) -> None:
        self._arrays = arrays
        self._template = json.loads(arrays["template"].tobytes())

    def build_subset(self, texts: Sequence[str]) -> dict[str, Any]:
        """Return the content of a tokenizer.json that is equivalent to the complete one on `texts`."""
        template, arrays = self._template, self._arrays
        if normalizer := template["normalizer"]:
            texts = [*texts, *(text.replace(normalizer["pattern"]["String"], normalizer["content"]) for text in texts)]
        lengths = range(1, int(arrays["max_token_length"]) + 1)
        candidates = {
            text[start : start + length] for text in texts for start in range(len(text)) for length in lengths
        }
        added_tokens = [token for token in template["added_tokens"] if token["content"] in candidates]
        candidates |= {_BYTE_TOKENS[byte] for byte in "".join(texts).encode()} | {template["model"]["unk_token"] or ""}

        tokens, hashes = list(candidates), _hash_tokens(list(candidates))
        rows = arrays["hashes"].searchsorted(hashes).clip(max=len(arrays["hashes"]) - 1)
        vocabulary, merges = {}, []
        for index in np.flatnonzero(arrays["hashes"][rows] == hashes):
            token, row = tokens[index], rows[index]
            vocabulary[token] = int(arrays["ids"][row])
            start, end = arrays["merge_offsets"][row : row + 2]
            merges += [(rank, token[:split], token[split:]) for rank, split in arrays["merges"][start:end].tolist()]
        pairs = [(left, right) for _, left, right in sorted(merges) if left in vocabulary and right in vocabulary]
        model = template["model"] | {"vocab": vocabulary, "merges": pairs}
        return template | {"added_tokens": added_tokens, "model": model}


def _hash_tokens(tokens: Sequence[str]) -> np.ndarray:
    return np.array([xxhash.xxh3_64_intdigest(token.encode()) for token in tokens], np.uint64)


def _supports_subsets(tokenizer: dict[str, Any]) -> bool:
    """Return whether every token that the model can produce is a substring of the text, raw or normalized."""
    model, normalizer, pre_tokenizer = tokenizer["model"], tokenizer["normalizer"], tokenizer["pre_tokenizer"]
    if model.get("type") != "BPE" or any(
        map(model.get, ["dropout", "continuing_subword_prefix", "end_of_word_suffix"])
    ):
        return False
    fallback_tokens = {*_BYTE_TOKENS, model["unk_token"]}
    return (
        (not normalizer or (normalizer["type"] == "Replace" and len(normalizer["pattern"].get("String", "")) == 1))
        and (not pre_tokenizer or pre_tokenizer["type"] in ("Split", "Whitespace"))
        and all(model["vocab"].get(token["content"]) == token["id"] for token in tokenizer["added_tokens"])
        and all(isinstance(merge, list) and fallback_tokens.isdisjoint(merge) for merge in model["merges"])
    )


def _build_index_arrays(tokenizer: dict[str, Any]) -> dict[str, Any]:
    """Return the arrays of a `_BpeIndex`, or none if the tokenizer is unsupported."""
    if not _supports_subsets(tokenizer):
        return {}
    vocabulary, merges = tokenizer["model"].pop("vocab"), tokenizer["model"].pop("merges")
    hashes = _hash_tokens(list(vocabulary))
    order = hashes.argsort()
    merge_hashes = _hash_tokens([left + right for left, right in merges])
    ranks = merge_hashes.argsort()
    splits = np.array([len(left) for left, _ in merges], np.int32)
    return {
        "template": np.frombuffer(json.dumps(tokenizer).encode(), np.uint8),
        "max_token_length": max(map(len, vocabulary)),
        "hashes": hashes[order],
        "ids": np.array(list(vocabulary.values()), np.int32)[order],
        "merge_offsets": np.append(merge_hashes[ranks].searchsorted(hashes[order]), len(merges)).astype(np.int32),
        "merges": np.column_stack([ranks, splits[ranks]]).astype(np.int32),
    }
