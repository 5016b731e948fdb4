"""Turn a cell into a frozen plan. A run follows that plan, and `kvgate plan` prints it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from kvgate.core import MeasurementError
from kvgate.profiles.schema import Arm, Profile
from kvgate.run.baselines import Baseline
from kvgate.run.budgets import check_budget
from kvgate.run.cell_baselines import CellBaselines
from kvgate.run.references import choose_references
from kvgate.run.selection import CellSpec, Selection
from kvgate.run.turns import ARM_FIRST, Turns, may_ask_arm_first
from kvgate.servers.attestation import storage
from kvgate.servers.builds import formats_differ, is_one_format
from kvgate.workloads.abilities import HasMethods
from kvgate.workloads.judges.base import Terms
from kvgate.workloads.judges.scores import PERFECT


@dataclass(frozen=True, eq=False)
class CellPlan(CellSpec):
    """Which sides of a cell are measured, which come from a baseline, and by which schedule."""

    schedule: str
    terms: Terms
    baselines: CellBaselines
    sides: tuple[Arm, ...]
    """The arms whose servers it needs, the reference first."""
    fits_together: bool
    has_reference: bool
    own_baseline: Baseline | None
    """For the regression check."""
    reference_baseline: Baseline | None
    """Set if its scores serve in place of measuring the reference."""
    updates: tuple[Arm, ...]
    """The arms whose baselines a PASS replaces."""
    order: Sequence[int]
    """The index of the item at each place. Schedules count in places."""
    remarks: tuple[str, ...]

    def item_id(self, place: int) -> str:
        return self.workload.item_id(self.order[place])

    @cached_property
    def fewest_items(self) -> int:
        """On which it can pass. It has been checked that its budget has that many."""
        workload = self.workload
        fewest = workload.minimum_items(self.terms.alpha) or workload.budget
        if self.request.arm_first:
            return int(min(fewest, workload.judge(self.terms).items_to_go))
        return fewest

    @cached_property
    def likely_sides(self) -> tuple[Arm, ...]:
        """Leave out a reference that starts only at a miss, unless the arm's baseline has one."""
        if self.schedule != ARM_FIRST:
            return self.sides
        stored = self.own_baseline.by_id if self.own_baseline else {}
        first = filter(None, (stored.get(self.item_id(n)) for n in range(self.fewest_items)))
        return self.sides if any(seen.value < PERFECT for seen in first) else (self.arm,)


def plan_cell(selection: Selection, spec: CellSpec, turns: Turns, cells_in_run: int) -> CellPlan:
    """The workload must be prepared."""
    check_budget(selection, spec)
    baselines = CellBaselines(selection, spec)
    against = choose_references(selection, spec, baselines)
    own = against.own_baseline
    theirs = against.reference_baseline
    arm_first = against.has_reference and not theirs and may_ask_arm_first(selection, spec)
    terms = terms_between(selection.profile, spec.arm, spec.reference, cells_in_run)
    terms = replace(
        terms,
        reference=spec.request.control or (terms.reference if against.has_reference else None),
        baseline_items=_items_held(spec, baselines.order, own),
        sequential=terms.sequential and not selection.flags.update,
        named_reference=selection.names_reference,
        starts=turns.starts,
        floor_is_met=theirs is not None and theirs.count >= spec.workload.budget,
        arm_first=arm_first,
    )
    if isinstance(spec.workload, HasMethods):
        spec.workload.choose_method(terms, own.items if own else [])
    sides: tuple[Arm, ...] = (spec.arm,)
    if spec.request.in_process:
        sides = ()
    elif against.has_reference and not theirs:
        sides = (spec.reference, spec.arm)
    return CellPlan(
        **vars(spec),
        schedule=ARM_FIRST if arm_first else turns.schedule,
        terms=terms,
        baselines=baselines,
        sides=sides,
        fits_together=turns.fits_together,
        has_reference=against.has_reference,
        own_baseline=own,
        reference_baseline=theirs,
        updates=_updates(selection, spec, baselines, records_reference=against.lacks_baseline),
        order=baselines.order,
        remarks=(*against.remarks, *baselines.remarks),
    )


def terms_between(profile: Profile, arm: Arm, reference: Arm, cells_in_run: int) -> Terms:
    """Return those of a cell with no baseline. A run's cells share its chance of a false FAIL."""
    return Terms(
        reference=reference.name,
        baseline_items=0,
        alpha=profile.alpha,
        fail_alpha=profile.alpha / cells_in_run,
        sequential=not profile.full_budget,
        formats_differ=formats_differ(arm, reference),
        one_format=is_one_format(arm, reference),
        has_endpoint=not (arm.claims_format and reference.claims_format),
        lossless=storage(arm.kv) == "auto",
    )


def _updates(
    selection: Selection, spec: CellSpec, baselines: CellBaselines, *, records_reference: bool
) -> tuple[Arm, ...]:
    if not (selection.flags.update and spec.request.baselines):
        return ()
    if held := baselines.would_shrink(spec.arm):
        raise MeasurementError(
            f"the baseline {baselines.path(spec.arm)} has {held} items, and this update would cut "
            f"it to {spec.workload.budget}. Leave out --kv-items, or lower the profile's budget."
        )
    baselines.check_replaceable(spec.arm)
    if records_reference and baselines.may_record_reference():
        baselines.check_replaceable(spec.reference)
        return spec.arm, spec.reference
    return (spec.arm,)


def _items_held(spec: CellSpec, order: Sequence[int], baseline: Baseline | None) -> int:
    held = baseline.by_id if baseline else {}
    return sum(spec.workload.item_id(index) in held for index in order)
