"""A grounder's image encoder and teacher heads, with the interface of a student."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from deixis_core.data.packing import stitch_tiles
from deixis_core.device import resolve_device
from deixis_core.errors import UserError
from deixis_core.nn.encoder import TokenLayout
from deixis_distill.config import StudentConfig
from deixis_distill.student import Student
from deixis_grounding.modeling.grounder import GroundingModel
from deixis_vlm.backbone import open_student
from deixis_vlm.position_features import compute_position_color


def load_student(source: str | Path, device: str | torch.device | None = None) -> Student:
    """Load a student or, if `source` holds a grounder and no student, that grounder's encoder."""
    if open_student(source).kind == "student":
        return Student.from_pretrained(source, device)
    return GrounderEncoder(source, device)


class GrounderEncoder(Student):
    """Gives the grounder's own patch features. Its heads have no summary shortcuts, which a grounder does not store."""

    def __init__(self, source: str | Path, device: str | torch.device | None = None) -> None:
        # The weights are memory-mapped, so the text encoder's are never read.
        model = GroundingModel.from_pretrained(source, "cpu")
        image_encoder, grounder = model.vlm.extract_image_encoder(), model.config
        config = StudentConfig(
            encoder=grounder.vlm.encoder, heads=grounder.vlm.heads, resolution=grounder.resolution, card=grounder.card
        )
        super().__init__(config, image_encoder.encoder)
        self.heads.load_state_dict(image_encoder.heads.state_dict(), strict=False)
        self.position_color, self._fusion = image_encoder.position_color, grounder.vlm.fusion
        self.training_image_record = model.training_image_record
        self.eval().to(resolve_device(device))

    def _encode_layout(self, layout: TokenLayout) -> Tensor:
        if self.position_color is None:
            return self.encoder(layout)
        runs = layout.pack.split_by_grid(layout.pack.pixels)
        inputs_PC = torch.cat([compute_position_color(stitch_tiles(x), x.shape[1:3]).flatten(0, 1) for (x,) in runs])
        frozen_count = self._fusion.frozen_layers
        x_TD = self.encoder.run_blocks(self.encoder.embed_pack(layout), layout, slice(frozen_count))
        x_TD = x_TD.index_add(0, layout.patch_index, self.position_color(inputs_PC).to(x_TD.dtype))
        return self.encoder.encode_tokens(x_TD, layout, frozen_count)

    def save_pretrained(self, *arguments: Any, **options: Any) -> None:
        if self._fusion.hints or self._fusion.shared_experts:
            raise UserError("A student cannot store the modules of vlm.hints or vlm.shared_experts. Save the grounder.")
        super().save_pretrained(*arguments, **options)
