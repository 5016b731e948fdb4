import pytest

from kvgate import Cell, Chunk


@pytest.mark.perf
@pytest.mark.chunk
@pytest.mark.kv_gate(workload=Chunk)
def test_chunk(kv_cell: Cell) -> None:
    """Neither the first prefill chunk nor the growth with depth is slower than allowed."""
    kv_cell.measure().assert_passed()
