import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from deixis_grounding.config import MASKED_LOGIT
from deixis_grounding.inference.postprocess import PADDING_QUERY, UNRANKED, PostprocessConfig, postprocess_detections

CONFIGS = st.builds(
    PostprocessConfig,
    st.sampled_from([0, 0.1, 0.3, 0.65, 0.9, 1]),
    st.none() | st.integers(1, 5),
    st.integers(0, 2),
    st.integers(0, 30),
)
LIMIT = 4


def select_with_loops(logits, groups, config):
    ranked = {
        index: sorted((k for k in range(6) if logits[index][k] != MASKED_LOGIT), key=lambda k: -logits[index][k])[
            : min(LIMIT, config.top or LIMIT)
        ]
        for index in np.ndindex(groups.shape)
        if groups[index] != PADDING_QUERY
    }
    for index, candidates in ranked.items():
        same_group = [other for other in ranked if other[0] == index[0] and groups[other] == groups[index]]
        for rank, candidate in enumerate(candidates):
            logit = logits[index][candidate]
            better_count = sum(logits[other][k] > logit for other in same_group for k in ranked[other])
            is_best = groups[index] != UNRANKED and better_count < config.best_of_image
            if 1 / (1 + math.exp(-logit)) >= config.threshold or rank < config.at_least or is_best:
                yield *index, candidate


@pytest.mark.parametrize("xp", [np, torch])
@given(st.integers(0, 1000), CONFIGS)
def test_selection_equals_plain_loops(xp, seed, config):
    rng = np.random.default_rng(seed)
    logits = rng.choice([MASKED_LOGIT, -3, -1, 0.5, 1, 2.5], (3, 4, 6)).astype(np.float32)
    boxes, groups = rng.random((3, 4, 6, 4), np.float32), rng.choice([PADDING_QUERY, UNRANKED, 0, 0, 1], (3, 4))
    detections = postprocess_detections(xp, xp.asarray(logits), xp.asarray(boxes), groups, config, LIMIT)
    assert list(zip(*detections[:3])) == list(select_with_loops(logits, groups, config))
    np.testing.assert_array_equal(detections.logits_M, logits[detections[:3]])
    np.testing.assert_array_equal(detections.boxes_M4, boxes[detections[:3]])
