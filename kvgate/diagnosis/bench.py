"""The servers of a diagnosis, and the one measure that it takes of them: KL from a yardstick."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import nullcontext
from statistics import fmean
from typing import TypeVar

from kvgate.core import Attestation, MeasurementError
from kvgate.diagnosis.passages import Passage
from kvgate.profiles.schema import Arm
from kvgate.servers import Client, RequestError, Server
from kvgate.servers.pool import Pool
from kvgate.servers.tap import Order, Receipt, ordered
from kvgate.stats.divergence import kl_by_position
from kvgate.workloads.drift.methods import METHODS, PORTABLE, Tops, best_method
from kvgate.workloads.drift.workload import DriftSettings

T = TypeVar("T")
How = Callable[[Client, Passage], Awaitable[Tops]]
"""A way to read a passage."""
RUINED = 100.0
"""The KL that stands for logprobs that are not finite."""
_NOT_FINITE = re.compile(r"not finite|no distribution|\bnan\b|out of range float", re.IGNORECASE)
_TRIAL = list(range(100, 116))


class Bench:
    """At most two servers are up, since that is what a profile's memory is shared out for."""

    def __init__(self, pool: Pool, yardstick: Arm, settings: DriftSettings) -> None:
        self._pool = pool
        self.yardstick = yardstick
        self._settings = settings
        self._recent: list[Arm] = []
        self._methods: dict[str, int] = {}
        self._known: dict[tuple[int, ...], tuple[list[int], Tops]] = {}
        self._losses: dict[tuple[str, tuple[int, ...]], float | None] = {}
        self.attested: dict[str, Attestation] = {}
        self.start_seconds: list[float] = []
        self.position_seconds: list[float] = []

    def lease(self, *arms: Arm) -> Server:
        """Return the last one's server. The others start beside it, if they fit."""
        is_trial_over = arms != (self.yardstick,)
        others = [arm for arm in self._recent if arm not in arms]
        kept = [arm for arm in others if not (arm.variant and is_trial_over)]
        self._recent = [*kept, *arms][-2:]
        self._pool.keep_only({arm.key for arm in self._recent})
        starts, began = self._pool.starts, time.monotonic()
        if self._pool.fit(arms):
            self._pool.lease(arms)
        (server,) = self._pool.lease(arms[-1:])
        if self._pool.starts > starts:
            self.start_seconds.append(time.monotonic() - began)
        self.attested[server.arm.key] = server.attestation
        return server

    def close(self) -> None:
        self._pool.keep_only(())

    def ask(
        self, arm: Arm, send: Callable[[Client], Awaitable[T]], order: Order | None = None
    ) -> tuple[T, Receipt | None]:
        server = self.lease(arm)

        async def asked() -> T:
            client = Client(server, may_retry=True)
            try:
                return await send(client)
            finally:
                await client.close()

        try:
            with (
                ordered(server.folder, order) if order and server.folder else nullcontext() as left
            ):
                return asyncio.run(asked()), left
        except RequestError as error:
            if death := self._pool.post_mortem(error.server, hung=error.hung):
                raise MeasurementError(f"{error}.\n{death}") from None
            raise

    def forces(self, arm: Arm) -> bool:
        """Say whether its readings take the decode path."""
        if arm.key not in self._methods:
            self._methods[arm.key] = self._best_method(arm)
        return self._methods[arm.key] != PORTABLE

    def _best_method(self, arm: Arm) -> int:
        if self._settings.portable:
            return PORTABLE
        try:
            return self.ask(arm, lambda c: best_method(c, _TRIAL, self._settings.top, None))[0]
        except RequestError as error:
            if arm is self.yardstick or not _NOT_FINITE.search(str(error)):
                raise
            return self._methods[self.yardstick.key]

    async def read(self, client: Client, passage: Passage, salt: str = "") -> Tops:
        method = list(METHODS.values())[self._methods[client.name]]
        tops, loss = await method(client, *passage, self._settings.top, salt)
        self._losses[client.name, tuple(passage.prompt + passage.text)] = loss
        return tops

    def loss(self, arm: Arm, passage: Passage) -> float | None:
        """Return the log of the perplexity in the arm's last reading, if its method gives one."""
        key = arm.key, tuple(passage.prompt + passage.text)
        if arm is self.yardstick and key not in self._losses:  # it learned a longer text instead
            self._tops(arm, passage, self.read)
        return self._losses.get(key)

    def learn(self, passages: Sequence[Passage]) -> None:
        """Have the yardstick read these now, since coming back to it may cost a start."""
        for passage in passages:
            key = tuple(passage.prompt)
            if self._known.get(key, ([], []))[0][: len(passage.text)] != passage.text:
                self._known[key] = passage.text, self._tops(self.yardstick, passage, self.read)

    def series(
        self, arm: Arm, passage: Passage, order: Order | None = None, how: How | None = None
    ) -> list[float]:
        """Return the KL at each position."""
        self.learn([passage])
        right = self._known[tuple(passage.prompt)][1][: len(passage.text) - 1]
        try:
            tops = self._tops(arm, passage, how or self.read, order)
        except RequestError as error:
            if not _NOT_FINITE.search(str(error)):
                raise
            return [RUINED] * len(right)
        return kl_by_position(right, tops, self._settings.top)

    def kl(
        self,
        arm: Arm,
        passages: Sequence[Passage],
        order: Order | None = None,
        how: How | None = None,
    ) -> float:
        self.learn(passages)
        return fmean(fmean(self.series(arm, passage, order, how)) for passage in passages)

    def _tops(self, arm: Arm, passage: Passage, how: How, order: Order | None = None) -> Tops:
        self.forces(arm)
        self.lease(arm)
        began = time.monotonic()
        tops, _ = self.ask(arm, lambda client: how(client, passage), order)
        if how == self.read:
            self.position_seconds.append((time.monotonic() - began) / len(passage.text))
        return tops
