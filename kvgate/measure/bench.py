"""One device's shared means of measuring: servers, clients and what has been observed."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from kvgate.client import RequestError
from kvgate.errors import MeasurementError
from kvgate.measure.asking import Asking, EngineClock, Lookup, Pair, Record, Side
from kvgate.measure.journal import Journal, journals_of
from kvgate.model import digest
from kvgate.profiles.schema import Arm
from kvgate.selection import Selection
from kvgate.servers.pool import Pool
from kvgate.servers.server import Server
from kvgate.workloads.base import Workload


class Bench:
    def __init__(self, selection: Selection, progress: Callable[[str], None], slot: int) -> None:
        self.selection, self.progress = selection, progress
        self._journals = selection.work_folder / "journal" / selection.profile.name
        profile = selection.profile
        self.device = profile.devices[slot] if profile.devices else None
        logs = selection.work_folder / "logs"
        self.pool = Pool(
            selection.model, logs, progress, together=profile.together, device=self.device
        )
        self.clock = EngineClock()
        self.has_leased = False
        self.cells_in_run = 1
        """On every device: they share the chance of a false FAIL."""
        self._records: dict[tuple[str, str, str], Record] = defaultdict(Record)

    def record(self, arm: Arm, workload: Workload[Any]) -> Record:
        return self._records[arm.key, workload.name, workload.method]

    def lease(self, workload: Workload[Any], arms: Sequence[Arm]) -> list[Server]:
        with self.clock.waiting():
            servers = self.pool.lease(arms)
        for server in servers:
            record = self.record(server.arm, workload)
            record.attestation = server.attestation
            record.notes += [note for note in server.notes() if note not in record.notes]
            check_context(workload, server.arm, server.attestation.max_context)
        return servers

    def forget(self, arm: Arm, workload: Workload[Any]) -> None:
        """Drop an earlier run's journals, so that a later resume continues this run alone."""
        for path in journals_of(self._journals, arm.key, workload.name):
            with suppress(OSError):
                path.unlink()

    def open_journal(self, workload: Workload[Any], server: Server, identity: object) -> None:
        """It takes a running server to know whether the configuration is still the same."""
        arm, record = server.arm, self.record(server.arm, workload)
        if record.journal is not None:
            return
        method = [workload.method] if workload.method else []
        key = digest([identity, server.configuration(), *method])
        record.journal = Journal(self._journals, arm.key, workload.name, key)
        if self.selection.flags.resume:
            record.observations |= (found := record.journal.read())
            if found:
                record.notes.append(f"resumed: {len(found)} items of {arm.key} were journalled")
            elif journals_of(self._journals, arm.key, workload.name):
                record.notes.append(f"not resumed: {arm.key} has another configuration now")
            else:
                record.notes.append(f"not resumed: {arm.key} has no journal")

    def observe(
        self,
        workload: Workload[Any],
        servers: Sequence[Server],
        indices: Sequence[int],
        reference: Lookup,
        read: Callable[[Pair], bool],
    ) -> None:
        """Put items to the last server, and to the one before it where `reference` has none."""
        sides = [Side(server, self.record(server.arm, workload)) for server in servers]
        try:
            asyncio.run(Asking(workload, sides, reference, self.clock).run(indices, read))
        except RequestError as error:
            with self.clock.waiting():
                death = self.pool.post_mortem(error.server, hung=error.hung)
            raise MeasurementError(f"{error}.\n{death}" if death else f"{error}.") from None


def check_context(workload: Workload[Any], arm: Arm, limit: int | None) -> None:
    # vLLM would cut the reply short without saying so.
    if limit is not None and workload.context_needed > limit:
        raise MeasurementError(
            f"the prompt is beyond the context: {workload.name} needs {workload.context_needed:,} "
            f"tokens with its reply, and the maximum context length of {arm.key} is {limit:,}. "
            "Raise server.max_context, or use a shorter length."
        )
