import pytest

from kvgate import Cell, Ttft


@pytest.mark.perf
@pytest.mark.ttft
@pytest.mark.kv_gate(workload=Ttft)
def test_ttft(kv_cell: Cell) -> None:
    """Proved cold or from the prefix cache, a first token comes no later than is allowed."""
    result = kv_cell.measure()
    result.assert_no_worse_than_reference()
    result.assert_no_worse_than_baseline()
    result.assert_prefix_cache_hits()
    result.assert_steady_with_uptime()
