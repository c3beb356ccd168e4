"""A frozen text tower built from Deixis blocks, and the conversion of SigLIP's weights to it.

Shape suffixes: Q texts, L positions, K computed positions, D width, C attention width, E embedding width.
"""

from bisect import bisect_left
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deixis_core.device import make_autocast, move_to_device
from deixis_core.errors import UserError
from deixis_core.nn.attention import DenseAttention
from deixis_core.nn.block import Block, make_norm
from deixis_core.nn.config import TextTowerConfig
from deixis_core.nn.layers.linear import Linear, cast_linear_layers
from deixis_core.pretrained import hub
from deixis_core.pretrained.tokenizer import LazyTokenizer
from deixis_core.pretrained.vision import normalize_weight_name, pop_block_weights, read_block_settings
from deixis_core.reporting.console import show_progress
from deixis_core.serialization.files import read_json
from deixis_core.serialization.weights import SkipWeightInit, load_weights_strictly

TOKENIZER_FILE = "tokenizer.json"
_BATCH_SIZE = 64


class TextTowerOutput(NamedTuple):
    embeddings_QE: Tensor
    """Unit vectors in the space of the image tower's pooling head."""
    states_QLD: Tensor
    """The last block's input plus the token embeddings, both layer-normalized."""


class PositionSubset(nn.Module):
    """The K positions that are computed for short texts, and the weights that interpolate all L positions from them."""

    positions_K: Tensor
    interpolation_NLK: Tensor

    def __init__(self, config: TextTowerConfig, position_count: int) -> None:
        super().__init__()
        self.register_buffer("positions_K", torch.zeros(position_count, dtype=torch.int64))
        self.register_buffer("interpolation_NLK", torch.zeros(config.layers - 1, config.length, position_count))

    def interpolate(self, values_QKC: Tensor, means_LC: Tensor, layer: int) -> Tensor:
        """Estimate the values at all positions in `layer`, which is at least 1. Computed positions are preserved."""
        means_LC = means_LC.float()
        return means_LC + self.interpolation_NLK[layer - 1] @ (values_QKC - means_LC[self.positions_K])


