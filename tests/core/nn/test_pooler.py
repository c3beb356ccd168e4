import tiny
import torch

from deixis_core.nn.config import PoolerConfig
from deixis_core.nn.pooler import Pooler
from deixis_core.nn.ragged import Ragged


def test_pooling_matches_multihead_attention_with_bias():
    pooler = tiny.perturb_weights(Pooler(16, PoolerConfig(heads=4, hidden_width=24, norm_eps=1e-6)), 0.5).double()
    tokens, log_weights = torch.randn(2, 9, 16).double(), (torch.rand(2, 3, 9) + 1e-6).log().double()
    # Region 0 of image 0 is its first token, and region 1 of each image is the whole image.
    log_weights[0, 0, 1:], log_weights[:, 1] = -torch.inf, 0
    keys, mask = tokens.transpose(0, 1), log_weights.repeat_interleave(4, dim=0)
    pooled = pooler.attention(pooler.probe.expand(3, 2, -1), keys, keys, attn_mask=mask)[0].transpose(0, 1)
    hidden = torch.nn.functional.gelu(pooler.mlp["fc1"](pooler.layernorm(pooled)), approximate="tanh")
    expected = (pooled + pooler.mlp["fc2"](hidden)).float()
    pooler, tokens, log_weights = pooler.float(), tokens.float(), log_weights.float()
    packed = pooler(torch.cat([tokens[0, :1], tokens[1]]), Ragged([1, 9], tokens.device))
    pairs = [
        (pooler.pool_regions(tokens, log_weights), expected),
        (pooler.pool_regions(tokens[1], log_weights[1]), expected[1]),
        (pooler.embed_tokens(tokens)[0, 0], expected[0, 0]),
        (pooler(tokens), expected[:, 1]),
        (packed, expected[[0, 1], [0, 1]]),
    ]
    torch.testing.assert_close(*zip(*pairs), atol=1e-4, rtol=1e-4)
