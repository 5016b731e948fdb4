import pytest

from kvgate import Cell, Needle


@pytest.mark.quality
@pytest.mark.needle
@pytest.mark.kv_gate(workload=Needle)
def test_needle(kv_cell: Cell) -> None:
    """At each length, the arm recalls a constant as often as its reference and its baseline do."""
    kv_cell.measure().assert_passed()
