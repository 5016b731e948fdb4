from collections.abc import Sequence
from dataclasses import asdict

import numpy as np

from kvgate.core import CheckResult, MeasurementError, Observation, Row
from kvgate.stats import betting
from kvgate.stats.paired import PairedTest
from kvgate.stats.verdict import Verdict
from kvgate.workloads.judges.base import Judge, Terms


class ScoreJudge(Judge):
    """The judge for scores in [0, 1]: paired bounds, slice alarms and the reference's floor."""

    def __init__(self, terms: Terms, margin: float, floor: float, slices: Sequence[str]) -> None:
        self._terms = terms
        self._margin = margin
        self._floor = floor
        parts: list[str | None] = [None, *slices] if len(slices) > 1 else [None]
        share = terms.fail_alpha / max(1, len(terms.checks) * len(parts))
        self._tests = {
            (check, part): PairedTest(margin, terms.alpha, share, sequential=terms.sequential)
            for check in terms.checks
            for part in parts
        }
        self._anchors: list[float] = []
        self._stored_rows = 0
        # Passing before a slice could have raised its alarm would leave that slice unwatched.
        least = betting.items_to_prove(np.ones(1), margin, share) or 0
        self._awaited = dict.fromkeys(parts[1:], least)
        self._totals = {key: [0.0, 0.0] for key in self._tests}

    def add(self, row: Row) -> None:
        for side in (row.arm, row.reference, row.baseline):
            if side is not None and not 0 <= side.value <= 1:
                raise MeasurementError(f"item {side.id} has the score {side.value}, not in [0, 1].")
        self._anchors.append((row.reference or row.baseline or row.arm).value)
        self._stored_rows += row.baseline is not None
        check_floor(self._anchors, self._floor, self._terms.fail_alpha)
        if row.arm.slice in self._awaited:
            self._awaited[row.arm.slice] -= 1
        for (check, part), test in self._tests.items():
            other = row.reference if check == "effect" else row.baseline
            if other is not None and part in (None, row.arm.slice) and not test.settled:
                test.add(row.arm.value - other.value)
                self._totals[check, part][0] += row.arm.value
                self._totals[check, part][1] += other.value

    @property
    def settled(self) -> bool:
        # A few early misses by the reference must not make an ERROR, nor may they pass.
        if not self._terms.sequential or not self._anchors or _below(self._anchors, self._floor):
            return False
        if any(test.settled is Verdict.FAIL for test in self._tests.values()):
            return True
        stored_ended = self._stored_rows >= self._terms.baseline_items
        is_decided = all(
            self._tests[check, None].settled or (check == "regression" and stored_ended)
            for check in self._terms.checks
        )
        return is_decided and max(self._awaited.values(), default=0) <= 0 and self._clears_floor

    @property
    def _clears_floor(self) -> bool:
        """Stopping whenever the mean lies above the floor would let luck choose the moment."""
        if self._terms.floor_is_met:
            return True
        evidence = betting.evidence(2 * np.array(self._anchors) - 1, 2 * self._floor - 1)
        return evidence >= betting.threshold(self._terms.alpha)

    def conclude(self) -> list[CheckResult]:
        check_floor(self._anchors, self._floor, None)
        return [
            CheckResult(
                name=check,
                against=self._terms.checks[check],
                slice=part,
                margin=self._margin,
                arm_value=self._totals[check, part][0] / result.items,
                other_value=self._totals[check, part][1] / result.items,
                **asdict(result),
            )
            for (check, part), test in self._tests.items()
            if (result := test.result()).items
        ]

    def notes(self, rows: list[Row]) -> list[str]:
        notes = []
        for part in [None, *self._awaited]:
            held = [row for row in rows if part in (None, row.arm.slice)]
            scores = [(row.reference or row.baseline or row.arm).value for row in held]
            if not scores:
                notes.append(f"UNCHECKED: no item of {part} was within the budget")
            elif sum(scores) <= self._margin * len(scores):
                notes.append(
                    f"UNCHECKED: the reference scores {sum(scores) / len(scores):.0%} on "
                    f"{part or 'this cell'}, no more than the margin, so no loss can show there"
                )
        return notes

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
