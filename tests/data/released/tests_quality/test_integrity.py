import pytest

from kvgate import Cell, Integrity


@pytest.mark.quality
@pytest.mark.integrity
@pytest.mark.kv_gate(workload=Integrity)
def test_integrity(kv_cell: Cell) -> None:
    """Warm, batched, wrapped or long, a request gets its own answer and never another's."""
    kv_cell.measure().assert_passed()
