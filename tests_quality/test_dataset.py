import pytest

from kvgate import Cell, Dataset


@pytest.mark.quality
@pytest.mark.dataset
@pytest.mark.kv_gate(workload=Dataset)
def test_dataset(kv_cell: Cell) -> None:
    """On each of the profile's files, the arm answers as well as its reference and its baseline."""
    result = kv_cell.measure()
    result.assert_no_worse_than_reference()
    result.assert_no_worse_than_baseline()
