"""Hand a timing cell's samples to pytest-benchmark, through a clock that replays them."""

from collections import deque
from typing import Any

import pytest

from kvgate.core import CellResult

_TICKS = pytest.StashKey[deque[float]]()


def prepare(item: pytest.Item, group: str) -> None:
    if not (item.config.pluginmanager.hasplugin("benchmark") and isinstance(item, pytest.Function)):
        return
    ticks = item.stash[_TICKS] = deque[float]()

    def kvgate_samples() -> float:
        return ticks.popleft() if ticks else 0.0

    if "benchmark" not in item.fixturenames:
        item.fixturenames.append("benchmark")
    item.add_marker(pytest.mark.benchmark(timer=kvgate_samples, group=group))
    item.add_marker(pytest.mark.filterwarnings("ignore:Benchmark fixture was not used"))


def play(item: pytest.Item, result: CellResult) -> None:
    benchmark: Any = getattr(item, "funcargs", {}).get("benchmark")
    if _TICKS not in item.stash or benchmark is None or benchmark.stats is not None:
        return
    if result.error or not any(check.unit == "percent" for check in result.checks):
        return  # it is invalid, or holds no times
    benchmark.extra_info |= {
        "kvgate_verdict": result.verdict.value,
        "reference": result.reference,
        "reference_samples": [row.reference.value for row in result.rows if row.reference],
    }
    item.stash[_TICKS].extend(tick for row in result.rows for tick in (0.0, row.arm.value))
    benchmark.pedantic(lambda: None, rounds=len(result.rows))
