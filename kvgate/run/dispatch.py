"""Put items to one or two servers, grade the replies on the side, and keep the observations."""

import asyncio
import math
import os
import time
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, nullcontext
from dataclasses import dataclass, replace

from kvgate.core import Item, Observation
from kvgate.run.ahead import ItemsAhead
from kvgate.run.leases import EngineClock, naming
from kvgate.run.planning import CellPlan
from kvgate.run.private import unquoted
from kvgate.run.recordings import Pair, Recording
from kvgate.run.stream import Release, in_order
from kvgate.servers import Client, Server
from kvgate.workloads.abilities import graded, is_repeat

_CHANGED = "has changed since its journals"


@dataclass(frozen=True)
class Reader:
    """Where observations go, in their seeded order."""

    read: Callable[[Pair], bool]
    """Returns True to cancel the rest."""
    wanted: Callable[[], float] = lambda: math.inf
    """How many items may be under way beyond those that were read."""


class Dispatcher:
    """The last target is measured. One before it is the reference, for items that have none yet."""

    may_retry = True

    def __init__(
        self,
        plan: CellPlan,
        targets: Sequence[tuple[Server, Recording]],
        reference_of: Callable[[str], Observation | None],
        clock: EngineClock,
        build: Callable[[int], Item],
    ) -> None:
        self._workload = plan.workload
        self._request = plan.request
        self._order = plan.order
        self._recordings = {
            Client(server, may_retry=self.may_retry): recording for server, recording in targets
        }
        self._clients = list(self._recordings)
        self._reference_of = reference_of
        self._clock = clock
        self._build = build
        self._quickest_s: float | None = None
        self._graders = asyncio.Semaphore(os.cpu_count() or 1)
        self._grading: list[asyncio.Future[Observation]] = []

    async def run(self, indices: Sequence[int], reader: Reader) -> None:
        workload = self._workload
        self._items = ItemsAhead(self._build, indices)
        usual = min(client.arm.concurrency for client in self._clients)
        for client in self._clients:
            capacity = client.attestation.kv_capacity_tokens
            if capacity and self._request.keep_cached:
                usual = min(usual, max(1, capacity // (2 * workload.context_needed or 1)))
        async with AsyncExitStack() as closing:
            for client in self._clients:
                closing.push_async_callback(self._close, client)
            closing.push_async_callback(self._stop_grading)
            for client in self._clients:
                with naming("warm-up"), self._clock.waiting(client.name):
                    await workload.warm_up(client)
                await closing.enter_async_context(
                    self._recordings[client].transfers.counting(client)
                )
                if self._recordings[client].doubted:
                    await self._check_journal(client)
            await in_order(
                indices,
                lambda index: workload.concurrency(index) or usual,
                self._pair,
                reader.read,
                reader.wanted,
            )

    async def _close(self, client: Client) -> None:
        self._recordings[client].retries += client.retries
        await client.close()

    async def _check_journal(self, client: Client) -> None:
        """A server can change in ways that its configuration does not show."""
        workload = self._workload
        recording = self._recordings[client]
        indices = {workload.item_id(index): index for index in self._order}
        before = [] if _CHANGED in client.known else recording.to_ask_again(list(indices))
        pairs = [(old, await self._ask_again(client, indices[old.id])) for old in before]
        # A reply can differ by its batch, but most do not.
        reworded = sum(old.reply != new.reply for old, new in pairs) > len(pairs) / 2
        if reworded or not all(is_repeat(workload, old, new) for old, new in pairs):
            client.known.add(_CHANGED)
        if _CHANGED in client.known:
            recording.distrust_journal()
        else:
            recording.trust_journal(len(pairs))

    async def _ask_again(self, client: Client, index: int) -> Observation:
        item = self._workload.item(index)
        other = self._reference_of(item.id) if client is self._clients[-1] else None
        if other is None and client is not self._clients[0]:
            other, _ = await self._ask(self._clients[0], item, None)
        seen = await graded(self._workload, item, await self._observe(client, item, other))
        return seen.redacted()

    async def _observe(self, client: Client, item: Item, other: Observation | None) -> Observation:
        privacy = unquoted(item) if self._workload.private else nullcontext()
        with naming(f"item {item.id}"), privacy, self._clock.waiting(client.name):
            return await self._workload.ask(client, item, other)

    async def _pair(self, index: int, release: Release) -> Pair:
        item = self._items.take(index, self._quickest_s or 0)
        other = self._reference_of(item.id)
        theirs = None
        if other is None and len(self._clients) > 1:
            other, theirs = await self._ask(self._clients[0], item, None)
        _, ours = await self._ask(self._clients[-1], item, other)
        del item  # a prompt can be megabytes, and many may wait for a grader
        self._on_answered(release)
        return await ours, await theirs if theirs else other

    def _on_answered(self, release: Release) -> None:
        release()

    def _may_build_during(self, seen: Observation) -> bool:
        """Say whether the next item can be built while a request like this one runs."""
        return True

    async def _ask(
        self, client: Client, item: Item, other: Observation | None
    ) -> tuple[Observation, asyncio.Future[Observation]]:
        """Return the observation as it came, and as it will be once graded."""
        recording = self._recordings[client]
        seen = recording.observations.get(item.id)
        if seen is not None and seen.prompt == item.digest:
            return seen, asyncio.ensure_future(asyncio.sleep(0, seen))
        asked = time.perf_counter()
        seen = await self._observe(client, item, other)
        if self._may_build_during(seen):
            self._quickest_s = min(self._quickest_s or math.inf, time.perf_counter() - asked)
        grading = asyncio.create_task(self._keep(recording, replace(item, prompt=[]), seen))
        self._grading.append(grading)
        return seen, grading

    async def _keep(self, recording: Recording, item: Item, seen: Observation) -> Observation:
        async with self._graders:
            seen = await graded(self._workload, item, seen)
        seen = seen.redacted()  # not before it is graded
        recording.keep(seen)
        return seen

    async def _stop_grading(self) -> None:
        for task in self._grading:
            task.cancel()
        await asyncio.gather(*self._grading, return_exceptions=True)


class TimedDispatcher(Dispatcher):
    """Nothing else happens while a request is timed, and none is sent twice."""

    may_retry = False

    async def _pair(self, index: int, release: Release) -> Pair:
        """Going second has its own luck, so the sides take turns."""
        item_id = self._workload.item_id(index)
        asks_both = len(self._clients) > 1 and self._reference_of(item_id) is None
        if not (asks_both and index % 2):
            return await super()._pair(index, release)
        item = self._items.take(index, self._quickest_s or 0)
        _, ours = await self._ask(self._clients[-1], item, None)
        _, theirs = await self._ask(self._clients[0], item, None)
        return await ours, await theirs

    def _on_answered(self, release: Release) -> None:
        """The verdict is read before more is asked."""

    def _may_build_during(self, seen: Observation) -> bool:
        """Only a TTFT is sure to end after the wait. Any other time may be taken during it."""
        return seen.metrics.keys() == {"TTFT"}
