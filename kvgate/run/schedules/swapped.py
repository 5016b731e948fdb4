import math

from kvgate.run.device import Device
from kvgate.run.evaluation import Evaluation
from kvgate.run.planning import CellPlan
from kvgate.run.schedules.reference_first import likely_needed

_ROUNDS_TO_PASS = 3


class Swapped:
    """One server sleeps while the other is timed. The one that ends a round begins the next."""

    def run(self, plan: CellPlan, device: Device, evaluation: Evaluation) -> None:
        for arm in plan.sides:  # another cell's samples were not interleaved with ours
            device.recording(plan, arm).observations.clear()
        evaluation.add_all(device.borrowed_pairs(plan))
        device.start_ahead(plan.sides[::-1])
        sides = list(plan.sides)
        while not evaluation.done:
            start = len(evaluation.rows)
            places = range(start, min(start + _round(plan, device, start), plan.workload.budget))
            for arm in sides:
                device.record(plan, arm, places)
                device.check_recorded(plan, [arm])
            device.check_capacity(plan)
            evaluation.add_all(device.recorded_pairs(plan, places))
            sides.reverse()


def _round(plan: CellPlan, device: Device, done: int) -> int:
    if device.pool.sleep_refusal:  # now each swap costs a start
        return plan.workload.budget if done else likely_needed(plan)
    return math.ceil((plan.workload.minimum_items(plan.terms.alpha) or 1) / _ROUNDS_TO_PASS)
