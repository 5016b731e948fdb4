"""The four verdicts, and the figures that lead to one."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum


class Verdict(StrEnum):
    """From best to worst."""

    PASS = "pass"
    INCONCLUSIVE = "inconclusive"
    FAIL = "fail"
    ERROR = "error"

    @property
    def exit_code(self) -> int:
        return {Verdict.PASS: 0, Verdict.ERROR: 2}.get(self, 1)


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    """Combine verdicts. Having none proves nothing, so that is INCONCLUSIVE."""
    return max(verdicts, key=list(Verdict).index, default=Verdict.INCONCLUSIVE)


@dataclass(frozen=True)
class Comparison:
    """A verdict on the first `items` pairs; `difference` is candidate minus reference."""

    verdict: Verdict
    items: int
    difference: float
    lower: float
    upper: float
    needed: int | None = None
    """If INCONCLUSIVE, about how many pairs like these would settle it, if any number would."""