class TextTower(nn.Module):
    """SigLIP's text tower or, with `causal`, a CLIP-style one such as dino.txt's.

    SigLIP pads every text to L tokens, attends to the padding, and pools the last position, so the sequence cannot be
    shortened. A causal tower pools the end token, which has the highest id.
    """

    key_value_means_NLC: Tensor
    state_means_LD: Tensor

    def __init__(self, config: TextTowerConfig, *, causal: bool = False) -> None:
        super().__init__()
        self._is_causal = causal
        self.token_table = nn.Parameter(torch.empty(config.vocabulary, config.width))
        self.position_table = nn.Parameter(torch.empty(config.length, config.width))
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.norm = make_norm(config, final=True)
        self.head = Linear(config.width, config.embedding_width)
        self.allocate_subsets(config)
        self.requires_grad_(False)

    def allocate_subsets(self, config: TextTowerConfig) -> None:
        """Adopt `config`, and allocate zeroed buffers for its `position_budgets`."""
        self.config = config
        self.subsets = nn.ModuleList(PositionSubset(config, count) for _, count in config.position_budgets)
        if self.subsets:
            shape = config.layers - 1, config.length, 2 * config.heads * config.head_width
            self.register_buffer("key_value_means_NLC", torch.zeros(shape, dtype=torch.float16))
            self.register_buffer("state_means_LD", torch.zeros(config.length, config.width, dtype=torch.float16))

    def forward(self, ids_QL: Tensor) -> TextTowerOutput:
        """Encode padded token ids exactly. Shapes are static, for export and CUDA graph capture."""
        text_count, length = ids_QL.shape
        tokens_QLD = F.embedding(ids_QL, self.token_table).float()
        x_QLD = tokens_QLD + self.position_table[:length]
        causal_mask_LL = ids_QL.new_ones(length, length, dtype=torch.bool).tril() if self._is_causal else None
        pattern = DenseAttention(causal_mask_LL)
        *lower_blocks, last_block = self.blocks
        for block in lower_blocks:
            x_QLD, _ = block(x_QLD, pattern)
        if self._is_causal:
            output_QLD, _ = last_block(x_QLD, pattern)
            pooled_QD = output_QLD[torch.arange(text_count, device=ids_QL.device), ids_QL.argmax(1)]
        else:
            # Only the last position of the last block's output is used.
            queries_QLC, keys_values_QLC = project_block_input(last_block, x_QLD)
            pooled_QD = complete_block(last_block, x_QLD[:, -1:], queries_QLC[:, -1:], keys_values_QLC)[:, 0]
        return self._build_output(pooled_QD, normalize_states(x_QLD), tokens_QLD)

    def encode_tokens(self, ids_QL: Tensor, lengths: Sequence[int]) -> TextTowerOutput:
        """Like `forward`, but approximate and faster for texts whose token count is within `position_budgets`.

        Without budgets (see `calibrate_text_tower`), this equals `forward`.
        """
        max_lengths = [max_length for max_length, _ in self.config.position_budgets]
        rows_by_subset: dict[int, list[int]] = {}
        for row, length in enumerate(lengths):
            rows_by_subset.setdefault(bisect_left(max_lengths, length), []).append(row)
        outputs = [
            self._encode_subset(ids_QL[rows], self.subsets[index]) if index < len(max_lengths) else self(ids_QL[rows])
            for index, rows in rows_by_subset.items()
        ]
        order = np.argsort([row for rows in rows_by_subset.values() for row in rows]).tolist()
        return (
            outputs[0] if len(outputs) == 1 else TextTowerOutput(*(torch.cat(parts)[order] for parts in zip(*outputs)))
        )

    def _encode_subset(self, ids_QL: Tensor, subset: Any) -> TextTowerOutput:
        """Run the blocks on `subset`'s positions only, and interpolate the other positions' keys and values."""
        tokens_QLD = F.embedding(ids_QL, self.token_table).float()
        x_QLD = tokens_QLD + self.position_table
        queries_QLC, keys_values_QLC = project_block_input(self.blocks[0], x_QLD)
        x_QKD, queries_QKC = x_QLD[:, subset.positions_K], queries_QLC[:, subset.positions_K]
        for layer in range(1, len(self.blocks)):
            x_QKD = complete_block(self.blocks[layer - 1], x_QKD, queries_QKC, keys_values_QLC)
            queries_QKC, keys_values_QKC = project_block_input(self.blocks[layer], x_QKD)
            keys_values_QLC = subset.interpolate(keys_values_QKC, self.key_value_means_NLC[layer - 1], layer)
        pooled_QD = complete_block(self.blocks[-1], x_QKD[:, -1:], queries_QKC[:, -1:], keys_values_QLC)[:, 0]
        states_QLD = subset.interpolate(normalize_states(x_QKD), self.state_means_LD, len(self.blocks) - 1)
        return self._build_output(pooled_QD, states_QLD, tokens_QLD)

    def _build_output(self, pooled_QD: Tensor, states_QLD: Tensor, tokens_QLD: Tensor) -> TextTowerOutput:
        embeddings_QE = F.normalize(self.head(self.norm(pooled_QD)).float())
        return TextTowerOutput(embeddings_QE, states_QLD + normalize_states(tokens_QLD))

    @torch.no_grad()
    def embed_in_batches(self, ids_QL: Tensor) -> Tensor:
        """Return exact unit embeddings of shape (Q, E) for any number of texts. Input and output are on the CPU."""
        embeddings = []
        with show_progress("Embedding texts", len(ids_QL)) as advance:
            for batch_QL in ids_QL.split(_BATCH_SIZE):
                length = int(batch_QL.argmax(1).max()) + 1 if self._is_causal else None
                embeddings.append(self(move_to_device(batch_QL[:, :length], self.token_table.device)).embeddings_QE)
                advance(len(batch_QL))
        return torch.cat(embeddings).cpu()


def normalize_states(x: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:])


def project_block_input(block: Any, x_QKD: Tensor) -> tuple[Tensor, Tensor]:
    """Return a SigLIP block's queries (Q, K, C), and its concatenated keys and values (Q, K, 2C)."""
    qkv = block.attention.qkv(block.attention_norm(x_QKD))
    width = qkv.shape[-1] // 3
    return qkv[..., :width], qkv[..., width:]


