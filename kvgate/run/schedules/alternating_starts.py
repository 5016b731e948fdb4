from kvgate.run.device import Device
from kvgate.run.evaluation import Evaluation
from kvgate.run.planning import CellPlan


class AlternatingStarts:
    """The arms alternate fresh starts. Start n serves items n, n + starts, ... of every cell."""

    def run(self, plan: CellPlan, device: Device, evaluation: Evaluation) -> None:
        recordings = [device.recording(plan, arm) for arm in plan.sides]
        if not all(each.observations or each.error for each in recordings):
            others = [each for each in device.plans_ahead() if each.schedule == plan.schedule]
            self._record([plan, *others], device, plan.terms.starts)
        device.check_recorded(plan, plan.sides)
        device.check_capacity(plan)
        for item_id in map(plan.item_id, range(plan.workload.budget)):
            seen = recordings[-1].observations[item_id]
            evaluation.add((seen, device.reference_of(plan, item_id)))

    def _record(self, plans: list[CellPlan], device: Device, starts: int) -> None:
        arms = {arm.key: arm for plan in plans for arm in plan.sides}
        for start in range(starts):
            for arm in arms.values():
                device.stop_servers()
                for plan in plans:
                    failed = any(device.recording(plan, side).error for side in plan.sides)
                    if arm.key in (side.key for side in plan.sides) and not failed:
                        device.record(plan, arm, range(start, plan.workload.budget, starts))
