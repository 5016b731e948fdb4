"""The very first batch that a server gets."""

import secrets
from collections.abc import Sequence

from kvgate.core import CellResult, Item, MeasurementError, Observation, Row
from kvgate.servers import Client, together
from kvgate.workloads.assertions import AssertionJudge
from kvgate.workloads.integrity.base import Answer, Probe, held_against
from kvgate.workloads.integrity.judge import IntegrityJudge
from kvgate.workloads.judges.base import Judge, Terms

# An answer can turn on its batch. One that is right this often was not wrong by that luck.
_LATER_BATCHES = 5


class FirstBatch(Probe):
    """A burst is sent before anything else, whichever test starts the server."""

    schedule = held_against("later batches")
    wants_first_contact = True
    _first: list[Answer] | None = None
    _was_first = False

    @property
    def budget(self) -> int:
        return 1

    def minimum_items(self, alpha: float) -> int:
        return 1

    def prompt_tokens(self) -> int:
        return self.settings.burst * self.settings.length

    def concurrency(self, index: int) -> int:
        return 1

    async def first_contact(self, client: Client) -> None:
        self.wants_first_contact = False
        gauges = await client.gauges()
        self._was_first = not client.arm.url or (gauges is not None and not gauges.finished)
        self._first = await self._burst(client)

    async def _burst(self, client: Client) -> list[Answer]:
        salt = secrets.token_hex(8)
        items = map(self.item, range(self.settings.burst))
        return await together(
            self.answer(client, i.prompt, i.answer, cache_salt=salt) for i in items
        )

    async def ask(self, client: Client, item: Item, reference: Observation | None) -> Observation:
        if self._first is None:
            raise client.invalid("failed its first batch, in the cell that started it")
        lost = {n for n, answer in enumerate(self._first) if not answer.score}
        for _ in range(_LATER_BATCHES):
            later = await self._burst(client) if lost else []
            lost = {n for n in lost if later[n].score}
        right = sum(answer.score for answer in self._first)
        if not lost and right < self.settings.floor * self.settings.burst:
            raise MeasurementError(
                f"{client.name} has only {right:g} of its first {self.settings.burst} answers "
                "right, and does no better later. Check the model, or lower integrity.length."
            )
        number = min(lost, default=0)
        answer = Answer(len(lost), self._first[number].text, None)
        seen = self.observed(item, answer)
        return seen.model_copy(update={"expected": self.item(number).answer})

    def judge(self, terms: Terms) -> Judge:
        return IntegrityJudge(AssertionJudge("effect", "answers wrong only at first"))

    def describe(self, result: CellResult, rows: Sequence[Row]) -> None:
        if not self._was_first:
            result.notes.append(
                f"UNCHECKED: nothing shows that {result.arm} had served no batch before this run"
            )