def complete_block(block: Any, x_QKD: Tensor, queries_QKC: Tensor, keys_values_QLC: Tensor) -> Tensor:
    """Apply a SigLIP block's attention and feed-forward layer to K positions, which attend to L positions."""
    parts = queries_QKC, *keys_values_QLC.to(queries_QKC.dtype).chunk(2, -1)
    queries, keys, values = (part.unflatten(-1, (block.attention.heads, -1)).transpose(1, 2) for part in parts)
    attended_QKC = F.scaled_dot_product_attention(queries, keys, values).transpose(1, 2).flatten(2)
    x_QKD = x_QKD + block.attention.out(attended_QKC)
    return x_QKD + block.pools["dense"](block.pool_norm(x_QKD))


class TextTokenizer(LazyTokenizer):
    """The tokenizer in `directory`, padding and truncating to the tower's length."""

    def __init__(self, directory: Path, config: TextTowerConfig) -> None:
        super().__init__(directory / TOKENIZER_FILE, config.length)
        self._config = config

    def __call__(self, texts: Sequence[str]) -> tuple[Tensor, list[int]]:
        """Return padded ids of shape (Q, L) and each text's token count. Texts are lowercased, as SigLIP expects."""
        rows = self.encode_texts([text.lower() for text in texts])
        ids_QL = np.full((len(rows), self._config.length), self._config.pad_id, dtype=np.int64)
        for ids_L, row in zip(ids_QL, rows):
            ids_L[: len(row)] = row
        return torch.from_numpy(ids_QL), [len(row) for row in rows]


def read_tokenizer(directory: Path) -> tuple[str, int]:
    """Return the content of a transformers model's tokenizer.json, and the id of its padding token."""
    paths = [directory / name for name in ("special_tokens_map.json", "tokenizer_config.json")]
    pad_token = next(
        (token for path in paths if path.exists() and (token := read_json(path).get("pad_token"))), "[PAD]"
    )
    tokenizer = LazyTokenizer(directory / TOKENIZER_FILE)
    pad_id = tokenizer.find_token_id(pad_token if isinstance(pad_token, str) else pad_token["content"])
    return tokenizer.json, pad_id or 0


def has_text_tower(source: str) -> bool:
    """Return whether a hub id or directory is a SigLIP or SigLIP2 with both towers."""
    path = hub.resolve_model(source) / "config.json"
    return path.exists() and read_json(path).get("model_type") in ("siglip", "siglip2")


def load_text_tower(source: str) -> TextTower:
    """Load the text tower of a SigLIP or SigLIP2, in float32."""
    if not has_text_tower(source):
        raise UserError(f"{source} is not a SigLIP or SigLIP2 with its text tower. Give one that is.")
    from transformers import AutoModel

    directory = hub.resolve_model(source)
    model = hub.load_pretrained(AutoModel, directory, dtype=torch.float32)
    weights = {normalize_weight_name(name): tensor for name, tensor in model.text_model.state_dict().items()}
    converted = {
        "token_table": weights.pop("embeddings.token_embedding.weight"),
        "position_table": weights.pop("embeddings.position_embeddings"),
    }
    config = TextTowerConfig(
        **read_block_settings(model.config.text_config, weights),
        vocabulary=len(converted["token_table"]),
        length=len(converted["position_table"]),
        embedding_width=len(weights["head.bias"]),
        pad_id=read_tokenizer(directory)[1],
        logit_scale=float(model.logit_scale.exp()),
    )
    converted |= pop_block_weights(weights, config, config.layers)
    with SkipWeightInit():
        tower = TextTower(config)
    load_weights_strictly(tower, converted | weights, source)
    return tower.eval()


class SiglipTextEmbedder:
    """Embeds texts with a pretrained SigLIP, for pseudo-labeling and zero-shot evaluation."""

    def __init__(self, source: str, device: torch.device, dtype: torch.dtype) -> None:
        self._tower = cast_linear_layers(load_text_tower(source).to(device), dtype)
        self._tokenizer = TextTokenizer(hub.resolve_model(source), self._tower.config)
        self._device, self._dtype, self.logit_scale = device, dtype, self._tower.config.logit_scale

    def __call__(self, texts: Sequence[str]) -> Tensor:
        """Return unit embeddings of shape (Q, E), on the CPU."""
        with make_autocast(self._device, self._dtype):
            return self._tower.embed_in_batches(self._tokenizer(texts)[0])
