import pytest

from kvgate import Cell, Decode


@pytest.mark.perf
@pytest.mark.decode
@pytest.mark.kv_gate(workload=Decode)
def test_decode(kv_cell: Cell) -> None:
    """Time per token and throughput stay within the threshold, and KV capacity shows its gain."""
    result = kv_cell.measure()
    result.assert_no_worse_than_reference()
    result.assert_no_worse_than_baseline()
    result.assert_steady_with_uptime()
