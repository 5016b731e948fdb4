from kvgate.run.device import Device
from kvgate.run.evaluation import Evaluation
from kvgate.run.planning import CellPlan


class Paired:
    """Both servers are up, and each item goes to one after the other."""

    def run(self, plan: CellPlan, device: Device, evaluation: Evaluation) -> None:
        if plan.request.timed and plan.fits_together:
            # Another cell's samples were not interleaved with ours.
            for arm in plan.sides:
                device.recording(plan, arm).observations.clear()
            evaluation.add_all(device.borrowed_pairs(plan))
        budget = plan.workload.budget
        while not evaluation.done:
            start = len(evaluation.rows)
            stop = min(device.unreferenced(plan, start, budget), default=budget)
            if stop > start:
                device.ask(plan, [plan.arm], range(start, stop), evaluation.add)
            else:
                self.ask_reference(plan, device, evaluation)

    def ask_reference(self, plan: CellPlan, device: Device, evaluation: Evaluation) -> None:
        """Go on where the reference's baseline or recording ends."""
        items = range(len(evaluation.rows), plan.workload.budget)
        device.ask(plan, [plan.reference, plan.arm], items, evaluation.add)
