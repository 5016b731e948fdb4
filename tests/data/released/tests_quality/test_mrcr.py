import pytest

from kvgate import Cell, Mrcr


@pytest.mark.quality
@pytest.mark.mrcr
@pytest.mark.kv_gate(workload=Mrcr)
def test_mrcr(kv_cell: Cell) -> None:
    """The arm reproduces one of several like answers in a long chat as well as its reference."""
    kv_cell.measure().assert_passed()
