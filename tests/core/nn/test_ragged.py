import torch
from hypothesis import given
from hypothesis import strategies as st

from deixis_core.nn.ragged import Ragged


@given(st.lists(st.integers(0, 3), min_size=1, max_size=4))
def test_padding_round_trips_and_row_means_match_loop(lengths):
    layout, items = Ragged(lengths, torch.device("cpu")), torch.randn(sum(lengths), 2)
    expected = torch.stack([row.sum(0) / max(1, len(row)) for row in items.split(lengths)])
    torch.testing.assert_close(layout.average_rows(items), expected)
    assert torch.equal(layout.unpad(layout.pad(items)), items)
    assert torch.equal(layout.pad(items)[layout.valid], items)
