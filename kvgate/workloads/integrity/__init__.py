"""Integrity under load: each probe holds an arm against itself under easier conditions."""

from collections.abc import Iterable

from kvgate.core import Model
from kvgate.workloads.integrity import cancel, first, offload, preemption, probes
from kvgate.workloads.integrity.base import IntegritySettings, Probe

_PROBES: dict[str, type[Probe]] = {
    "warm": probes.Warm,
    "boundaries": probes.Boundaries,
    "bursts": probes.Bursts,
    "isolation": probes.Isolation,
    "wrap": probes.Wrap,
    "long": probes.Long,
    "chunks": probes.Chunks,
    "first": first.FirstBatch,
    "preemption": preemption.Preemption,
    "cancel": cancel.Cancel,
    "offload": offload.Offload,
}
_SINCE_VERSION_2 = {"first", "preemption", "cancel", "offload"}


class Integrity(Probe):
    """The gate's workload. Each of its cells is one probe."""

    @classmethod
    def cells(cls, settings: IntegritySettings, model: Model) -> Iterable[Probe]:
        codes: set[str] = set()
        for name in dict.fromkeys(settings.probes):
            probe = _PROBES[name](settings, model, name, codes)
            is_new = name in _SINCE_VERSION_2 and not probe.is_named
            yield probe.added_in_version_2(name) if is_new else probe
