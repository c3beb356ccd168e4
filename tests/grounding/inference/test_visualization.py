from itertools import combinations

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from deixis_grounding.inference.visualization import find_label_position

CANVAS = (300, 200)


@given(st.lists(st.tuples(st.integers(0, 290), st.integers(0, 195), st.integers(20, 120)), min_size=1, max_size=40))
def test_labels_stay_inside_the_canvas_and_off_one_another(boxes):
    placed = []
    for x, y, width in boxes:
        if label := find_label_position((x, y, x + 10, y + 5), width, 12, CANVAS, placed):
            placed.append(label)
    assert len(placed) >= min(len(boxes), 4)
    assert np.min(placed) >= 0 and (np.max(placed, 0)[2:] <= CANVAS).all()
    for a, b in combinations(placed, 2):
        assert a[2] <= b[0] or b[2] <= a[0] or a[3] <= b[1] or b[3] <= a[1]


def test_labels_at_the_bottom_edge_move_up():
    placed = []
    for _ in range(5):
        placed.append(find_label_position((0, 195, 10, 200), 300, 12, CANVAS, placed))
    assert [label[1] for label in placed] == [183, 171, 159, 147, 135]
