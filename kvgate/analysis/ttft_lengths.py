"""Choose which prompt lengths are judged together."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import median_low

from kvgate.analysis.readers.ttft import ArmTimes

_SHARE_OF_THRESHOLD = 0.2
_SHORT_PROMPT = 128
_ENOUGH = 3
_MOST_STRAYS = 3


@dataclass(frozen=True)
class Span:
    """The lengths of one verdict."""

    shortest: int
    longest: int
    median: int
    is_paired: bool = False
    """Whether its lengths differ so much that each request is held against its like."""

    @property
    def name(self) -> str:
        if self.shortest == self.longest:
            return f"{self.longest:,}"
        return f"{self.shortest:,} to {self.longest:,}"


def spans_of(sides: Sequence[ArmTimes], threshold: float) -> list[Span]:
    every = [sample for side in sides for sample in (*side.samples, *side.warm_up)]
    if all(sample.is_exact for sample in every) or not all(side.samples for side in sides):
        return [Span(n, n, n) for n in sorted({sample.prompt_tokens for sample in every})]
    by_side = [[sample.prompt_tokens for sample in side.samples] for side in sides]
    lengths = sorted(length for each in by_side for length in each)
    # So close that the difference in length could hide little of the threshold.
    tolerance = _SHARE_OF_THRESHOLD * threshold
    spans = _spans(_runs(lengths, 1 - tolerance, 0))
    strays = sum(len(sides[0].within(span.shortest, span.longest)) < _ENOUGH for span in spans)
    # A range's median would hide a slowdown at one of the few lengths that were chosen.
    if strays <= _MOST_STRAYS or by_side[0] != by_side[1]:
        return spans
    return _spans(_runs(lengths, 0.5, _SHORT_PROMPT), is_paired=True)


def _runs(lengths: Sequence[int], ratio: float, floor: int) -> list[list[int]]:
    """Cut sorted lengths, from the longest down, where one is at most `ratio` of its run's top."""
    runs: list[list[int]] = []
    for length in reversed(lengths):
        if not runs or (runs[-1][0] > floor and length <= ratio * runs[-1][0]):
            runs.append([])
        runs[-1].append(length)
    return [run[::-1] for run in reversed(runs)]


def _spans(runs: Iterable[list[int]], *, is_paired: bool = False) -> list[Span]:
    return [Span(run[0], run[-1], median_low(run), is_paired) for run in runs]
