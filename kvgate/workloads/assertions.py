"""Cells that sample nothing: they count the assertions that broke."""

from collections.abc import Sequence
from typing import TypeVar

from kvgate.core import CellResult, CheckResult, Count, Item, Model, Observation, Row
from kvgate.profiles.gates import GateSettings
from kvgate.profiles.schema import Arm
from kvgate.servers import Client, Installation
from kvgate.workloads.base import Workload
from kvgate.workloads.judges.base import Judge, Terms, counted
from kvgate.workloads.scheduling import ScheduleRequest


class AssertionJudge(Judge):
    """Reads one observation, whose value is the number of broken assertions."""

    def __init__(self, check: str, what: str = "broken assertions") -> None:
        self._check = check
        self._what = what
        self._broken: list[int] = []

    def add(self, row: Row) -> None:
        self._broken.append(int(row.arm.value))

    @property
    def settled(self) -> bool:
        return bool(self._broken)

    def conclude(self) -> list[CheckResult]:
        return [counted(self._check, self._what, self._broken[0], 0, 1)]

    def examples(self, rows: list[Row]) -> list[Row]:
        return [row for row in rows if row.arm.value]


class AssertionSettings(GateSettings):
    """A table with no budget to set."""

    items: Count = 1


S = TypeVar("S", bound=AssertionSettings)


class Assertions(Workload[S]):
    """A workload whose one observation comes from `observe`, and not from a request."""

    @property
    def budget(self) -> int:
        return 1

    def minimum_items(self, alpha: float) -> int:
        return 1

    def item(self, index: int) -> Item:
        return Item(self.name, [])

    async def ask(self, client: Client, item: Item, reference: Observation | None) -> Observation:
        raise client.invalid(f"has no part in {self.name}, which sends no item")


class PlainTest(Assertions[AssertionSettings]):
    """A user's test that takes a server fixture. Its body has run by the time it is observed."""

    gate = "test"
    schedule = ScheduleRequest("after the test", control="its assertions", baselines=False)

    def __init__(self, name: str, model: Model) -> None:
        super().__init__(AssertionSettings(), model)
        self.name = name
        self.failures: list[str] = []

    def uses(self, installed: Installation) -> str:
        return "the test's own requests"

    def observe(self, arm: Arm) -> Observation:
        return self.item(0).observed(len(self.failures), reply="; ".join(self.failures))

    def judge(self, terms: Terms) -> Judge:
        return AssertionJudge("test")

    def describe(self, result: CellResult, rows: Sequence[Row]) -> None:
        result.notes += [f"on {result.arm}: {failure}" for failure in self.failures]
