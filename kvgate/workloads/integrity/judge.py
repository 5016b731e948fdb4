from kvgate.core import CheckResult, Row
from kvgate.workloads.judges.base import Judge, counted

# A busy pool can evict a prefix now and then. A cache that does not work misses every time.
_MOST_MISSES = 0.5


class IntegrityJudge(Judge):
    """A leak or a cut reply is red at once, and the rest is held against a control."""

    def __init__(self, inner: Judge) -> None:
        self._inner = inner
        self._rows: list[Row] = []
        self._leaks: list[Row] = []
        self._cut = 0

    def add(self, row: Row) -> None:
        self._rows.append(row)
        self._cut = int(row.arm.metrics.get("cut", 0))
        if any(seen and seen.metrics.get("leak") for seen in (row.arm, row.reference)):
            self._leaks.append(row)
        else:
            self._inner.add(row)

    @property
    def settled(self) -> bool:
        return bool(self._leaks or self._cut) or self._inner.settled

    def conclude(self) -> list[CheckResult]:
        leaks = counted("leak", "another request's code", len(self._leaks), 0, len(self._rows))
        if self._leaks:
            return [leaks]
        whole = counted("whole", "replies cut short", self._cut, 0, len(self._rows))
        if self._cut:
            return [whole]
        checks = [*self._inner.conclude(), leaks, *[whole] * ("cut" in self._rows[0].arm.metrics)]
        if hits := [row.arm.metrics["hit"] for row in self._rows if "hit" in row.arm.metrics]:
            most = int(_MOST_MISSES * len(hits))
            checks.append(counted("hit", "missed cache hits", hits.count(0), most, len(hits)))
        return checks

    def examples(self, rows: list[Row]) -> list[Row]:
        return self._leaks or self._inner.examples(rows)


class TierJudge(Judge):
    """A server with no offloading tier has no fault in one."""

    def __init__(self, inner: Judge) -> None:
        self._inner = inner
        self._is_absent = False

    def add(self, row: Row) -> None:
        self._is_absent = "hit" not in row.arm.metrics
        if not self._is_absent:
            self._inner.add(row)

    @property
    def settled(self) -> bool:
        return self._is_absent or self._inner.settled

    def conclude(self) -> list[CheckResult]:
        if self._is_absent:
            return [counted("hit", "no offloading tier", 0, 0, 0)]
        return self._inner.conclude()

    def examples(self, rows: list[Row]) -> list[Row]:
        return self._inner.examples(rows)


class AnyRightJudge(Judge):
    """For a probe too slow to repeat often: one right answer passes, and only misses fail."""

    def __init__(self) -> None:
        self._misses = 0
        self._right = False

    def add(self, row: Row) -> None:
        self._right = row.arm.value == 1
        self._misses += not self._right

    @property
    def settled(self) -> bool:
        return self._right

    def conclude(self) -> list[CheckResult]:
        tries = self._misses + self._right
        return [counted("effect", "wrong answers", self._misses, tries - 1, tries)]

    def examples(self, rows: list[Row]) -> list[Row]:
        return [row for row in rows if row.arm.value < 1]
