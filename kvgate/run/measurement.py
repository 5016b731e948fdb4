"""One cell, from its plan to its result."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from kvgate.core import CellResult, InputError, KvgateError, NotApplicable, Row, redact
from kvgate.run import notes, private
from kvgate.run.baselines import Baseline
from kvgate.run.bisecting import check_no_baseline_is_missed
from kvgate.run.device import Device
from kvgate.run.evaluation import Evaluation, undiluted
from kvgate.run.planning import CellPlan
from kvgate.run.schedules import Schedules
from kvgate.run.selection import CellSpec
from kvgate.servers.pool import Cramped
from kvgate.stats.verdict import Verdict, worst
from kvgate.workloads.abilities import ChangesMethod
from kvgate.workloads.assertions import Assertions
from kvgate.workloads.judges.base import BASELINE, Judge

_EXAMPLES = 3
_RESULT_TEXT = 4000
T = TypeVar("T")


class Measurement:
    """Runs a cell's schedule once, and concludes. Until then its result is an ERROR."""

    def __init__(self, spec: CellSpec, device: Device, schedules: Schedules) -> None:
        self._schedules = schedules
        self.spec = spec
        self.device = device
        self.updates: list[tuple[Path, Baseline]] = []
        self.result = CellResult(
            gate=spec.workload.gate,
            cell=spec.workload.name,
            arm=spec.arm.name,
            reference=spec.request.control or spec.reference.name,
            effect=None if spec.request.control else spec.arm.effect,
            budget=spec.workload.budget,
            waived=device.selection.profile.waiver(spec.arm.name, spec.workload.name),
            error="the cell did not run to its end.",
            unfinished=True,
        )
        self.plan: CellPlan | None = None
        """Once it has begun."""
        self._rows: list[Row] = []
        self._began: tuple[float, float] | None = None
        """While it runs: when it began, and the device's time for other things by then."""
        device.add(spec)

    @property
    def measured(self) -> bool:
        return self.spec not in self.device.agenda.waiting

    @property
    def is_running(self) -> bool:
        return self._began is not None

    def items_so_far(self) -> int:
        """Count those that the arm has answered, even if they are yet to be judged."""
        answered = self.device.recordings.of(self.spec, self.spec.arm).observations
        return max(len(self._rows), len(answered))

    def seconds_so_far(self) -> float:
        """Return the time that the running cell's own items have taken."""
        assert self._began is not None
        began, for_others = self._began
        return time.perf_counter() - began - (self._seconds_for_others() - for_others)

    def measure(self) -> CellResult:
        if self.measured:
            return self.result
        self.device.agenda.waiting.remove(self.spec)
        if not self.result.unfinished:
            return self.result  # an error from before, or from an earlier try of the test, stands
        with self._counting_time():
            try:
                self.with_room(lambda: self._run(self.device.agenda.plan(self.spec)))
            except NotApplicable as reason:
                self.result.invalidate(str(reason))
                self.result.left_out = str(reason)
            except KvgateError as error:
                self.result.invalidate(redact(str(error)))
            finally:
                self._add_evidence()
        return self.result

    def with_room(self, work: Callable[[], T]) -> T:
        """A share of the GPU that kvgate chose must not cost a verdict."""
        try:
            return work()
        except Cramped as error:
            self.result.notes.append(error.note)
            self.device.take_turns()
            return work()

    def skip(self) -> None:
        """Drop a cell that has not begun. Its result stays an ERROR, so leave it out of the run."""
        if not self.measured:
            self.device.agenda.waiting.remove(self.spec)

    @contextmanager
    def _counting_time(self) -> Iterator[None]:
        result = self.result
        leases = self.device.leases
        began = time.perf_counter()
        engine_before = leases.clock.seconds
        reference_before = leases.clock.reference_seconds
        starts_before = leases.pool.starts
        starting_before = sum(leases.start_seconds)
        # Its reference may have answered during another cell.
        asked = self.device.recordings.asking_s[result.arm, result.cell]
        self._began = began - asked, self._seconds_for_others()
        try:
            yield
        finally:
            self._began = None
            result.seconds = time.perf_counter() - began
            result.asking_seconds = self.device.recordings.asking_s[result.arm, result.cell]
            result.server_starts = leases.pool.starts - starts_before
            result.starting_seconds = sum(leases.start_seconds) - starting_before
            result.engine_seconds = leases.clock.seconds - engine_before
            result.reference_seconds = leases.clock.reference_seconds - reference_before

    def _seconds_for_others(self) -> float:
        """Add up the device's starts, and the items of other cells."""
        asking = self.device.recordings.asking_s
        others = sum(asking.values()) - asking[self.result.arm, self.result.cell]
        return others + sum(self.device.leases.start_seconds)

    def _run(self, plan: CellPlan) -> None:
        self.plan = plan
        self.result.budget = plan.workload.budget
        self.device.agenda.check(plan)
        schedule = self._schedules.of(plan)
        evaluation = schedule.evaluation(plan)
        self._rows = evaluation.counted
        schedule.run(plan, evaluation)
        if isinstance(plan.workload, ChangesMethod) and plan.workload.change_method(self._rows):
            self._run(plan)
        else:
            self._conclude(plan, evaluation)

    def _conclude(self, plan: CellPlan, evaluation: Evaluation) -> None:
        result = self.result
        judge = evaluation.judge
        result.checks = judge.conclude()
        result.error = None
        result.unfinished = False
        result.checks += undiluted(plan, self._rows, result.checks)
        plan.workload.describe(result, self._rows)
        result.checks += self._schedules.of(plan).checks(plan)
        deciding = [check.verdict for check in result.checks if check.is_red or not check.slice]
        # Recording a reference has nothing to be held against but its floor.
        only_recorded = plan.updates and not plan.has_reference
        result.verdict = Verdict.PASS if only_recorded and not deciding else worst(deciding)
        self._add_transfers(plan)
        result.examples = [row.arm.id for row in judge.examples(self._rows)[:_EXAMPLES]]
        result.notes += judge.notes(self._rows)
        result.not_measured += judge.not_measured(self._rows)
        if repeats := len(evaluation.rows) - len(self._rows):
            result.notes.append(
                f"{repeats} of {len(evaluation.rows)} items repeat a prompt, and are not counted: "
                "only other prompts can prove more"
            )
        if plan.request.baselines and not plan.updates:
            result.regression_checked = any(check.against == BASELINE for check in result.checks)
        if self.device.selection.flags.bisect and result.verdict is Verdict.PASS:
            check_no_baseline_is_missed(plan)
        result.notes += self._schedules.of(plan).notes(plan)
        result.notes += notes.on_cell(plan, self._rows, *self.device.recordings.attested(plan))
        if plan.updates and result.verdict is not Verdict.PASS:
            result.notes.append(
                "the baseline is not updated: to record an arm beyond its margin, widen that "
                f"margin in [arms.{plan.arm.name}.{plan.workload.gate}]"
            )
        elif plan.updates:
            self._prepare_updates(plan, judge, evaluation.rows)

    def _add_transfers(self, plan: CellPlan) -> None:
        if isinstance(plan.workload, Assertions):  # they send no items
            return
        for arm in plan.sides:
            recording = self.device.recordings.of(plan, arm)
            if plan.terms.arm_first and not recording.observations:
                continue
            transfers = recording.transfers
            self.result.figures += transfers.figures(arm, is_timed=plan.request.timed)
            if arm.prefill and self.result.verdict is Verdict.PASS:
                transfers.check_served(arm)

    def _prepare_updates(self, plan: CellPlan, judge: Judge, rows: list[Row]) -> None:
        ours = [judge.baseline_item(row) for row in rows]
        theirs = [row.reference for row in rows if row.reference]
        for arm, seen in zip(plan.updates, (ours, theirs), strict=False):
            provenance = self.device.recordings.of(plan, arm).attestation
            assert provenance is not None
            baseline = plan.baselines.make(arm, provenance, seen)
            self.updates.append((plan.baselines.path(arm), baseline))

    def _add_evidence(self) -> None:
        """An errored cell keeps its rows and servers too."""
        result = self.result
        result.items = len(self._rows)
        result.rows = [
            Row(**{side: seen.clipped(_RESULT_TEXT) for side, seen in row if seen is not None})
            for row in self._rows
        ]
        if self.spec.workload.private:
            self._withhold_texts()
        for arm in (self.spec.reference, self.spec.arm):
            recording = self.device.recordings.of(self.spec, arm)
            if recording.attestation is not None:
                result.servers[arm.key] = recording.attestation
                result.notes += recording.notes
            result.resumed |= recording.is_resumed
            if recording.retries:
                result.notes.append(
                    f"requests to {arm.key} were retried {recording.retries} times, after HTTP 429 "
                    "or 503"
                )
            if result.error and recording.journal and recording.observations:
                result.notes.append(
                    f"{len(recording.observations)} items of {arm.key} are journalled: add "
                    "--kv-resume to keep them, if the engine is unchanged"
                )

    def _withhold_texts(self) -> None:
        result = self.result
        selection = self.device.selection
        if any(row.arm.reply or row.arm.expected for row in result.rows):
            with suppress(InputError):  # a folder that cannot be written must not cost the verdict
                path = private.write_texts(
                    selection.private_folder, result.arm, result.cell, result.rows
                )
                result.text_file = os.path.relpath(path, selection.folder)
        result.rows = [private.without_texts(row) for row in result.rows]
