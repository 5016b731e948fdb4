"""The parts that the cells of one device share."""

from collections.abc import Callable, Sequence

from kvgate.profiles.schema import Arm
from kvgate.run.agenda import Agenda, check_context
from kvgate.run.ahead import EarlyItems
from kvgate.run.leases import Leases
from kvgate.run.recordings import Recordings
from kvgate.run.resuming import Resuming
from kvgate.run.selection import CellSpec, Selection
from kvgate.run.turns import SWAPPED, choose_turns
from kvgate.run.uptime import Uptimes
from kvgate.servers import Needs, Server
from kvgate.workloads.abilities import SendsFirstBatch


class Device:
    """All that a schedule has to work with. It decides nothing about who runs when."""

    def __init__(
        self, selection: Selection, gpus: str | None, progress: Callable[[str], None], cells: int
    ) -> None:
        """`cells` counts the gates' cells on every device."""
        self.selection = selection
        self.progress = progress
        self.leases = Leases(selection, gpus, progress)
        self.pool = self.leases.pool
        self.agenda = Agenda(selection, self.pool, progress, cells)
        self.early_items = EarlyItems(self.agenda.planned)
        self.pool.meanwhile = self.early_items.build_some
        self.recordings = Recordings()
        self.resuming = Resuming(selection)
        self.uptimes = Uptimes(self.leases, selection.profile.uptime_threshold)
        self._first_batches: list[tuple[str, SendsFirstBatch]] = []

    def add(self, spec: CellSpec) -> None:
        self.agenda.add(spec)
        self.resuming.add(spec)
        self.uptimes.add(spec)
        self.pool.needs |= spec.workload.needs | Needs(steady_times=spec.quantity.needs_quiet)
        if choose_turns(self.selection, spec).schedule == SWAPPED:
            self.pool.may_sleep |= {spec.arm.key, spec.reference.key}
        if isinstance(spec.workload, SendsFirstBatch):
            self._first_batches.append((spec.arm.key, spec.workload))

    def lease(self, spec: CellSpec, arms: Sequence[Arm], *, timed: bool = False) -> list[Server]:
        """Return servers that can take the cell, and note what they run."""
        starts = self.pool.starts
        servers = self.leases.lease(arms, timed=timed)
        if self.pool.starts > starts:
            self.progress(f"{spec.workload.name} on {spec.arm.name}: its first requests")
        for server in servers:
            self.recordings.of(spec, server.arm).meet(server)
            check_context(spec, server.arm, server.attestation.max_context)
        for server in servers:
            self._send_first_batches(server)
        return servers

    def stop_servers(self, *, keep_needed: bool = False) -> None:
        self.leases.keep_only(self.agenda.arms_ahead() if keep_needed else ())

    def take_turns(self) -> None:
        """Go on as with `together = false`. Each cell that is not over meets its servers anew."""
        with self.leases.clock.waiting():
            self.pool.take_turns()
        self.recordings.forget()
        self.agenda.plan_again()

    def close(self) -> None:
        self.stop_servers()
        self.recordings.close()

    def _send_first_batches(self, server: Server) -> None:
        for key, workload in list(self._first_batches):
            if key == server.arm.key:
                self._first_batches.remove((key, workload))
                self.leases.ask(server, workload.first_contact, "its first batch", may_retry=True)
