"""One parametrized gate: measure its items until its judge is settled."""

from __future__ import annotations

import time
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path

from kvgate.baselines import Baseline
from kvgate.checks.base import Judge, Terms
from kvgate.errors import KvgateError
from kvgate.measure import notes, rounds
from kvgate.measure.asking import Pair
from kvgate.measure.bench import Bench, check_context
from kvgate.measure.stored import Stored
from kvgate.observations import Observation
from kvgate.profiles.schema import Arm
from kvgate.results import CellResult, Row
from kvgate.selection import CellSpec, Selection
from kvgate.servers.attestation import Attestation, check_capacity, storage
from kvgate.servers.launched import check_launchable
from kvgate.servers.server import Server
from kvgate.stats.verdict import Verdict, worst
from kvgate.text import redact

_EXAMPLES = 3
_BASELINE_TEXT, _RESULT_TEXT = 120, 4000


def blank_result(selection: Selection, spec: CellSpec) -> CellResult:
    """Return the result of a cell that has measured nothing, which is an ERROR."""
    return CellResult(
        gate=spec.workload.gate,
        cell=spec.workload.name,
        arm=spec.arm.name,
        reference=spec.workload.control or spec.reference.name,
        effect=None if spec.workload.control else spec.arm.effect,
        budget=spec.workload.budget,
        waived=selection.profile.waiver(spec.arm.name, spec.workload.name),
        error=CellResult.UNFINISHED,
    )


