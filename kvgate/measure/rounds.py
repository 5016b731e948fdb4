"""Where servers do not fit together: record each arm's items while it has the device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from kvgate.errors import KvgateError, MeasurementError
from kvgate.measure.asking import Pair
from kvgate.profiles.schema import Arm

if TYPE_CHECKING:
    from kvgate.measure.measurement import Measurement


def record_ahead(cell: Measurement) -> None:
    """Before an arm takes the device, have its references record a round for every cell."""
    spec, bench = cell.spec, cell.bench
    needy = [
        each
        for each in [cell, *_still_to_run(cell)]
        if spec.arm.key == each.spec.arm.key or spec.reference.key == each.spec.reference.key
        if len(each.stored.sides()) > 1 and each.starts == 1 and not each.fits_together
        if each.unreferenced(0, _round(each))
    ]
    # Finding out that a format needs a fork must not cost the reference's whole round.
    if needy and spec.arm.url is None and bench.pool.installation(spec.arm).lacks(spec.arm.kv):
        cell.lease([spec.arm])
    for each in sorted(needy, key=lambda each: bool(each.spec.reference.variant)):
        _record(each, each.spec.reference, each.unreferenced(0, _round(each)))
    _raise_kept_error(cell, cell.stored.sides()[:-1])


def record_rest(cell: Measurement) -> None:
    """Coming back costs two server starts, so the reference then finishes the cell's budget."""
    _record(cell, cell.spec.reference, cell.unreferenced(0, cell.spec.workload.budget))
    _raise_kept_error(cell, [cell.spec.reference])


def _raise_kept_error(cell: Measurement, arms: Sequence[Arm]) -> None:
    if error := _kept_error(cell, arms):
        raise MeasurementError(error)


def _kept_error(cell: Measurement, arms: Sequence[Arm]) -> str | None:
    errors = (cell.bench.record(arm, cell.spec.workload).error for arm in arms)
    return next(filter(None, errors), None)


def record_starts(cell: Measurement) -> None:
    """Alternate fresh starts of the arms. Start n serves items n, n + starts, ... of every cell."""
    bench, workload = cell.bench, cell.spec.workload
    records = [bench.record(arm, workload) for arm in cell.stored.sides()]
    if not all(record.observations or record.error for record in records):
        cells = [cell, *(other for other in _still_to_run(cell) if other.starts > 1)]
        arms = {arm.key: arm for each in cells for arm in each.stored.sides()}
        for start in range(cell.starts):
            for arm in arms.values():
                with bench.clock.waiting():
                    bench.pool.keep_only(())
                for each in cells:
                    sides = each.stored.sides()
                    if arm.key in (side.key for side in sides) and not _kept_error(each, sides):
                        _record(each, arm, range(start, each.spec.workload.budget, cell.starts))
    _raise_kept_error(cell, cell.stored.sides())


def _still_to_run(cell: Measurement) -> list[Measurement]:
    ready = []
    for other in cell.run:
        try:
            if not other.measured and other.spec.workload.needs_server:
                other.check_ahead()
                ready.append(other)
        except KvgateError:
            continue  # its own test reports that
    return ready


def _round(cell: Measurement) -> int:
    workload = cell.spec.workload
    if workload.is_timing or not cell.sequential:
        return workload.budget  # a timing verdict must rest on one start of each arm
    usual = 3 * (workload.minimum_items(cell.bench.selection.profile.alpha) or workload.budget)
    return min(workload.settings.round or usual, workload.budget)


def _record(cell: Measurement, arm: Arm, indices: Sequence[int]) -> None:
    """An error is kept, for each cell that needs this record to raise."""
    bench, workload = cell.bench, cell.spec.workload
    record = bench.record(arm, workload)
    indices = [n for n in indices if workload.item_id(n) not in record.observations]

    def show(_: Pair) -> bool:
        bench.progress(f"{workload.name} on {arm.key}: {len(record.observations)} items")
        workload.check_reference(list(record.observations.values()), cell.fail_alpha)
        return False

    if indices and record.error is None:
        try:
            bench.observe(workload, cell.lease([arm]), indices, lambda _: None, show)
        except MeasurementError as error:
            record.error = str(error)
