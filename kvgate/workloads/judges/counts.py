"""Checks that have no bound: something happened too often, or it did not."""

from kvgate.core import CheckResult, Row
from kvgate.stats.verdict import Verdict
from kvgate.workloads.judges.base import Judge


def counted(name: str, what: str, count: int, most: int, items: int) -> CheckResult:
    return CheckResult(
        name=name,
        against=what,
        unit="count",
        verdict=Verdict.PASS if count <= most else Verdict.FAIL,
        items=items,
        difference=count,
        margin=most,
        sampled=False,
    )


class AssertionJudge(Judge):
    """Reads one observation, whose value is the number of broken assertions."""

    def __init__(self, check: str) -> None:
        self._check = check
        self._broken: list[int] = []

    def add(self, row: Row) -> None:
        self._broken.append(int(row.arm.value))

    @property
    def settled(self) -> bool:
        return bool(self._broken)

    def conclude(self) -> list[CheckResult]:
        return [counted(self._check, "broken assertions", self._broken[0], 0, 1)]

    def examples(self, rows: list[Row]) -> list[Row]:
        return [row for row in rows if row.arm.value]
