"""When a slice of a cell's scores is all but lost, and how long a PASS waits for the slices."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

# A slice that is too small to prove a loss still blocks a PASS if it is all but lost.
FEWEST_IN_SLICE = 5
_FEWEST_LOST = 3
_MOST_KEPT = 0.2


@dataclass
class Totals:
    items: int = 0
    arm: float = 0.0
    other: float = 0.0

    def add(self, arm: float, other: float) -> None:
        self.items += 1
        self.arm += arm
        self.other += other

    def is_lost(self, margin: float) -> bool:
        lost = self.other - self.arm
        is_large = lost >= _FEWEST_LOST and lost > margin * self.items
        return self.items >= FEWEST_IN_SLICE and is_large and self.arm <= _MOST_KEPT * self.other

    def hides_any_loss(self, margin: float) -> bool:
        return self.other <= margin * self.items


class SliceWait:
    """Passing before a slice could have raised its alarm would leave that slice unwatched.

    While no item of the cell has lost anything, a slice also ends its wait once the arm has
    scored so much there that losing the rest of those items would raise no alarm.
    """

    def __init__(self, slices: Sequence[str], items_for_alarm: int) -> None:
        least = max(items_for_alarm, FEWEST_IN_SLICE)
        self._items_due = dict.fromkeys(slices, least)
        enough = max(math.floor(_MOST_KEPT * least) + 1, FEWEST_IN_SLICE)
        self._score_due = dict.fromkeys(slices, float(enough))
        self._has_lost = False

    def add(self, part: str | None, score: float, loss: float) -> None:
        self._has_lost |= loss > 0
        if part in self._items_due:
            self._items_due[part] -= 1
            self._score_due[part] -= score

    @property
    def items_to_go(self) -> int:
        """The fewest, if the arm scores 1 on each."""
        return sum(max(0, self._due(part)) for part in self._items_due)

    def _due(self, part: str) -> int:
        items = self._items_due[part]
        return items if self._has_lost else min(items, math.ceil(self._score_due[part]))
