"""Schedules alone decide which server sees which item, and when. A plan names one of these."""

from typing import Protocol

from kvgate.run.device import Device
from kvgate.run.evaluation import Evaluation
from kvgate.run.planning import CellPlan
from kvgate.run.schedules import alternating_starts, paired, reference_first, swapped, unsampled


class Schedule(Protocol):
    """One way to put a cell's items to its servers."""

    def run(self, plan: CellPlan, device: Device, evaluation: Evaluation) -> None:
        """Add the items to `evaluation` in their seeded order, until it is done."""


SCHEDULES: dict[str, Schedule] = {
    "paired": paired.Paired(),
    "reference first": reference_first.ReferenceFirst(),
    "swapped": swapped.Swapped(),
    "alternating starts": alternating_starts.AlternatingStarts(),
    "in process": unsampled.InProcess(),
    "after the test": unsampled.AfterTheTest(),
}
