import pytest

from kvgate import Cell, Integrity


@pytest.mark.quality
@pytest.mark.integrity
@pytest.mark.kv_gate(workload=Integrity)
def test_integrity(kv_cell: Cell) -> None:
    """Warm, batched, preempted or long, a request gets its own answer and never another's."""
    result = kv_cell.measure()
    result.assert_no_leak()
    result.assert_no_worse_than_control()
    result.assert_prefix_cache_hits()
    result.assert_requests_end_cleanly()
