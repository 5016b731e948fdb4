import os
import sys
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, Literal, Self

from kvgate.core import CellResult, MeasurementError, Model, Observation, Row
from kvgate.embedded.formats import is_import_path
from kvgate.embedded.identities import STEPS, Study, open_study
from kvgate.profiles.schema import Arm
from kvgate.servers.engines.base import expand
from kvgate.workloads.assertions import AssertionJudge, Assertions, AssertionSettings
from kvgate.workloads.judges.base import Judge, Terms
from kvgate.workloads.scheduling import ScheduleRequest

_PATHS: dict[str, str] = {}
"""The PYTHONPATH that each user's module was imported from."""


class IdentitiesSettings(AssertionSettings):
    backend: Literal["transformers", "mlx"] = "transformers"
    device: Literal["auto", "cpu", "cuda"] = "auto"


@lru_cache(maxsize=1)
def _study(backend: Any, model: str, **options: Any) -> Study:
    """An arm's steps share one loaded model."""
    return open_study(backend, model, **options)


class Identities(Assertions[IdentitiesSettings]):
    """Cache identities: assertions on a cache object in this process, with no server."""

    gate = "cache"
    Settings = IdentitiesSettings
    schedule = ScheduleRequest("in process", control="the identity", baselines=False)

    def __init__(self, settings: IdentitiesSettings, model: Model, step: str) -> None:
        super().__init__(settings, model, step)
        self._step = step

    @classmethod
    def cells(cls, settings: IdentitiesSettings, model: Model) -> Iterable[Self]:
        return [cls(settings, model, step) for step in STEPS]

    def cannot_run_on(self, arm: Arm) -> str | None:
        if arm.engine != "embedded" or arm.url or arm.executable:
            return f"the cache gate on {arm.name}, since it runs in this process and not its server"
        return None

    def observe(self, arm: Arm) -> Observation:
        path = expand(arm.env.get("PYTHONPATH", ""), "env.PYTHONPATH")
        if is_import_path(arm.kv) and _PATHS.setdefault(arm.kv.partition(":")[0], path) != path:
            raise MeasurementError(
                f"another arm has imported {arm.kv} from another PYTHONPATH into this process. "
                f"Run the cache gate for {arm.name} by itself."
            )
        sys.path += [each for each in path.split(os.pathsep) if each and each not in sys.path]
        options = {"dtype": arm.dtype, "device": self.settings.device, "kv": arm.kv}
        study = _study(
            self.settings.backend, self.model.name, revision=self.model.revision, **options
        )
        self._outcome = study.run(self._step)
        return self.item(0).observed(
            len(self._outcome.problems), reply="; ".join(self._outcome.problems)
        )

    def judge(self, terms: Terms) -> Judge:
        return AssertionJudge("identity")

    def describe(self, result: CellResult, rows: Sequence[Row]) -> None:
        result.figures += self._outcome.figures
        result.notes += [*self._outcome.problems, *self._outcome.notes]
