"""Hand a timing cell's samples to pytest-benchmark, through a clock that replays them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import pytest

from kvgate.results import CellResult


class Replay:
    def __init__(self, item: pytest.Function, group: str) -> None:
        self._item = item
        self._ticks: Iterator[float] = iter(())
        if "benchmark" not in item.fixturenames:
            item.fixturenames.append("benchmark")
        item.add_marker(pytest.mark.benchmark(timer=self.kvgate_samples, group=group))
        item.add_marker(pytest.mark.filterwarnings("ignore:Benchmark fixture was not used"))

    def kvgate_samples(self) -> float:
        return next(self._ticks, 0.0)

    def play(self, result: CellResult) -> None:
        benchmark: Any = self._item.funcargs.get("benchmark")
        if benchmark is None or benchmark.stats is not None:
            return
        samples = [row.arm.value for row in result.rows]
        if result.error or not any(check.unit == "percent" for check in result.checks):
            return  # it is invalid, or holds no times
        benchmark.extra_info |= {
            "kvgate_verdict": result.verdict.value,
            "reference": result.reference,
            "reference_samples": [row.reference.value for row in result.rows if row.reference],
        }
        self._ticks = (tick for sample in samples for tick in (0.0, sample))
        benchmark.pedantic(lambda: None, rounds=len(samples))
