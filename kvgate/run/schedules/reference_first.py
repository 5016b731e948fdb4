import math

from kvgate.run.device import Device
from kvgate.run.evaluation import Evaluation
from kvgate.run.planning import CellPlan
from kvgate.run.schedules.paired import Paired
from kvgate.workloads.judges.tail import TailSettings

# In the fewest items that can pass. That many times suffice with one badly hit sample among them.
_ROUND = 3
_TIMED_ROUND = 1.7


class ReferenceFirst(Paired):
    """One server at a time: references record a round for every cell before the arm starts."""

    def run(self, plan: CellPlan, device: Device, evaluation: Evaluation) -> None:
        rounds = {
            each: device.unreferenced(each, 0, likely_needed(each))
            for each in [plan, *device.plans_ahead()]
            if plan.arm.key == each.arm.key or plan.reference.key == each.reference.key
            if each.schedule == plan.schedule and len(each.sides) > 1 and not each.fits_together
        }
        # Finding out that a format needs a fork must not cost the reference's whole round.
        will_record = any(rounds.values()) and plan.arm.url is None
        if will_record and device.pool.installation(plan.arm).lacks(plan.arm.kv):
            device.lease(plan, [plan.arm])
        for each in sorted(rounds, key=lambda each: bool(each.reference.variant)):
            device.record(each, each.reference, rounds[each])
        device.check_recorded(plan, plan.sides[:-1])
        super().run(plan, device, evaluation)

    def ask_reference(self, plan: CellPlan, device: Device, evaluation: Evaluation) -> None:
        if plan.fits_together:
            super().ask_reference(plan, device, evaluation)
            return
        # Coming back costs two server starts, so the reference finishes the cell's budget.
        device.record(plan, plan.reference, device.unreferenced(plan, 0, plan.workload.budget))
        device.check_recorded(plan, [plan.reference])


def likely_needed(plan: CellPlan) -> int:
    """Return how many items the reference records before it gives up the device."""
    workload = plan.workload
    settings = workload.settings
    least = workload.minimum_items(plan.terms.alpha) or workload.budget
    is_tail_open = isinstance(settings, TailSettings) and not settings.proves_tail(
        workload.budget, plan.terms.alpha
    )
    if not plan.terms.sequential or (plan.request.timed and is_tail_open):
        return workload.budget
    usual = math.ceil(_TIMED_ROUND * least) if plan.request.timed else _ROUND * least
    return min(settings.round or usual, workload.budget)
