"""A head set: the modules that answer one group of queries."""

import copy
from collections.abc import Iterable

from torch import nn

from deixis_grounding.config import HeadConfig
from deixis_grounding.modeling.class_prototypes import ClassPrototypes
from deixis_grounding.modeling.head import GroundingHead
from deixis_grounding.modeling.mask_head import MaskHead
from deixis_grounding.modeling.region_head import RegionHead
from deixis_grounding.modeling.voting_head import VotingHead
from deixis_vlm.model import Vlm


class HeadSet(nn.Module):
    """A grounding head, its mask head and, if it fine-tuned the encoder, its own copy of the VLM's fusion blocks."""

    head: GroundingHead
    blocks: nn.ModuleList | None
    prototypes: ClassPrototypes | None

    def __init__(self, vlm: Vlm, config: HeadConfig, vocabulary_size: int) -> None:
        super().__init__()
        encoder = vlm.config.encoder
        is_regions = config.kind == "regions"
        self.head = RegionHead(vlm, config, vocabulary_size) if is_regions else VotingHead(encoder.width, config)
        self.mask_head = MaskHead(self.head.mask_feature_width, encoder.patch_size, config)
        self.blocks = self.prototypes = None

    def copy_blocks(self, blocks: Iterable[nn.Module]) -> None:
        """Give this head set its own copy of `blocks`."""
        self.blocks = copy.deepcopy(nn.ModuleList(blocks))
