import pytest

from kvgate import Cell, Identities


@pytest.mark.quality
@pytest.mark.cache
@pytest.mark.kv_gate(workload=Identities)
def test_cache(kv_cell: Cell) -> None:
    """Each identity that a KV cache must keep holds, in process."""
    kv_cell.measure().assert_identity_holds()
