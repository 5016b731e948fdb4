"""What gates on outside data share: their budget, their floor and the replies that they refuse."""

from collections import Counter
from collections.abc import Sequence
from typing import TypeVar

from kvgate.core import CheckResult, Count, Fraction, MeasurementError, Observation, Row
from kvgate.workloads.base import ScoreSettings, ScoreWorkload
from kvgate.workloads.judges.base import Around, Judge, Terms
from kvgate.workloads.judges.scores import ScoreJudge
from kvgate.workloads.judges.slices import FEWEST_IN_SLICE

MOST_SLICES = 200
NO_CLEAR_END = "no_clear_end"
"""The metric of a reply that scores 0 because kvgate could not tell where its answer ends."""
_LEAST_FLOOR = 0.2
_HIGHEST_FLOOR = 0.9
_STRAY_REPLIES = 2


class TaskSettings(ScoreSettings):
    items: Count = 2000
    margin: Fraction = 0.05

    def floor_above(self, chance: float) -> float:
        """Unless a floor is set, the reference must have twice the margin to lose."""
        if "floor" in self.model_fields_set:
            return self.floor
        return min(_HIGHEST_FLOOR, max(_LEAST_FLOOR, chance + 2 * self.margin))


def commonest_share(answers: Sequence[str]) -> float:
    """Return what a model scores by always giving one answer, such as B or yes."""
    counts = Counter(answers)
    if len(counts) < 2:  # a placeholder, for a grader that needs no answer
        return 0.0
    return max(counts.values()) / len(answers)


Settings = TypeVar("Settings", bound=TaskSettings)


class TaskWorkload(ScoreWorkload[Settings]):
    """A gate on outside data, whose replies may be of any length."""

    top_ups: Sequence[int] = ()
    """The ranks of the items that follow the random sample, to fill its small slices."""

    @property
    def most_top_ups(self) -> int:
        return FEWEST_IN_SLICE * len(self.slices)

    def rank(self, index: int) -> int:
        """Return an item's place in the seeded order of all the data."""
        beyond = index - self.settings.items
        if 0 <= beyond < len(self.top_ups):
            return self.top_ups[beyond]
        return index

    def item_id(self, index: int) -> str:
        """A top-up has the id that it would have in a larger sample, and so in its baseline."""
        return super().item_id(self.rank(index))

    def how_to_end_replies(self) -> str:
        """Name the keys that would give its replies a clear end."""
        raise NotImplementedError

    def check_rows(self, rows: Sequence[Row], checks: Sequence[CheckResult], terms: Terms) -> None:
        """Raise if the judge's checks do not show what they seem to."""

    def judge(self, terms: Terms) -> Judge:
        top_ups = set(map(super().item_id, self.top_ups))
        floor = self.reference_floor()
        scores = ScoreJudge(terms, self.settings.margin, floor, self.slices, top_ups)
        return _TaskJudge(scores, self, terms)

    def check_ends(self, seen: Sequence[Observation]) -> None:
        """An arm's replies that never end are its loss. The reference's would hide a loss."""
        count = sum(NO_CLEAR_END in each.metrics for each in seen)
        if count > max(_STRAY_REPLIES, len(seen) * self.settings.margin / 2):
            raise MeasurementError(
                f"{count} of the reference's {len(seen)} replies have no clear end, so its score "
                f"would depend on where they are cut. {self.how_to_end_replies()}"
            )


class _TaskJudge(Around):
    """The judge of scores, with the task's own checks. They come before the floor's ERROR."""

    def __init__(self, scores: Judge, workload: TaskWorkload[Settings], terms: Terms) -> None:
        super().__init__(scores)
        self._check_ends = workload.check_ends
        self._check_rows = workload.check_rows
        self._terms = terms
        self._rows: list[Row] = []
        self._references: list[Observation] = []

    def add(self, row: Row) -> None:
        self._rows.append(row)
        self._references.append(row.reference or row.baseline or row.arm)
        try:
            self.inner.add(row)
        except MeasurementError:
            self._check_ends(self._references)
            raise

    def check_reference(self, seen: Sequence[Observation], alpha: float | None) -> None:
        try:
            self.inner.check_reference(seen, alpha)
        except MeasurementError:
            self._check_ends(seen)
            raise

    @property
    def settled(self) -> bool:
        return self.inner.settled

    def conclude(self) -> list[CheckResult]:
        self._check_ends(self._references)
        checks = self.inner.conclude()
        self._check_rows(self._rows, checks, self._terms)
        return checks
