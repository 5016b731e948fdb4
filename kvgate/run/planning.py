"""Turn a cell into a frozen plan. A run follows that plan, and `kvgate plan` prints it."""

import math
from dataclasses import dataclass
from typing import Any

from kvgate.core import InputError, MeasurementError
from kvgate.profiles.schema import Arm
from kvgate.run.baselines import Baseline
from kvgate.run.cell_baselines import CellBaselines
from kvgate.run.selection import CellSpec, Selection
from kvgate.servers.attestation import storage
from kvgate.stats.paired import minimum_items
from kvgate.workloads.assertions import PlainTest
from kvgate.workloads.judges.base import Terms
from kvgate.workloads.judges.tail import TailSettings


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


def plan_cell(selection: Selection, spec: CellSpec, cells_in_run: int) -> CellPlan:
    """The workload must be prepared. Its cells share the run's chance of a false FAIL."""
    check_budget(selection, spec)
    profile = selection.profile
    updating = selection.flags.update
    baselines = CellBaselines(selection, spec)
    own = baselines.read(spec.arm)
    if spec.request.baselines and profile.require_baselines and not (own or updating):
        raise MeasurementError(
            f"the profile {profile.name} requires a baseline, and {baselines.path(spec.arm)} does "
            "not exist. Measure it with --update-baselines, and commit it."
        )
    has_reference = _has_reference(selection, spec, has_baseline=bool(own or updating))
    is_live = _reference_is_live(selection, spec)
    theirs = None if is_live else baselines.read(spec.reference)
    own = None if updating else own

    sides = [spec.reference, spec.arm] if has_reference and not theirs else [spec.arm]
    updates = [spec.arm] if is_live or theirs else [spec.arm, spec.reference]
    terms = Terms(
        reference=spec.request.control or (spec.reference.name if has_reference else None),
        baseline_items=_items_held(spec, own),
        alpha=profile.alpha,
        fail_alpha=profile.alpha / cells_in_run,
        sequential=not (profile.full_budget or updating),
        formats_differ=storage(spec.arm.kv) != storage(spec.reference.kv),
        named_reference=selection.names_reference,
        starts=_starts(selection, spec),
    )
    return CellPlan(
        **vars(spec),
        schedule=_schedule(selection, spec),
        terms=terms,
        baselines=baselines,
        sides=() if spec.request.in_process else tuple(sides),
        fits_together=_fits_together(selection, spec),
        has_reference=has_reference,
        own_baseline=own,
        reference_baseline=theirs,
        updates=tuple(updates) if updating and spec.request.baselines else (),
    )


def check_budget(selection: Selection, spec: CellSpec) -> None:
    """Raise if the cell could not pass, whatever it measured."""
    profile = selection.profile
    workload = spec.workload
    starts = _starts(selection, spec)
    if starts > 1 and math.comb(2 * starts, starts) * profile.alpha < 1:
        raise InputError(
            f"{profile.where}: no rank bound can pass on timing_starts = {starts}. "
            "Raise it, or set it to 1."
        )
    least = starts if starts > 1 else workload.minimum_items(profile.alpha)
    limit = "margin"
    settings = workload.settings
    # Commands and profiles from before the tail was gated go on, with the tail as an alarm.
    must_prove_tail = profile.version > 1 and not selection.is_built_in
    if must_prove_tail and isinstance(settings, TailSettings) and least not in (None, 1):
        for_tail = minimum_items(settings.tail, profile.alpha)
        if for_tail is None or workload.budget < for_tail:
            least, limit = for_tail, "tail"
    if least is None or workload.budget < least:
        knob = "--kv-items" if selection.flags.items else f"{workload.gate}.items in the profile"
        fix = f"It needs at least {least}: raise {knob}, or widen" if least else "Widen"
        raise InputError(
            f"{workload.name} on {spec.arm.name} cannot pass on a budget of {workload.budget} "
            f"items, even if every pair is equal. {fix} the {limit}."
        )


def running_order(selection: Selection, spec: CellSpec) -> tuple[Any, ...]:
    """Sort cells so that each server is used in one stretch, references first."""
    name = spec.arm.name
    references = {reference.name: reference for _, reference in selection.pairs}
    own = next(reference.name for arm, reference in selection.pairs if arm.name == name)
    chain: list[str] = []
    link = own
    while link in references and link not in chain:
        chain.append(link)
        link = references[link].reference
    return (
        selection.slot(name),
        _starts(selection, spec) > 1,  # these restart every server, so they go last
        chain[::-1],
        name != own,
        name in references,
        [arm.name for arm, _ in selection.pairs].index(name),
        isinstance(spec.workload, PlainTest),  # it may leave the server in any state
        bool(spec.reference.variant),
        spec.request.timed,
    )


def _schedule(selection: Selection, spec: CellSpec) -> str:
    if spec.request.name != "paired" or selection.profile.together:
        return spec.request.name
    if _starts(selection, spec) > 1:
        return "alternating starts"
    if spec.request.timed and _fits_together(selection, spec):
        return "paired"
    return "paired" if spec.arm.url and spec.reference.url else "reference first"


def _fits_together(selection: Selection, spec: CellSpec) -> bool:
    return bool(selection.profile.together or spec.arm.url or spec.reference.url)


def _starts(selection: Selection, spec: CellSpec) -> int:
    """Return over how many starts of each arm the samples are spread."""
    request = spec.request
    if request.name != "paired" or not request.timed or _fits_together(selection, spec):
        return 1
    is_sampled = spec.workload.minimum_items(selection.profile.alpha) != 1
    return selection.profile.timing_starts if is_sampled else 1


def _is_own_reference(selection: Selection, spec: CellSpec) -> bool:
    return spec.arm.name == spec.reference.name and not selection.names_reference


def _has_reference(selection: Selection, spec: CellSpec, *, has_baseline: bool) -> bool:
    if not spec.request.baselines:
        return bool(spec.reference.variant)  # it brings a control of its own
    # For an arm that is its own reference, the regression check is the effect check.
    stands_in = has_baseline and _is_own_reference(selection, spec)
    return spec.request.needs_reference or not stands_in


def _reference_is_live(selection: Selection, spec: CellSpec) -> bool:
    is_selected = any(arm.name == spec.reference.name for arm, _ in selection.pairs)
    return (
        spec.request.live_reference
        or _is_own_reference(selection, spec)
        or selection.names_reference
        or selection.profile.measure_reference
        # Its own cell is replacing its baseline, perhaps on another worker.
        or (selection.flags.update and is_selected)
    )


def _items_held(spec: CellSpec, baseline: Baseline | None) -> int:
    """Count the items, from the first, that a baseline holds."""
    workload = spec.workload
    held = baseline.by_id if baseline else {}
    absent = (n for n in range(workload.budget) if workload.item_id(n) not in held)
    return next(absent, workload.budget)
