import pytest

from kvgate import Cell, Lmeval


@pytest.mark.quality
@pytest.mark.lmeval
@pytest.mark.kv_gate(workload=Lmeval)
def test_lmeval(kv_cell: Cell) -> None:
    """On each task of the harness, the arm scores as well as its reference and its baseline."""
    result = kv_cell.measure()
    result.assert_no_worse_than_reference()
    result.assert_no_worse_than_baseline()
