"""The text encoders: learned SentencePiece embeddings, a frozen BERT-like model, and SigLIP's frozen text tower."""

import copy
import io
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deixis_core.device import is_exporting
from deixis_core.errors import UserError
from deixis_core.nn.config import TextTowerConfig
from deixis_core.nn.layers.linear import cast_linear_layers
from deixis_core.pretrained import hub
from deixis_core.pretrained.text import TOKENIZER_FILE, TextTokenizer, TextTower, load_text_tower
from deixis_core.pretrained.text_cache import TextFeatureCache
from deixis_core.pretrained.text_calibration import calibrate_text_tower
from deixis_core.serialization.files import read_text

PAD_ID = -1
"""The id that pads `input_ids`, for every encoder."""
# A prime above every Unicode code point.
_CODE_POINT_MODULUS = 2**21 - 9


class TextEncoder(nn.Module, ABC):
    """Converts texts to token ids, and token ids to states of `width` channels."""

    IS_FROZEN: ClassVar[bool] = True
    width: int

    @abstractmethod
    def tokenize_text(self, text: str) -> list[int]:
        """Return the token ids of one text, without padding."""

    @abstractmethod
    def forward(self, input_ids_QL: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the token states (Q, L, width) and, from a SigLIP tower, the unit-length embeddings (Q, E).

        `input_ids_QL` is padded on the right with `PAD_ID`.
        """

    @abstractmethod
    def get_files(self) -> dict[str, bytes]:
        """Return the tokenizer files that a model directory stores, by name."""

    def open_disk_cache(self, dtype: torch.dtype) -> TextFeatureCache | None:
        """Return the persistent cache of this encoder's output in `dtype`, if it is slow enough to have one."""
        return None

    def fit_approximation(self, texts: Sequence[str]) -> None:
        """Fit a faster approximation for short texts on a CPU. Features that were already cached become stale."""
        raise UserError("Only SigLIP's text tower can be approximated, and this model has another text encoder.")

    def cast_matrices(self, dtype: torch.dtype) -> "TextEncoder":
        """Return an equivalent encoder for which autocast to `dtype` need not cast the weights in every call."""
        return self

    def get_config_fields(self) -> dict[str, Any]:
        """Return the fields of `VlmConfig` from which this encoder is rebuilt."""
        return {}


class LearnedTextEncoder(TextEncoder):
    """An embedding table over a SentencePiece vocabulary, both fitted to the training texts."""

    IS_FROZEN = False
    FILE = "tokenizer.model"

    def __init__(self, tokenizer_model: bytes, width: int) -> None:
        from sentencepiece import SentencePieceProcessor

        super().__init__()
        self.width, self._tokenizer_model = width, tokenizer_model
        self._tokenizer = SentencePieceProcessor(model_proto=tokenizer_model)
        self._unknown_id = self._tokenizer.unk_id()
        self.embedding = nn.Embedding(self._tokenizer.vocab_size(), width)

    @classmethod
    def from_texts(cls, texts: Iterable[str], vocabulary_size: int, width: int) -> Self:
        """Train a tokenizer of about `vocabulary_size` tokens on `texts`, and give it random embeddings."""
        from sentencepiece import SentencePieceTrainer

        tokenizer_model, texts = io.BytesIO(), sorted(set(texts))
        SentencePieceTrainer.train(
            sentence_iterator=iter(texts),
            model_writer=tokenizer_model,
            model_type="bpe",
            # Every character needs a token, and a script such as Chinese has thousands.
            vocab_size=max(vocabulary_size, 2 * len(set("".join(texts))) + 8),
            hard_vocab_limit=False,
            character_coverage=1.0,
            normalization_rule_name="nmt_nfkc_cf",
            num_threads=1,
            minloglevel=2,
        )
        return cls(tokenizer_model.getvalue(), width)

    @classmethod
    def from_directory(cls, directory: Path, width: int) -> Self:
        try:
            return cls((directory / cls.FILE).read_bytes(), width)
        except (OSError, RuntimeError) as error:
            raise UserError(f"Cannot read {directory / cls.FILE} ({error}). Copy the model directory again.") from None

    def tokenize_text(self, text: str) -> list[int]:
        """An out-of-vocabulary character gets the id `vocabulary size + code point`."""
        ids = [self._tokenizer.bos_id()]
        for piece in self._tokenizer.encode(text, out_type=str):
            if (piece_id := self._tokenizer.piece_to_id(piece)) == self._unknown_id:
                ids += [self.embedding.num_embeddings + ord(character) for character in piece]
            else:
                ids.append(piece_id)
        return ids

    def forward(self, input_ids_QL: Tensor) -> tuple[Tensor, None]:
        # Out-of-vocabulary characters share one embedding. Adding a fixed hash of the code point distinguishes them,
        # so that fine-tuning can learn "bay 3" and "bay 4", or another script.
        code_points_QL = (input_ids_QL - self.embedding.num_embeddings).clamp(min=0)
        ids_QL = input_ids_QL.clamp(min=0).masked_fill(code_points_QL > 0, self._unknown_id)
        frequencies_C = torch.arange(1, self.width + 1, device=ids_QL.device) ** 2
        return self.embedding(ids_QL) + (code_points_QL[..., None] * frequencies_C % _CODE_POINT_MODULUS).sin(), None

    def get_files(self) -> dict[str, bytes]:
        return {self.FILE: self._tokenizer_model}


class BertTextEncoder(TextEncoder):
    """A frozen BERT-like model from transformers."""

    def __init__(self, model: Any, directory: Path) -> None:
        from tokenizers import Tokenizer

        super().__init__()
        model.pooler = None
        self.model, self.width = model.eval().requires_grad_(False), model.config.hidden_size
        self._tokenizer = Tokenizer.from_str(read_text(directory / TOKENIZER_FILE))
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(getattr(model.config, "max_position_embeddings", 514) - 2)

    @classmethod
    def from_pretrained(cls, source: str) -> Self:
        return cls(hub.load_text_encoder(source), hub.resolve_model(source))

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def tokenize_text(self, text: str) -> list[int]:
        return self._tokenizer.encode(text).ids

    def forward(self, input_ids_QL: Tensor) -> tuple[Tensor, None]:
        is_token_QL = input_ids_QL != PAD_ID
        ids_QL = input_ids_QL.masked_fill(~is_token_QL, self.model.config.pad_token_id or 0)
        return self.model(input_ids=ids_QL, attention_mask=is_token_QL).last_hidden_state.float(), None

    def get_files(self) -> dict[str, bytes]:
        return {TOKENIZER_FILE: self._tokenizer.to_str().encode()}

    def get_config_fields(self) -> dict[str, Any]:
        return {"text_model": hub.get_model_settings(self.model)}


class SiglipTextEncoder(TextEncoder):
    """SigLIP's frozen text tower, whose embeddings are aligned with the image features."""

    def __init__(self, tower: TextTower, directory: Path) -> None:
        super().__init__()
        # The token table is two thirds of the tower's parameters.
        tower.token_table.data = tower.token_table.data.bfloat16()
        self.tower, self.width = tower, tower.config.width
        self._tokenizer = TextTokenizer(directory, tower.config)

    @classmethod
    def from_pretrained(cls, source: str) -> Self:
        return cls(load_text_tower(source), hub.resolve_model(source))

    @classmethod
    def from_config(cls, config: TextTowerConfig, directory: Path) -> Self:
        """Build the modules without initializing their weights."""
        tower = TextTower(config)
        tower.token_table.data = torch.empty_like(tower.token_table, dtype=torch.bfloat16)
        return cls(tower, directory)

    def tokenize_text(self, text: str) -> list[int]:
        ids_1L, (length,) = self._tokenizer([text])
        return ids_1L[0, :length].tolist()

    def load_tokenizer(self) -> None:
        """Parse the complete tokenizer, if that is not done yet. It takes seconds, and speeds up every later text."""
        self._tokenizer.load_complete()

    def forward(self, input_ids_QL: Tensor) -> tuple[Tensor, Tensor]:
        config, length = self.tower.config, input_ids_QL.shape[1]
        ids_QL = input_ids_QL.masked_fill(input_ids_QL == PAD_ID, config.pad_id)
        ids_QL = F.pad(ids_QL, (0, config.length - length), value=config.pad_id)
        if config.position_budgets and ids_QL.is_cpu and not is_exporting():
            # The approximation for short texts needs their lengths on the host, and a GPU is fast enough without it.
            embeddings_QE, states_QLC = self.tower.encode_tokens(ids_QL, (input_ids_QL != PAD_ID).sum(1).tolist())
        else:
            embeddings_QE, states_QLC = self.tower(ids_QL)
        # The tower pools at its last position. That state becomes the first token, and the end token is dropped.
        return states_QLC.roll(1, dims=1)[:, :length], embeddings_QE

    def get_files(self) -> dict[str, bytes]:
        return {TOKENIZER_FILE: self._tokenizer.content}

    def get_config_fields(self) -> dict[str, Any]:
        return {"text_tower": self.tower.config}

    def open_disk_cache(self, dtype: torch.dtype) -> TextFeatureCache:
        return TextFeatureCache(self.tower, self._tokenizer, str(dtype))

    def fit_approximation(self, texts: Sequence[str]) -> None:
        calibrate_text_tower(self.tower, *self._tokenizer(texts))

    def cast_matrices(self, dtype: torch.dtype) -> Self:
        return copy.deepcopy(
            self, {id(self._tokenizer): self._tokenizer, id(self.tower): cast_linear_layers(self.tower, dtype)}
        )


def pad_token_ids(rows: Sequence[Sequence[int]]) -> Tensor:
    """Return `rows` as one int64 tensor, padded on the right with `PAD_ID`."""
    length = max(map(len, rows), default=1)
    return torch.tensor([[*row, *[PAD_ID] * (length - len(row))] for row in rows], dtype=torch.int64)
