import pytest

from kvgate import Cell, Drift


@pytest.mark.quality
@pytest.mark.drift
@pytest.mark.kv_gate(workload=Drift)
def test_drift(kv_cell: Cell) -> None:
    """The next-token distribution is near the reference's, and no further from it than it was."""
    result = kv_cell.measure()
    result.assert_no_worse_than_reference()
    result.assert_no_worse_than_baseline()
