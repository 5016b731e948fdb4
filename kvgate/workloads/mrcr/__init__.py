"""Multi-round co-reference resolution: reproduce the n-th of several like answers in a chat."""

from collections.abc import Iterable

from kvgate.core import Model
from kvgate.workloads.mrcr.base import MrcrBase, MrcrSettings
from kvgate.workloads.mrcr.generated import GeneratedMrcr
from kvgate.workloads.mrcr.official import DatasetMrcr


class Mrcr(MrcrBase):
    """The gate's workload. Its cells are generated, or come from the data set."""

    @classmethod
    def cells(cls, settings: MrcrSettings, model: Model) -> Iterable[MrcrBase]:
        kind = GeneratedMrcr if settings.data == "generated" else DatasetMrcr
        return kind.cells(settings, model)
