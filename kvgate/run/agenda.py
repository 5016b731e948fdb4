"""The cells of one device, in running order, and their plans."""

from collections.abc import Callable, Iterator
from contextlib import suppress

from kvgate.core import KvgateError, MeasurementError
from kvgate.profiles.schema import Arm
from kvgate.run.halving import could_be_halved
from kvgate.run.planning import CellPlan, plan_cell
from kvgate.run.selection import CellSpec, Selection
from kvgate.run.turns import choose_turns
from kvgate.servers.command import check_launchable
from kvgate.servers.pair.members import members_of
from kvgate.servers.pool import Pool


class Agenda:
    def __init__(
        self, selection: Selection, pool: Pool, progress: Callable[[str], None], cells_in_run: int
    ) -> None:
        self._selection = selection
        self._pool = pool
        self.progress = progress
        self._cells_in_run = cells_in_run
        self._plans: dict[CellSpec, CellPlan] = {}
        self._prepared: set[CellSpec] = set()
        self._is_sized = False
        self.cells: list[CellSpec] = []
        self.waiting: list[CellSpec] = []
        """Those that have not begun."""

    def add(self, spec: CellSpec) -> None:
        self.cells.append(spec)
        self.waiting.append(spec)

    def plan(self, spec: CellSpec) -> CellPlan:
        if not self._is_sized:
            self._is_sized = True
            self._size_pools()
        return self._plan(spec)

    def planned(self) -> list[CellPlan]:
        return [self._plans[spec] for spec in self.cells if spec in self._plans]

    def plan_again(self) -> None:
        """After the pool has changed how its servers share the device."""
        self._plans.clear()

    def _plan(self, spec: CellSpec) -> CellPlan:
        if spec not in self._plans:
            if spec not in self._prepared:
                spec.workload.prepare(self.progress)
                self._prepared.add(spec)
            turns = choose_turns(self._selection, spec, self._pool)
            self._plans[spec] = plan_cell(self._selection, spec, turns, self._cells_in_run)
        return self._plans[spec]

    def _size_pools(self) -> None:
        """Once for the whole run, since a server keeps the pool that it starts with."""
        cells = could_be_halved(self._selection, self.cells)
        for spec in cells:
            with suppress(KvgateError):  # it is raised again when the cell is due
                if len(self._plan(spec).sides) > 1:
                    self._pool.halved = {a.key for c in cells for a in (c.arm, c.reference)}
                    self.plan_again()
                    return

    def check(self, plan: CellPlan) -> None:
        """Raise for everything that can be found wrong before a server starts."""
        for arm in reversed(plan.sides):
            if arm.url is None:
                check_launchable(arm, self._selection.model)
                for member in members_of(arm) if arm.prefill else ():
                    check_launchable(member, self._selection.model)
                check_context(plan, arm, arm.max_context)
                self._pool.check_not_refused(arm)
        if plan.reference_baseline:
            plan.workload.judge(plan.terms).check_reference(plan.reference_baseline.items, None)

    def plans_ahead(self) -> Iterator[CellPlan]:
        """Yield those of the waiting cells that can run. The others report their own errors."""
        for spec in self.waiting:
            with suppress(KvgateError):
                if not spec.request.in_process:
                    plan = self.plan(spec)
                    self.check(plan)
                    yield plan

    def arms_ahead(self) -> set[str]:
        return {arm.key for spec in self.waiting for arm in (spec.arm, spec.reference)}


def check_context(spec: CellSpec, arm: Arm, limit: int | None) -> None:
    # vLLM would cut the reply short without saying so.
    workload = spec.workload
    if limit is not None and workload.context_needed > limit:
        raise MeasurementError(
            f"the prompt is beyond the context: {workload.name} needs {workload.context_needed:,} "
            f"tokens with its reply, and the maximum context length of {arm.key} is {limit:,}. "
            "Raise server.max_context, or use a shorter length."
        )
