import pytest

from kvgate import Cell, Retrieval


@pytest.mark.quality
@pytest.mark.retrieval
@pytest.mark.kv_gate(workload=Retrieval)
def test_retrieval(kv_cell: Cell) -> None:
    """For each harder needle and length, the arm retrieves as much as its reference does."""
    result = kv_cell.measure()
    result.assert_no_worse_than_reference()
    result.assert_no_worse_than_baseline()
