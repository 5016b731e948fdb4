import pytest

from kvgate import Cell, Load


@pytest.mark.perf
@pytest.mark.load
@pytest.mark.kv_gate(workload=Load)
def test_load(kv_cell: Cell) -> None:
    """On the same traces, goodput and the slowest requests stay within their thresholds."""
    result = kv_cell.measure()
    result.assert_no_worse_than_reference()
    result.assert_no_worse_than_baseline()
    result.assert_steady_with_uptime()
