import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict
from statistics import fmean
from typing import Any

import numpy as np

from kvgate.core import CheckResult, MeasurementError, Observation, Row
from kvgate.stats import betting
from kvgate.stats.betting import USUAL, Stakes
from kvgate.stats.paired import PairedTest
from kvgate.stats.verdict import Verdict
from kvgate.workloads.judges.base import Judge, Terms
from kvgate.workloads.judges.slices import SliceWait, Totals

PERFECT = 1.0


class ScoreJudge(Judge):
    """The judge for scores in [0, 1]: paired bounds, slice alarms and the reference's floor."""

    def __init__(
        self,
        terms: Terms,
        margin: float,
        floor: float,
        slices: Sequence[str],
        top_ups: Collection[str] = (),
        stakes: Mapping[str, Stakes] | None = None,
    ) -> None:
        """`top_ups` are the ids of items that were chosen for their slice, and count only there.

        `stakes` has those of each check on the whole cell.
        """
        self._top_ups = top_ups
        self._terms = terms
        self._margin = margin
        self._floor = floor
        self._slices = slices if len(slices) > 1 else ()
        parts = [None, *self._slices]
        share = terms.fail_alpha / max(1, len(terms.checks) * len(parts))
        self._tests = {
            (check, part): PairedTest(
                margin,
                terms.alpha,
                share,
                sequential=terms.sequential,
                stakes=stakes[check] if stakes and not part else USUAL,
            )
            for check in terms.checks
            for part in parts
        }
        self._anchors: list[float] = []
        self._stored_rows = 0
        self._is_unopposed = False
        for_alarm = betting.items_to_prove(np.ones(1), margin, share) or 0
        self._wait = SliceWait(self._slices, for_alarm)
        self._totals = {key: Totals() for key in self._tests}

    def add(self, row: Row) -> None:
        for side in (row.arm, row.reference, row.baseline):
            if side is not None and not 0 <= side.value <= 1:
                raise MeasurementError(f"item {side.id} has the score {side.value}, not in [0, 1].")
        self._stored_rows += row.baseline is not None
        sides = {"effect": row.reference, "regression": row.baseline}
        others = {check: seen.value for check, seen in sides.items() if seen}
        if self._terms.arm_first and row.reference is None:
            assert row.arm.value == PERFECT
            self._is_unopposed = True
            others["effect"] = PERFECT  # no reference can score more
        parts = [row.arm.slice]
        if row.arm.id not in self._top_ups:
            parts.append(None)
            self._anchors.append(self._anchor(row).value)
            check_floor(self._anchors, self._floor, self._terms.fail_alpha)
        self._wait.add(row.arm.slice, row.arm.value, _loss(row))
        for (check, part), test in self._tests.items():
            other = others.get(check)
            if other is not None and part in parts and not test.settled:
                test.add(row.arm.value - other)
                self._totals[check, part].add(row.arm.value, other)

    def _anchor(self, row: Row) -> Observation:
        """Return the side that must meet the floor. A perfect arm shows that itself."""
        return row.arm if self._is_unopposed else row.reference or row.baseline or row.arm

    @property
    def settled(self) -> bool:
        # A few early misses by the reference must not make an ERROR, nor may they pass.
        if not self._terms.sequential or not self._anchors or _below(self._anchors, self._floor):
            return False
        if any(test.settled is Verdict.FAIL for test in self._tests.values()):
            return True
        if self._lost_slices():
            return False
        return not (self._open_tests() or self._wait.items_to_go or self._items_to_floor())

    @property
    def items_to_go(self) -> float:
        if not self._terms.sequential:
            return math.inf
        for_bounds = [test.equal_pairs_to_pass() or math.inf for test in self._open_tests()]
        return max([self._wait.items_to_go, *for_bounds]) or self._items_to_floor() or math.inf

    def _items_to_floor(self) -> float:
        """Return how many more perfect scores would prove the floor.

        Stopping whenever the mean lies above the floor would let luck choose the moment.
        """
        if self._terms.floor_is_met:
            return 0
        alpha = self._terms.alpha
        level = 2 * self._floor - 1
        won = betting.log_gains(2 * np.sort(self._anchors) - 1, level).sum(axis=0)
        if betting.log_wealth(won) >= betting.threshold(alpha):
            return 0
        return betting.items_to_prove(np.ones(1), level, alpha, won=won) or math.inf

    def _open_tests(self) -> list[PairedTest]:
        stored_ended = self._stored_rows >= self._terms.baseline_items
        checks = [c for c in self._terms.checks if not (c == "regression" and stored_ended)]
        return [test for check in checks if not (test := self._tests[check, None]).settled]

    def conclude(self) -> list[CheckResult]:
        check_floor(self._anchors, self._floor, None)
        if (mean := fmean(self._anchors)) <= self._margin:
            raise MeasurementError(
                f"the reference scores {mean:.0%}, no more than the margin of {self._margin:.0%}, "
                "so no loss could show. Narrow the margin, or use easier items."
            )
        checks = [self._bounded(*key) for key in self._tests if self._is_shown(*key)]
        return checks + [self._lost(*key) for key in self._lost_slices()]

    def _is_shown(self, check: str, part: str | None) -> bool:
        totals = self._totals[check, part]
        return not totals.hides_any_loss(self._margin) if part else totals.items > 0

    def _lost_slices(self) -> list[tuple[str, str]]:
        return [
            (check, part)
            for (check, part), totals in self._totals.items()
            if part and totals.is_lost(self._margin)
            if self._tests[check, part].verdict() is not Verdict.FAIL
        ]

    def _bounded(self, check: str, part: str | None) -> CheckResult:
        found = self._tests[check, part].result()
        result = CheckResult(**self._sides(check, part), slice=part, **asdict(found))
        if self._is_unopposed and check == "effect":
            return result.model_copy(update={"unopposed": True, "upper": None, "other_value": None})
        return result

    def _lost(self, check: str, part: str) -> CheckResult:
        totals = self._totals[check, part]
        return CheckResult(
            **self._sides(check, part),
            metric=f"{part} is lost",
            verdict=Verdict.INCONCLUSIVE,
            items=totals.items,
            difference=(totals.arm - totals.other) / totals.items,
            sampled=False,
        )

    def _sides(self, check: str, part: str | None) -> dict[str, Any]:
        totals = self._totals[check, part]
        return {
            "name": check,
            "against": self._terms.checks[check],
            "margin": self._margin,
            "arm_value": totals.arm / totals.items,
            "other_value": totals.other / totals.items,
        }

    def not_measured(self, rows: list[Row]) -> list[str]:
        parts = []
        for part in self._slices:
            held = [row for row in rows if row.arm.slice == part]
            scores = [self._anchor(row).value for row in held]
            if not scores:
                parts.append(f"{part}, since none of its items was within the budget")
            elif fmean(scores) <= self._margin:
                parts.append(
                    f"{part}, since the reference scores {fmean(scores):.0%} there, no more than "
                    "the margin"
                )
        return parts

    def check_reference(self, seen: Sequence[Observation], alpha: float | None) -> None:
        check_floor([observation.value for observation in seen], self._floor, alpha)

    def examples(self, rows: list[Row]) -> list[Row]:
        return sorted((row for row in rows if _loss(row) > 0), key=_loss, reverse=True)


def check_floor(scores: Sequence[float], floor: float, alpha: float | None) -> None:
    """Raise if the mean is below the floor: as it stands, or with `alpha` only once proved."""
    if _below(scores, floor) and (
        alpha is None or betting.evidence(floor - np.array(scores), 0) >= betting.threshold(alpha)
    ):
        raise MeasurementError(
            f"the reference scores {sum(scores) / len(scores):.1%} on {len(scores)} items, below "
            f"the profile's floor of {floor:.1%}. A task that it cannot do would hide any loss: "
            "check the model and the reference arm, or use easier items."
        )


def _below(scores: Sequence[float], floor: float) -> bool:
    return sum(scores) < floor * len(scores) - 1e-9


def _loss(row: Row) -> float:
    others: list[Observation] = [side for side in (row.reference, row.baseline) if side]
    return max((side.value - row.arm.value for side in others), default=0.0)
