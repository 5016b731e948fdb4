"""The slices of a log's prompts, and an order in which each is met early."""

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, replace

from kvgate.core import MeasurementError, Row
from kvgate.workloads.drift.settings import DriftSettings
from kvgate.workloads.judges.slices import FEWEST_IN_SLICE
from kvgate.workloads.logs.prompts import Prompt

LEAST_SAMPLE = 1000
"""Slices and top-ups come from so many draws, so a larger budget begins with the same items."""
_LENGTHS = (512, 2048, 8192, 32768)
_MOST_VALUES = 20


@dataclass(frozen=True)
class Sliced:
    prompt: Prompt
    slices: list[str]
    place: int
    """In the seeded order."""
    is_top_up: bool = False
    """It is read before its place, for a slice."""


class SeededOrder:
    """Holds a top-up back until its place comes. To count it early, or never, would be a bias."""

    def __init__(self) -> None:
        self._early = deque[tuple[int, Row]]()
        self._next = 0

    def due(self, item: Sliced, row: Row) -> list[Row]:
        """Return the rows that join the random sample, now that this one is read."""
        rows = []
        if item.is_top_up:
            self._early.append((item.place, row))
        else:
            rows.append((item.place, row))
            self._next = item.place + 1
        while self._early and self._early[0][0] <= self._next:
            rows.append(self._early.popleft())
            self._next = max(self._next, rows[-1][0] + 1)
        return [row for _, row in sorted(rows, key=lambda each: each[0])]


def in_reading_order(
    prompts: Sequence[Prompt], settings: DriftSettings, first: int
) -> list[Sliced]:
    """After the `first` of the seeded order, rare slices are topped up from the rest of it."""
    names = _value_names([each for each in prompts if each.draw < LEAST_SAMPLE], settings)
    sliced = [
        Sliced(each, [_length_slice(len(each.tokens)), *filter(None, [names.get(each.column)])], n)
        for n, each in enumerate(prompts)
    ]
    counts = Counter(name for each in sliced[:first] for name in each.slices)
    top_ups = []
    rest = []
    for each in sliced[first:]:
        is_rare = any(counts[name] < FEWEST_IN_SLICE for name in each.slices)
        if is_rare and each.prompt.draw < LEAST_SAMPLE:
            counts.update(each.slices)
            top_ups.append(replace(each, is_top_up=True))
        else:
            rest.append(each)
    return [*sliced[:first], *top_ups, *rest][: settings.items + len(top_ups)]


def _value_names(prompts: Sequence[Prompt], settings: DriftSettings) -> dict[str | None, str]:
    """A value of the user's column is text of the log, so it is named for a row that has it."""
    counts = Counter(each.column for each in prompts if each.column is not None)
    if settings.slice and not counts:
        raise MeasurementError(f"drift.slice: no request has a {settings.slice!r}. Correct it.")
    names: dict[str | None, str] = {}
    for value, _ in counts.most_common(_MOST_VALUES):
        where = next(each.where for each in prompts if each.column == value)
        names[value] = f"the {settings.slice} of {where}" if settings.private else value[:80]
    return names


def _length_slice(length: int) -> str:
    below = next((limit for limit in _LENGTHS if length < limit), None)
    if below is None:
        return f"prompts of {_LENGTHS[-1]:,} tokens or more"
    least = max((limit for limit in _LENGTHS if limit < below), default=1)
    return f"prompts of {least:,} to {below - 1:,} tokens"
