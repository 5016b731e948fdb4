import pytest

from kvgate import Cell, Chunk


@pytest.mark.perf
@pytest.mark.chunk
@pytest.mark.kv_gate(workload=Chunk)
def test_chunk(kv_cell: Cell) -> None:
    """Neither the first prefill chunk nor the growth with depth is slower than allowed."""
    result = kv_cell.measure()
    result.assert_no_worse_than_reference()
    result.assert_no_worse_than_baseline()
    result.assert_ledgers_agree()
    result.assert_steady_with_uptime()
