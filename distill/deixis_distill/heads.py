"""The student's projection head for one teacher. B images, T tokens, D encoder channels, C teacher channels."""

import torch
from torch import Tensor

from deixis_core.nn.config import FeatureHeadConfig
from deixis_core.nn.encoder import TokenLayout
from deixis_core.nn.feature_head import FeatureHead
from deixis_core.nn.layers.linear import Linear
from deixis_core.pretrained.vision import VitFeatures
from deixis_distill.phi_s import PhiS


class TeacherHead(FeatureHead):
    """Adds a summary vector to `FeatureHead`, and can be parametrized in the teacher's PHI-S space."""

    def __init__(self, width: int, config: FeatureHeadConfig) -> None:
        super().__init__(width, config)
        self.summary_shortcut = Linear(2 * width, config.width, std=0) if config.shortcuts else None

    def forward(self, x_TD: Tensor, layout: TokenLayout, phi_s: PhiS | None = None) -> VitFeatures:
        """Return features in the teacher's own space. Pass `phi_s` while the last layer predicts in PHI-S space."""
        tokens_TC = self.project_tokens(x_TD, phi_s.fold_inverse(*self.get_last_layer()) if phi_s else None)
        summary_BC = layout.pool_summary(tokens_TC) if self.pooler is None else self.pooler(tokens_TC, layout.tokens)
        if self.summary_shortcut is not None:
            summary_BC = summary_BC + self.summary_shortcut(concat_class_and_mean(x_TD, layout))
        return VitFeatures(summary_BC, layout.select_patches(tokens_TC), layout.select_prefix(tokens_TC)[:, 1:])

    def convert_to_teacher_space(self, phi_s: PhiS) -> None:
        self.set_last_layer(*phi_s.fold_inverse(*self.get_last_layer()))

    def convert_to_phi_s_space(self, phi_s: PhiS) -> None:
        weight, bias = self.get_last_layer()
        with torch.autocast(weight.device.type, enabled=False):
            self.set_last_layer(phi_s.rotation @ weight / phi_s.scale, phi_s(bias))


def concat_class_and_mean(x_TD: Tensor, layout: TokenLayout) -> Tensor:
    """Return each image's class token and mean patch, with shape (B, 2 D). Without a class token, both are the mean."""
    return torch.cat([layout.pool_summary(x_TD), layout.pack.patches.average_rows(layout.select_patches(x_TD))], dim=1)
