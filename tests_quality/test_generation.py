import pytest

from kvgate import Cell, Generation


@pytest.mark.quality
@pytest.mark.generation
@pytest.mark.kv_gate(workload=Generation)
def test_generation(kv_cell: Cell) -> None:
    """Long replies loop, turn to garbage or end at once no more often than the others' do."""
    result = kv_cell.measure()
    result.assert_no_worse_than_reference()
    result.assert_no_worse_than_baseline()
