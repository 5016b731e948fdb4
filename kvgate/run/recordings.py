"""What each arm has shown in each cell during this run, and what it takes over from the last."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from kvgate.core import Attestation, MeasurementError, Observation
from kvgate.profiles.schema import Arm
from kvgate.run.journal import Journal, Journals
from kvgate.run.planning import CellPlan
from kvgate.run.selection import CellSpec
from kvgate.run.transfers import Transfers
from kvgate.servers import Server
from kvgate.servers.attestation import check_capacity
from kvgate.servers.builds import check_one_model
from kvgate.servers.pool import Cramped
from kvgate.workloads.abilities import method_of

Pair = tuple[Observation, Observation | None]
"""The arm's observation of an item, and the reference's."""
_ASKED_AGAIN = 5


@dataclass
class Recording:
    """One arm in one cell."""

    observations: dict[str, Observation] = field(default_factory=dict)
    attestation: Attestation | None = None
    notes: list[str] = field(default_factory=list)
    error: MeasurementError | None = None
    """Why recording it ahead failed."""
    retries: int = 0
    transfers: Transfers = field(default_factory=Transfers)
    is_resumed: bool = False
    journal: Journal | None = None
    doubted: dict[str, Observation] = field(default_factory=dict)
    """What the journal holds, until the server is shown to answer as it did then."""

    _source: tuple[Journals, str, str, str] = field(init=False)

    def meet(self, server: Server) -> None:
        self.attestation = server.attestation
        self.notes += [note for note in server.notes() if note not in self.notes]

    def keep(self, seen: Observation) -> None:
        self.observations[seen.id] = seen
        if self.journal is not None:
            self.journal.append(seen)

    def open_journal(
        self, journals: Journals, arm: str, cell: str, configuration: str, *, resume: bool
    ) -> None:
        self._source = journals, arm, cell, configuration
        if resume and journals.is_finished(arm, cell, configuration):
            self.notes.append(f"not resumed: the last run of {arm} came to its end")
            resume = False
        if not resume:
            journals.set_aside(arm, cell)
        has_any = journals.exist(arm, cell)
        self.journal = journals.open(arm, cell, configuration)
        self.doubted = self.journal.read() if resume else {}
        if resume and not self.doubted:
            why = "another configuration now" if has_any else "no journal"
            self.notes.append(f"not resumed: {arm} has {why}")

    def to_ask_again(self, ids: Sequence[str]) -> list[Observation]:
        """Choose the best answers, since a server that broke cannot make a wrong one worse."""
        held = [self.doubted[item_id] for item_id in ids if item_id in self.doubted]
        return sorted(held, key=lambda seen: -seen.value)[:_ASKED_AGAIN]

    def trust_journal(self, asked_again: int) -> None:
        if self.doubted:
            note = f"resumed: {len(self.doubted)} items of {self._source[1]} were journalled"
            if asked_again:
                note += f", and {asked_again} that were asked again agree"
            self.notes.append(note)
            self.is_resumed = True
        self.observations.update(self.doubted | self.observations)
        self.doubted = {}

    def distrust_journal(self) -> None:
        journals, arm, cell, configuration = self._source
        self.notes.append(f"not resumed: the server for {arm} no longer answers as journalled")
        self.close()
        self.open_journal(journals, arm, cell, configuration, resume=False)

    def close(self) -> None:
        if self.journal is not None:
            self.journal.close()


class Recordings:
    """Those of one device. Cells of one name share them, so a reference answers an item once."""

    def __init__(self) -> None:
        self._all: dict[tuple[str, str, str], Recording] = defaultdict(Recording)
        self.asking_s: dict[tuple[str, str], float] = defaultdict(float)
        """The time spent on each cell's own requests, by the names of its arm and itself."""

    def of(self, spec: CellSpec, arm: Arm) -> Recording:
        return self._all[arm.key, spec.workload.name, method_of(spec.workload)]

    def reference_of(self, plan: CellPlan, item_id: str) -> Observation | None:
        if plan.reference_baseline and item_id in plan.reference_baseline.by_id:
            return plan.reference_baseline.by_id[item_id]
        if plan.has_reference:
            return self.of(plan, plan.reference).observations.get(item_id)
        return None

    def unreferenced(self, plan: CellPlan, places: range) -> list[int]:
        """Return the places whose items the reference has yet to answer."""
        if not plan.has_reference:
            return []
        return [n for n in places if self.reference_of(plan, plan.item_id(n)) is None]

    def pairs(self, plan: CellPlan, places: range) -> Iterator[Pair]:
        for item_id in map(plan.item_id, places):
            yield self.of(plan, plan.arm).observations[item_id], self.reference_of(plan, item_id)

    def attested(self, plan: CellPlan) -> tuple[Attestation | None, Attestation | None]:
        """Return what the arm runs, and what its reference runs or ran."""
        theirs = self.of(plan, plan.reference).attestation if plan.has_reference else None
        if theirs is None and plan.reference_baseline:
            theirs = plan.reference_baseline.provenance
        return self.of(plan, plan.arm).attestation, theirs

    def share_attestation(self, plan: CellPlan, arm: Arm) -> None:
        """Give a cell what the arm's server has shown in another one."""
        shown = (each.attestation for (key, *_), each in self._all.items() if key == arm.key)
        if found := next(filter(None, shown), None):
            recording = self.of(plan, arm)
            recording.attestation = recording.attestation or found

    def check_comparable(self, plan: CellPlan) -> None:
        ours, theirs = self.attested(plan)
        if ours and theirs and plan.arm.claims_format:
            check_one_model(plan.arm, ours, plan.reference, theirs)
            check_capacity(plan.arm, ours, plan.reference, theirs, plan.workload.model)

    def error(self, plan: CellPlan, arms: Sequence[Arm]) -> MeasurementError | None:
        """Return why recording one of these arms ahead failed."""
        return next(filter(None, (self.of(plan, arm).error for arm in arms)), None)

    def check_recorded(self, plan: CellPlan, arms: Sequence[Arm]) -> None:
        if error := self.error(plan, arms):
            raise error

    def forget(self) -> None:
        """Keep only the errors that taking turns will not mend."""
        self.close()
        errors = {key: each.error for key, each in self._all.items()}
        self._all.clear()
        for key, error in errors.items():
            if not isinstance(error, Cramped):
                self._all[key].error = error

    def close(self) -> None:
        for recording in self._all.values():
            recording.close()
