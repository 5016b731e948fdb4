"""Drift's judge on a log: with alarms for its slices, and no PASS on what proves nothing."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from statistics import median

from kvgate.core import CheckResult, MeasurementError, Row
from kvgate.stats.median import MedianTest
from kvgate.stats.verdict import Verdict
from kvgate.workloads.drift.judge import NO_DRIFT
from kvgate.workloads.drift.slices import SeededOrder, Sliced
from kvgate.workloads.judges.base import Around, Judge, Terms, median_figures
from kvgate.workloads.judges.slices import FEWEST_IN_SLICE

MOST_UNSENDABLE = 0.05
_SLICES_SHARE = 0.3
"""Of the chance of a false FAIL."""
_LOST = 2
"""In budgets. A slice that is too small to prove it still blocks a PASS at this median."""
_RUINED = 10
"""In budgets. Drift's judge fails on one such item, however that was chosen."""


class RequestJudge(Around):
    def __init__(
        self,
        terms: Terms,
        judge: Callable[[Terms], Judge],
        items: Mapping[str, Sliced],
        max_kl: float,
        unsendable_share: float,
    ) -> None:
        """`items` has each of the budget, by its id."""
        for_slices = _SLICES_SHARE * terms.fail_alpha
        super().__init__(judge(replace(terms, fail_alpha=terms.fail_alpha - for_slices)))
        self._terms = terms
        self._items = items
        self._max_kl = max_kl
        self._unsendable_share = unsendable_share
        sizes = Counter(name for each in items.values() for name in each.slices)
        self._left = {name: size for name, size in sizes.items() if size < len(items)}
        share = for_slices / max(1, len(self._left))
        self._tests = {
            name: MedianTest(max_kl, terms.alpha, share, sequential=terms.sequential)
            for name in self._left
        }
        self._kls: dict[str, list[float]] = defaultdict(list)
        self._order = SeededOrder()
        self._judged = 0
        self._unmoved = 0

    def add(self, row: Row) -> None:
        is_evidence = self._is_evidence(row)
        self._unmoved += not is_evidence
        item = self._items[row.arm.id]
        due = [each for each in self._order.due(item, row) if not self._is_ruined(each)]
        for each in filter(self._is_evidence, [*due, row] if self._is_ruined(row) else due):
            self._judged += 1
            self.inner.add(each)
        for name in self._left.keys() & item.slices:
            self._left[name] -= 1
            if is_evidence:
                self._kls[name].append(row.arm.value)
                self._tests[name].add(row.arm.value)

    def _is_evidence(self, row: Row) -> bool:
        """A reply that two formats give to the last bit has not read the packed cache."""
        return row.arm.value > NO_DRIFT or not self._terms.formats_differ

    def _is_ruined(self, row: Row) -> bool:
        return row.arm.value >= _RUINED * self._max_kl

    @property
    def settled(self) -> bool:
        if any(test.settled is Verdict.FAIL for test in self._tests.values()):
            return True
        if not self.inner.settled:
            return False
        is_red = any(check.is_red for check in self.inner.conclude())
        return is_red or not any(map(self._is_open, self._tests))

    def _is_open(self, name: str) -> bool:
        kls = self._kls[name]
        is_watched = len(kls) >= FEWEST_IN_SLICE and median(kls) <= self._max_kl
        return self._left[name] > 0 and not is_watched

    def conclude(self) -> list[CheckResult]:
        if not self._judged:
            raise MeasurementError(
                f"the format is not in effect: {self._unmoved} replies equal the reference's to "
                "the last bit. Check that the server stores it, and that the prompts reach beyond "
                "what it keeps exact."
            )
        checks = self.inner.conclude()
        for name in (name for name in self._tests if self._kls[name]):
            checks += self._on_slice(name)
        if self._unsendable_share > MOST_UNSENDABLE:
            checks.append(
                CheckResult(
                    name="unsent",
                    against="the whole log",
                    metric="rows that cannot be sent",
                    unit="percent",
                    verdict=Verdict.INCONCLUSIVE,
                    items=self._judged,
                    difference=self._unsendable_share,
                    margin=MOST_UNSENDABLE,
                    sampled=False,
                )
            )
        return checks

    def _on_slice(self, name: str) -> list[CheckResult]:
        alarm = CheckResult(
            name="effect",
            against=self._terms.reference or "",
            slice=name,
            unit="nats",
            margin=self._max_kl,
            **median_figures(self._tests[name].result(), 0),
        )
        kls = self._kls[name]
        if alarm.is_red or len(kls) < FEWEST_IN_SLICE or median(kls) <= _LOST * self._max_kl:
            return [alarm]
        lost = {"slice": None, "metric": name, "verdict": Verdict.INCONCLUSIVE, "sampled": False}
        return [alarm.model_copy(update=lost)]

    def notes(self, rows: list[Row]) -> list[str]:
        unmoved = f"not counted: {self._unmoved} replies that equal the reference's to the last bit"
        return super().notes(rows) + ([unmoved] if self._unmoved else [])

    def not_measured(self, rows: list[Row]) -> list[str]:
        """The perplexity of a reply that the reference has chosen would mean nothing."""
        return []