class Measurement:
    def __init__(
        self, spec: CellSpec, bench: Bench, run: Sequence[Measurement], rerun: str
    ) -> None:
        """`run` is every selected cell on the same device, this one included."""
        self.spec, self.bench, self.run = spec, bench, run
        self._selection, self._workload = bench.selection, spec.workload
        self._rows: list[Row] = []
        bench.pool.needs |= spec.workload.needs
        self.result = blank_result(self._selection, spec)
        self.result.rerun = rerun
        self.measured = False
        self.updates: list[tuple[Path, Baseline]] = []

    def measure(self) -> CellResult:
        if not self.measured:
            self.measured = True
            started, engine_before = time.perf_counter(), self.bench.clock.seconds
            try:
                self._measure()
            except KvgateError as error:
                self.result.invalidate(redact(str(error)))
            finally:
                self._describe()
                self._free_servers()
                self.result.seconds = time.perf_counter() - started
                self.result.engine_seconds = self.bench.clock.seconds - engine_before
        return self.result

    @cached_property
    def stored(self) -> Stored:
        self._workload.prepare(self.bench.progress)
        self._selection.check_budget(self.spec)
        self.result.budget = self._workload.budget
        stored = Stored(self._selection, self.spec, self.bench.device)
        if stored.baseline:
            self._workload.continue_from(stored.baseline.items)
        return stored

    def check_ahead(self) -> None:
        """Raise for everything that can be found wrong before a server starts."""
        for arm in reversed(self.stored.sides()):
            if arm.url is None:
                check_launchable(arm, self._selection.model)
                check_context(self._workload, arm, arm.max_context)
                self.bench.pool.check_not_refused(arm)
        if self.stored.committed:
            self._workload.check_reference(self.stored.committed.items, None)

    @property
    def fail_alpha(self) -> float:
        return self._selection.profile.alpha / self.bench.cells_in_run

    @property
    def sequential(self) -> bool:
        return not (self._selection.profile.full_budget or self._selection.flags.update)

    @property
    def fits_together(self) -> bool:
        return self.bench.pool.fit_together(self.spec.arm, self.spec.reference)

    @property
    def starts(self) -> int:
        return self._selection.starts(self.spec)

    def _measure(self) -> None:
        self.check_ahead()
        stored, alpha = self.stored, self._selection.profile.alpha
        judge = self._workload.judge(
            Terms(
                reference=self._workload.control or getattr(stored.reference, "name", None),
                baseline_items=stored.baseline_items(),
                alpha=alpha,
                fail_alpha=self.fail_alpha,
                sequential=self.sequential,
                formats_differ=storage(self.spec.arm.kv) != storage(self.spec.reference.kv),
                named_reference=self._selection.names_reference,
                starts=self.starts,
            )
        )
        if not self._workload.needs_server:
            self._read(judge, (self._workload.observe(self.spec.arm), None))
        elif self.starts > 1:
            self._read_starts(judge)
        elif self._workload.is_timing and self.fits_together:
            for arm in stored.sides():  # another cell's samples were not interleaved with ours
                self.bench.record(arm, self._workload).observations.clear()
        elif not self._selection.profile.together:
            rounds.record_ahead(self)
        while len(self._rows) < self._workload.budget and not judge.settled:
            self._advance(judge)
        if self._workload.change_method(self._rows):
            self._rows.clear()
            self._measure()
            return
        result = self.result
        result.checks, result.error = judge.conclude(), None
        self._workload.describe(result, self._rows)
        deciding = [c.verdict for c in result.checks if not c.slice or c.verdict is Verdict.FAIL]
        # Recording a reference has nothing to be held against but its floor.
        only_recorded = self._selection.flags.update and stored.reference is None
        result.verdict = Verdict.PASS if only_recorded and not deciding else worst(deciding)
        result.examples = [row.arm.id for row in judge.examples(self._rows)[:_EXAMPLES]]
        result.notes += [*judge.notes(self._rows), *self._notes()]
        if self._selection.flags.update and self._workload.keeps_baselines:
            self._prepare_updates()

    def _advance(self, judge: Judge) -> None:
        """Measure the next stretch of items with one set of servers."""
        bench, arm, reference = self.bench, self.spec.arm, self.stored.reference
        start, budget = len(self._rows), self._workload.budget
        gap = next(iter(self.unreferenced(start, budget)), budget)
        if gap > start or reference is None:
            arms, stop = [arm], gap
        elif self.fits_together:
            arms, stop = [reference, arm], budget
        else:
            rounds.record_rest(self)
            return
        servers = self.lease(arms)
        self._check_capacity()
        bench.observe(
            self._workload,
            servers,
            range(start, stop),
            self._reference_of,
            lambda pair: self._read(judge, pair),
        )

    def _read_starts(self, judge: Judge) -> None:
        rounds.record_starts(self)
        self._check_capacity()
        recorded = self.bench.record(self.spec.arm, self._workload).observations
        for item_id in map(self._workload.item_id, range(self._workload.budget)):
            self._read(judge, (recorded[item_id], self._reference_of(item_id)))

    def lease(self, arms: Sequence[Arm]) -> list[Server]:
        servers = self.bench.lease(self._workload, arms)
        # Not sooner: a run that fails to start a server must not cost an earlier run's work.
        if not (self.bench.has_leased or self._selection.flags.resume):
            for spec in (cell.spec for cell in self.run):
                self.bench.forget(spec.arm, spec.workload)
                self.bench.forget(spec.reference, spec.workload)
        self.bench.has_leased = True
        for server in () if self._workload.is_timing else servers:
            self.bench.open_journal(self._workload, server, self.stored.identity(server.arm))
        return servers

    def _read(self, judge: Judge, pair: Pair) -> bool:
        stored, (seen, other) = self.stored, self._workload.pair(*pair)
        own = stored.baseline.by_id.get(seen.id) if stored.baseline else None
        stored.check_prompt(self.spec.arm, own, seen)
        stored.check_prompt(self.spec.reference, other, seen)
        self._rows.append(Row(arm=seen, reference=other, baseline=own))
        judge.add(self._rows[-1])
        self.bench.progress(
            f"{self._workload.name} on {self.spec.arm.name}: {len(self._rows)} of "
            f"{'at most ' * self.sequential}{self._workload.budget} items"
        )
        return judge.settled

    def _reference_of(self, item_id: str) -> Observation | None:
        stored = self.stored
        if stored.reference is None:
            return None
        if stored.committed and item_id in stored.committed.by_id:
            return stored.committed.by_id[item_id]
        return self.bench.record(stored.reference, self._workload).observations.get(item_id)

    def unreferenced(self, start: int, stop: int) -> list[int]:
        if self.stored.reference is None:
            return []
        indices = range(start, min(stop, self._workload.budget))
        return [n for n in indices if self._reference_of(self._workload.item_id(n)) is None]

    def _attested(self) -> tuple[Attestation | None, Attestation | None]:
        """Return what the arm runs, and what its reference runs or ran."""
        stored, record = self.stored, self.bench.record
        theirs = stored.reference and record(stored.reference, self._workload).attestation
        theirs = theirs or (stored.committed.provenance if stored.committed else None)
        return record(self.spec.arm, self._workload).attestation, theirs

    def _check_capacity(self) -> None:
        ours, theirs = self._attested()
        if ours and theirs:
            check_capacity(self.spec.arm, ours, self.spec.reference, theirs)

    def _notes(self) -> list[str]:
        ours, theirs = self._attested()
        return [
            *filter(None, [self._workload.caveat]),
            *notes.on_cut_replies(self.spec, self._rows),
            *notes.on_sides(self.spec, ours, theirs),
            *notes.on_starts(self.spec, self.starts, together=self.fits_together or theirs is None),
            *notes.on_baselines(self.spec, self.stored, ours),
        ]

    def _prepare_updates(self) -> None:
        if self.result.verdict is not Verdict.PASS:
            self.result.notes.append(
                "the baseline is not updated: to record an arm beyond its margin, widen that "
                f"margin in [arms.{self.spec.arm.name}.{self._workload.gate}]"
            )
            return
        kept = [self._workload.baseline_item(row, self.spec.reference.name) for row in self._rows]
        sides = [(self.spec.arm, kept)]
        if self.stored.renews_reference:
            sides.append((self.spec.reference, [r.reference for r in self._rows if r.reference]))
        for arm, seen in sides:
            provenance = self.bench.record(arm, self._workload).attestation
            assert provenance is not None
            baseline = Baseline(
                arm=arm.name,
                cell=self._workload.name,
                identity=self.stored.identity(arm),
                provenance=provenance,
                date=datetime.now(UTC).date().isoformat(),
                count=len(seen),
                items=[observation.clipped(_BASELINE_TEXT) for observation in seen],
            )
            self.updates.append((self.stored.path(arm), baseline))

    def _describe(self) -> None:
        result = self.result
        result.items = len(self._rows)
        result.rows = [
            Row(**{side: seen.clipped(_RESULT_TEXT) for side, seen in row if seen is not None})
            for row in self._rows
        ]
        for arm in (self.spec.reference, self.spec.arm):
            record = self.bench.record(arm, self._workload)
            if record.attestation is not None:
                result.servers[arm.key] = record.attestation
                result.notes += record.notes
            if result.error and record.journal and record.observations:
                kept = f"{len(record.observations)} items of {arm.key} are journalled"
                result.notes.append(
                    f"{kept}: add --kv-resume to keep them, if the engine is unchanged"
                )

    def _free_servers(self) -> None:
        ahead = [cell.spec for cell in self.run if not cell.measured]
        with self.bench.clock.waiting():
            self.bench.pool.keep_only({arm.key for s in ahead for arm in (s.arm, s.reference)})
