"""Text towers. Each owns its tokenizer, and maps padded token ids to embeddings of shape (texts, width)."""

from typing import Any

from torch import Tensor, nn

from deixis_core.device import move_to_device
from deixis_core.nn.layers.linear import Linear
from deixis_core.nn.ragged import Ragged
from deixis_core.pretrained import hub
from deixis_distill.clip.config import TextSpec
from deixis_distill.clip.tower import Tower
from deixis_distill.open_clip_models import build_open_clip, import_open_clip


class TextTower(Tower):
    spec: TextSpec
    tokenizer: Any

    @classmethod
    def build(cls, spec: TextSpec, width: int, tokenizer_json: str | None) -> "TextTower":
        from tokenizers import Tokenizer

        kinds = {"bert": BertTower, "open_clip": OpenClipTextTower, "clip": ClipTextTower, "siglip": SiglipTextTower}
        tower = kinds[spec.kind](spec, width)
        tower.tokenizer = None if tokenizer_json is None else Tokenizer.from_str(tokenizer_json)
        if tower.tokenizer is not None:
            tower.tokenizer.no_padding()
            tower.tokenizer.enable_truncation(spec.length)
        return tower

    def tokenize_texts(self, texts: list[str]) -> list[list[int]]:
        if self.tokenizer is None:
            return import_open_clip().tokenize(texts, self.spec.length).tolist()
        return [self.tokenizer.encode(self._clean_text(text)).ids for text in texts]

    def collate_items(self, items: list[str]) -> Any:
        """Pad to the full context length, as in pretraining, so that an embedding does not depend on the batch."""
        return self._pad_ids(self.tokenize_texts(items), self.spec.length)

    def make_example(self) -> str:
        return "a"

    def list_words(self) -> list[str]:
        """Return the tokens of the vocabulary that are whole words of at least three letters."""
        if self.tokenizer is None:
            vocabulary = import_open_clip().SimpleTokenizer().encoder
            pieces = [piece.removesuffix("</w>") for piece in vocabulary if piece.endswith("</w>")]
        else:
            vocabulary = self.tokenizer.get_vocab()
            pieces = sorted(vocabulary, key=vocabulary.get)
            for marker in ("▁", "Ġ", "</w>"):
                pieces = [piece.replace(marker, "") for piece in pieces if marker in piece] or pieces
        return list(dict.fromkeys(piece.lower() for piece in pieces if piece.isalpha() and len(piece) > 2))

    def _clean_text(self, text: str) -> str:
        if self.spec.clean == "canonicalize":
            return import_open_clip().tokenizer.get_clean_fn("canonicalize")(text)
        return " ".join((text.lower() if self.spec.clean == "lower" else text).split())

    def _pad_ids(self, ids: list[list[int]], length: int) -> Tensor:
        return move_to_device([row + [self.spec.pad_id] * (length - len(row)) for row in ids], self.device)


class BertTower(TextTower):
    """Projects the mean token. Padding is masked, so a batch is padded only to its longest text."""

    def __init__(self, spec: TextSpec, width: int) -> None:
        super().__init__(spec, hub.build_model_from_settings(spec.settings))
        self.network.pooler = None
        self.head = Linear(self.network.config.hidden_size, width)

    @property
    def projection(self) -> nn.Linear:
        return self.head

    def collate_items(self, items: list[str]) -> tuple[Tensor, Ragged]:
        ids = self.tokenize_texts(items)
        tokens = Ragged([len(row) for row in ids], self.device)
        return self._pad_ids(ids, tokens.max_length), tokens

    def get_valid_tokens(self, inputs: tuple[Tensor, Ragged]) -> Ragged:
        return inputs[1]

    def forward(self, inputs: tuple[Tensor, Ragged]) -> Tensor:
        ids, tokens = inputs
        states_BNC = self.network(input_ids=ids, attention_mask=tokens.valid).last_hidden_state
        return self.head(self.pool_tokens(states_BNC, inputs))


class OpenClipTextTower(TextTower):
    def __init__(self, spec: TextSpec, width: int) -> None:
        super().__init__(spec, build_open_clip(width, spec.settings).text)

    def forward(self, ids: Tensor) -> Tensor:
        return self.network(ids)


class ClipTextTower(TextTower):
    def __init__(self, spec: TextSpec, width: int) -> None:
        from transformers import CLIPTextConfig, CLIPTextModelWithProjection

        config = CLIPTextConfig(**hub.remove_unsafe_keys(spec.settings) | {"projection_dim": width})
        super().__init__(spec, CLIPTextModelWithProjection(config))

    def forward(self, ids: Tensor) -> Tensor:
        return self.network(input_ids=ids).text_embeds


class SiglipTextTower(TextTower):
    def __init__(self, spec: TextSpec, width: int) -> None:
        from transformers import SiglipTextConfig, SiglipTextModel

        # For 64 tokens, eager attention is as fast as the fused kernel on a GPU, and faster on a CPU.
        config = SiglipTextConfig(**hub.remove_unsafe_keys(spec.settings), attn_implementation="eager")
        super().__init__(spec, SiglipTextModel(config))

    @property
    def projection(self) -> nn.Linear:
        return getattr(self.network, "text_model", self.network).head

    def forward(self, ids: Tensor) -> Tensor:
        return self.network(input_ids=ids).pooler_output
