"""Builds a new VLM on a backbone, or the modules of a saved one."""

from collections.abc import Callable, Iterable
from pathlib import Path

from deixis_core.errors import UserError
from deixis_core.nn.encoder import Encoder
from deixis_core.nn.feature_head import FeatureHead
from deixis_core.pretrained import hub
from deixis_core.pretrained.text import has_text_tower
from deixis_vlm.backbone import Backbone
from deixis_vlm.config import TEACHER, FusionConfig, VlmConfig
from deixis_vlm.model import Vlm
from deixis_vlm.text_encoders import BertTextEncoder, LearnedTextEncoder, SiglipTextEncoder, TextEncoder


def build_vlm(backbone: Backbone, fusion: FusionConfig, get_training_texts: Callable[[], Iterable[str]]) -> Vlm:
    """Build a VLM on `backbone`. `get_training_texts` is called only if a tokenizer has to be trained."""
    source = fusion.text_encoder
    if source == TEACHER:
        if backbone.aligned_head is None:
            raise UserError("vlm.text_encoder is `teacher`, but the student has no SigLIP teacher. Name a SigLIP2.")
        source = backbone.heads[backbone.aligned_head].config.source
    text: TextEncoder
    if source is None:
        text = LearnedTextEncoder.from_texts(get_training_texts(), fusion.vocabulary, backbone.encoder.config.width)
    elif has_text_tower(source):
        text = SiglipTextEncoder.from_pretrained(source)
    else:
        text = BertTextEncoder.from_pretrained(source)
    return Vlm(backbone, fusion, text)


def rebuild_vlm(config: VlmConfig, directory: Path) -> Vlm:
    """Build the modules and the tokenizer of the model saved in `directory`, without loading its weights."""
    heads = {name: FeatureHead(config.encoder.width, head) for name, head in config.heads.items()}
    text: TextEncoder
    if config.text_tower is not None:
        text = SiglipTextEncoder.from_config(config.text_tower, directory)
    elif config.text_model is not None:
        text = BertTextEncoder(hub.build_model_from_settings(config.text_model), directory)
    else:
        text = LearnedTextEncoder.from_directory(directory, config.encoder.width)
    return Vlm(Backbone(Encoder(config.encoder), heads), config.fusion, text)
