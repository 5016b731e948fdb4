"""The servers of a diagnosis, and the one measure that it takes of them: KL from an exact arm."""

import time
from collections.abc import Awaitable, Callable, Sequence
from statistics import fmean
from typing import TypeVar

from kvgate.core import Attestation
from kvgate.diagnosis.passages import Passage
from kvgate.profiles.schema import Arm
from kvgate.run.leases import Leases
from kvgate.servers import Client, RequestError, Server
from kvgate.servers.pool import Cramped
from kvgate.servers.tap import Order, Receipt, ordered
from kvgate.stats.divergence import kl_by_position
from kvgate.workloads.drift.methods import METHODS, PORTABLE, Tops, best_method
from kvgate.workloads.drift.settings import DriftSettings

T = TypeVar("T")
How = Callable[[Client, Passage], Awaitable[Tops]]
"""A way to read a passage."""
RUINED = 100.0
"""The KL that stands for logprobs that are not finite."""
_TRIAL = list(range(100, 116))


class DriftMeter:
    """At most two servers are up, since that is what a profile's memory is shared out for."""

    def __init__(self, leases: Leases, exact_arm: Arm, settings: DriftSettings) -> None:
        self.leases = leases
        self.exact_arm = exact_arm
        self._settings = settings
        self._recent: list[Arm] = []
        self._methods: dict[str, int] = {}
        self._known: dict[tuple[int, ...], tuple[list[int], Tops]] = {}
        self._losses: dict[tuple[str, tuple[int, ...]], float | None] = {}
        self.attested: dict[str, Attestation] = {}
        self.position_seconds: list[float] = []

    def lease(self, *arms: Arm) -> Server:
        """Return the last one's server. The others start beside it, if they fit."""
        is_trial_over = arms != (self.exact_arm,)
        others = [arm for arm in self._recent if arm not in arms]
        kept = [arm for arm in others if not (arm.variant and is_trial_over)]
        self._recent = [*kept, *arms][-2:]
        self.leases.keep_only({arm.key for arm in self._recent})
        try:
            server = self.leases.lease(arms if self.leases.pool.fit(arms) else arms[-1:])[-1]
        except Cramped:
            self.leases.pool.take_turns()
            (server,) = self.leases.lease(arms[-1:])
        self.attested[server.arm.key] = server.attestation
        return server

    def close(self) -> None:
        self.leases.keep_only(())

    def ask(
        self, arm: Arm, send: Callable[[Client], Awaitable[T]], order: Order | None = None
    ) -> tuple[T, Receipt | None]:
        server = self.lease(arm)
        if not (order and server.folder):
            return self.leases.ask(server, send, may_retry=True), None
        with ordered(server.folder, order) as receipt:
            return self.leases.ask(server, send, may_retry=True), receipt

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
            if arm is self.exact_arm or not error.is_not_finite:
                raise
            return self._methods[self.exact_arm.key]

    async def read(self, client: Client, passage: Passage, salt: str = "") -> Tops:
        method = list(METHODS.values())[self._methods[client.name]]
        tops, loss, _ = await method(client, *passage, self._settings.top, salt)
        self._losses[client.name, tuple(passage.prompt + passage.text)] = loss
        return tops

    def loss(self, arm: Arm, passage: Passage) -> float | None:
        """Return the log of the perplexity in the arm's last reading, if its method gives one."""
        key = arm.key, tuple(passage.prompt + passage.text)
        if arm is self.exact_arm and key not in self._losses:  # it learned a longer text instead
            self._tops(arm, passage, self.read)
        return self._losses.get(key)

    def learn(self, passages: Sequence[Passage]) -> None:
        """Have the exact arm read these now, since coming back to it may cost a start."""
        for passage in passages:
            key = tuple(passage.prompt)
            if self._known.get(key, ([], []))[0][: len(passage.text)] != passage.text:
                self._known[key] = passage.text, self._tops(self.exact_arm, passage, self.read)

    def series(
        self, arm: Arm, passage: Passage, order: Order | None = None, how: How | None = None
    ) -> list[float]:
        """Return the KL at each position."""
        self.learn([passage])
        right = self._known[tuple(passage.prompt)][1][: len(passage.text) - 1]
        try:
            tops = self._tops(arm, passage, how or self.read, order)
        except RequestError as error:
            if not error.is_not_finite:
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
