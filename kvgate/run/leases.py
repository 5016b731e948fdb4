"""One device's servers: starting and asking them, the time that takes, and why one failed."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from statistics import fmean
from typing import TypeVar

from kvgate.core import MeasurementError
from kvgate.profiles.schema import Arm
from kvgate.run.selection import Selection
from kvgate.servers import Client, RequestError, Server
from kvgate.servers.pool import Pool

T = TypeVar("T")


class EngineClock:
    """Adds up the time spent waiting for servers, counting overlapping waits once."""

    def __init__(self, references: Collection[str]) -> None:
        self._references = references
        self.seconds = 0.0
        self.reference_seconds = 0.0
        """The part for references. Time in which both sides work is shared evenly."""
        self._waits = Counter[bool]()
        self._since = 0.0

    @contextmanager
    def waiting(self, key: str | None = None) -> Iterator[None]:
        for_reference = key in self._references
        self._book()
        self._waits[for_reference] += 1
        try:
            yield
        finally:
            self._book()
            self._waits[for_reference] -= 1

    def _book(self) -> None:
        now = time.perf_counter()
        if sides := list(+self._waits):
            self.seconds += now - self._since
            self.reference_seconds += (now - self._since) * fmean(sides)
        self._since = now


@contextmanager
def naming(what: str) -> Iterator[None]:
    """Say in a request's error what it was for."""
    try:
        yield
    except RequestError as error:
        if what:
            error.args = (f"{what}: {error}",)
        raise


class Leases:
    def __init__(
        self, selection: Selection, gpus: str | None, progress: Callable[[str], None]
    ) -> None:
        logs = selection.work_folder / "logs"
        together = selection.profile.together
        self.pool = Pool(selection.model, logs, progress, together=together, device=gpus)
        arms = {arm.key for arm, _ in selection.pairs}
        self.clock = EngineClock({reference.key for _, reference in selection.pairs} - arms)
        self.start_seconds: list[float] = []
        """Of each lease that had to start a server."""

    def lease(self, arms: Sequence[Arm], *, timed: bool = False) -> list[Server]:
        with self._starting():
            return self.pool.lease(arms, timed=timed)

    def start_ahead(self, arms: Sequence[Arm]) -> None:
        with self._starting():
            self.pool.start_ahead(arms, timed=True)

    def keep_only(self, keys: Collection[str]) -> None:
        with self.clock.waiting():
            self.pool.keep_only(keys)

    def check_alive(self) -> None:
        for key in list(self.pool.running):
            if death := self.pool.post_mortem(key, hung=False):
                raise MeasurementError(death)

    def ask(
        self,
        server: Server,
        send: Callable[[Client], Awaitable[T]],
        what: str = "",
        *,
        may_retry: bool = False,
    ) -> T:
        async def asked() -> T:
            client = Client(server, may_retry=may_retry)
            try:
                return await send(client)
            finally:
                await client.close()

        with self.explained(), naming(what), self.clock.waiting(server.arm.key):
            return asyncio.run(asked())

    @contextmanager
    def explained(self) -> Iterator[None]:
        """If a request failed because its server died, add the cause from that server's log."""
        try:
            yield
        except RequestError as error:
            with self.clock.waiting():
                death = self.pool.post_mortem(error.server, hung=error.hung)
            if death:
                advice = self.pool.crowding(error.server) if self.pool.halved else ""
                raise MeasurementError(f"{error}.\n{death}{advice}") from None
            error.args = (f"{error}.",)
            raise

    @contextmanager
    def _starting(self) -> Iterator[None]:
        starts = self.pool.starts
        began = time.perf_counter()
        try:
            with self.clock.waiting():
                yield
        finally:
            if self.pool.starts > starts:
                self.start_seconds.append(time.perf_counter() - began)
