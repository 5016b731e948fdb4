from kvgate.core import MeasurementError
from kvgate.run.device import Device
from kvgate.run.evaluation import Evaluation
from kvgate.run.planning import CellPlan


class InProcess:
    """No server: the workload takes its one observation itself."""

    def run(self, plan: CellPlan, device: Device, evaluation: Evaluation) -> None:
        evaluation.add((plan.workload.observe(plan.arm), None))


class AfterTheTest(InProcess):
    """A test has used the arm's server. What it found counts only if that server still lives."""

    def run(self, plan: CellPlan, device: Device, evaluation: Evaluation) -> None:
        if death := device.pool.post_mortem(plan.arm.key, hung=False):
            raise MeasurementError(death)
        super().run(plan, device, evaluation)
