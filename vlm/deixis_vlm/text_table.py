"""A table of encoded texts on the model's device. SigLIP2 costs 11 GFLOP per text, so each text is encoded once."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from deixis_core.device import make_autocast, move_to_device
from deixis_vlm.text_encoders import TextEncoder, pad_token_ids
from deixis_vlm.text_features import TextFeatures, locate_tokens

_CPU_BATCH_SIZE, _GPU_BATCH_SIZE = 16, 1024


class TextTable:
    """Caches the output of a frozen text encoder. It is not thread-safe.

    Args:
        encoder: The encoder, on `device`.
        device: Where the table lives.
        dtype: The dtype in which texts are encoded and token states are stored.
        capacity_bytes: The size of the token states at which the table is cleared.
        cast_weights: Whether to keep a copy of the encoder's matrices in `dtype`, which pays off in a long job.
    """

    def __init__(
        self,
        encoder: TextEncoder,
        device: torch.device,
        dtype: torch.dtype,
        capacity_bytes: int,
        *,
        cast_weights: bool = False,
    ) -> None:
        self.encoder, self._device, self._dtype = (
            encoder.cast_matrices(dtype) if cast_weights else encoder,
            device,
            dtype,
        )
        # On a GPU, encoding a text is faster than reading it from the disk.
        self._disk_cache = encoder.open_disk_cache(dtype) if device.type == "cpu" else None
        self._max_tokens = capacity_bytes // (encoder.width * dtype.itemsize)
        self._entries: dict[str, tuple[int, int, int]] = {}
        self._token_count = 0
        self._states_TC = torch.empty(0, encoder.width, device=device, dtype=dtype)
        self._embeddings_VE: Tensor | None = None

    def lookup_texts(self, texts: Sequence[str], token_ids: Sequence[Sequence[int]] | None = None) -> Tensor:
        """Encode the texts that the table lacks, and return the entry of each. Entries are valid until the next call.

        Args:
            texts: V texts.
            token_ids: The token ids of each text, if the caller has already tokenized them.

        Returns:
            A device tensor of shape (V + 1, 3). Its last row is an empty entry, so that index -1 means padding.
        """
        if self._token_count > self._max_tokens:
            self._entries, self._token_count = {}, 0
        missing = {
            text: token_ids[index] if token_ids else self.encoder.tokenize_text(text)
            for index, text in enumerate(texts)
            if text not in self._entries
        }
        stored = self._disk_cache.load_features(missing) if self._disk_cache and missing else {}
        for text, (states_TC, embedding_E) in stored.items():
            self._insert_features({text: len(states_TC)}, states_TC, embedding_E[None])
        # Sorting by length minimizes the padding of a BERT-like encoder.
        by_length = sorted((item for item in missing.items() if item[0] not in stored), key=lambda item: len(item[1]))
        batch_size = _CPU_BATCH_SIZE if self._device.type == "cpu" else _GPU_BATCH_SIZE
        for start in range(0, len(by_length), batch_size):
            self._encode_texts(dict(by_length[start : start + batch_size]))
        return move_to_device(np.array([*(self._entries[text] for text in texts), (0, 0, 0)]), self._device)

    def gather_features(self, entries_BQ3: Tensor, token_count: int) -> TextFeatures:
        """Return the features of a (B, Q) grid of entries, with `token_count` tokens per image."""
        _, starts_BQ, lengths_BQ = entries_BQ3.unbind(2)
        query_BT, position_BT = locate_tokens(lengths_BQ, token_count)
        states_BTC = self._states_TC[starts_BQ.gather(1, query_BT) + position_BT]
        return TextFeatures(states_BTC, lengths_BQ.contiguous(), self.gather_embeddings(entries_BQ3))

    def gather_embeddings(self, entries: Tensor) -> Tensor | None:
        """Return the embedding of each entry, or None if the encoder gives no embeddings."""
        return None if self._embeddings_VE is None else self._embeddings_VE[entries[..., 0]]

    def encode_queries(self, queries: Sequence[Sequence[str]]) -> TextFeatures:
        """Return the features of each image's texts. At least one image must have a text."""
        index_of = {text: index for index, text in enumerate(dict.fromkeys(t for texts in queries for t in texts))}
        entries_V3 = self.lookup_texts(list(index_of))
        text_index_BQ = move_to_device(pad_token_ids([[index_of[t] for t in texts] for texts in queries]), self._device)
        token_count = max(sum(self._entries[text][2] for text in texts) for texts in queries)
        return self.gather_features(entries_V3[text_index_BQ], token_count)

    @torch.no_grad()
    def _encode_texts(self, token_ids: dict[str, Sequence[int]]) -> None:
        input_ids_QL = pad_token_ids(list(token_ids.values()))
        # The indices are computed on the host, because a boolean mask on the device would synchronize.
        token_index_T = move_to_device((input_ids_QL.flatten() >= 0).nonzero()[:, 0], self._device)
        with make_autocast(self._device, self._dtype):
            states_QLC, embeddings_QE = self.encoder(move_to_device(input_ids_QL, self._device))
        states_TC = states_QLC.flatten(0, 1)[token_index_T].to(self._dtype)
        lengths = {text: len(ids) for text, ids in token_ids.items()}
        self._insert_features(lengths, states_TC, embeddings_QE)
        if self._disk_cache:
            self._disk_cache.save_features(
                dict(zip(lengths, zip(states_TC.split(list(lengths.values())), embeddings_QE)))
            )

    def _insert_features(self, lengths: dict[str, int], states_TC: Tensor, embeddings_QE: Tensor | None) -> None:
        self._states_TC = _write_rows(self._states_TC, self._token_count, states_TC)
        if embeddings_QE is not None:
            table_VE = embeddings_QE[:0] if self._embeddings_VE is None else self._embeddings_VE
            self._embeddings_VE = _write_rows(table_VE, len(self._entries), embeddings_QE)
        for text, length in lengths.items():
            self._entries[text] = len(self._entries), self._token_count, length
            self._token_count += length


def _write_rows(table: Tensor, start: int, rows: Tensor) -> Tensor:
    """Write `rows` at `start`, and return the table, which grows by half when it is full."""
    end = start + len(rows)
    if end > len(table):
        larger = table.new_empty(end * 3 // 2, *table.shape[1:])
        larger[:start] = table[:start]
        table = larger
    table[start:end] = rows
    return table
