"""Converts the texts of a training batch into the model's text input."""

from collections.abc import Sequence

import torch
from torch import Tensor

from deixis_core.device import move_to_device
from deixis_core.training.task import DeviceContext
from deixis_grounding.training.collation import BatchTensors, GroundingBatch
from deixis_vlm.text_encoders import PAD_ID, SiglipTextEncoder, TextEncoder, pad_token_ids
from deixis_vlm.text_features import TextFeatures, locate_tokens
from deixis_vlm.text_table import TextTable

_CPU_TABLE_BYTES = 2**31
_GPU_MEMORY_FRACTION = 0.15


class TextInputs:
    """Looks up a frozen encoder's output in `table`. A trainable encoder has no table, and runs inside the step."""

    def __init__(self, encoder: TextEncoder, device_context: DeviceContext) -> None:
        self._device, self.dtype, self.table = device_context.device, device_context.dtype, None
        if isinstance(encoder, SiglipTextEncoder):
            # Before the loader forks, so that its workers share the parsed tokenizer.
            encoder.load_tokenizer()
        if encoder.IS_FROZEN:
            capacity_bytes = _CPU_TABLE_BYTES
            if self._device.type == "cuda":
                capacity_bytes = int(_GPU_MEMORY_FRACTION * torch.cuda.get_device_properties(self._device).total_memory)
            self.table = TextTable(encoder, self._device, device_context.dtype, capacity_bytes, cast_weights=True)

    def prepare_batch(self, batch: GroundingBatch, tensors: BatchTensors) -> tuple[TextFeatures, Tensor | None]:
        """Return the queries' features and the class names' embeddings, given the batch's `tensors` on the device.

        For a trainable encoder, the features hold token ids of shape (B, T) in place of states.
        """
        if self.table is not None:
            entries_V3 = self.table.lookup_texts(batch.texts, batch.token_ids)
            queries = self.table.gather_features(entries_V3[tensors.query_text_BQ], batch.token_count)
            return queries, self.table.gather_embeddings(entries_V3[tensors.class_text_BV])
        input_ids_BQL = move_to_device(pad_token_ids([*batch.token_ids, []]), self._device)[tensors.query_text_BQ]
        lengths_BQ = (input_ids_BQL != PAD_ID).sum(2)
        query_BT, position_BT = locate_tokens(lengths_BQ, batch.token_count)
        input_ids_BT = input_ids_BQL.flatten(1).gather(1, query_BT * input_ids_BQL.shape[2] + position_BT)
        return TextFeatures(input_ids_BT, lengths_BQ), None

    def embed_texts(self, texts: Sequence[str]) -> Tensor | None:
        assert self.table is not None
        return self.table.gather_embeddings(self.table.lookup_texts(texts)[:-1])
