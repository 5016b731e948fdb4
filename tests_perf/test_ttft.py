import pytest

from kvgate import Cell, Ttft


@pytest.mark.perf
@pytest.mark.ttft
@pytest.mark.kv_gate(workload=Ttft)
def test_ttft(kv_cell: Cell) -> None:
    """At each length, a proved-cold first token comes no later than the threshold allows."""
    result = kv_cell.measure()
    result.assert_no_worse_than_reference()
    result.assert_no_worse_than_baseline()
