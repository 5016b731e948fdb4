"""How a workload names its schedule. The schedules themselves are in `kvgate.run.schedules`."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar


@dataclass(frozen=True)
class ScheduleRequest:
    """The schedule that a workload needs, and the terms that it must keep."""

    name: str = "paired"
    """Where two servers do not fit together, planning puts one that takes turns in its place."""
    timed: bool = False
    """Its values are times: they are interleaved, keyed by hardware, and never resumed."""
    live_reference: bool = False
    """The reference's baseline cannot stand in for it."""
    needs_reference: bool = False
    """An arm cannot be held against its baseline with no reference beside it."""
    control: str | None = None
    """What the arm is held against, if that is not its reference arm."""
    baselines: bool = True
    keep_cached: bool = False
    """No more items may be in flight than the KV pool can keep cached."""

    @property
    def in_process(self) -> bool:
        return self.name == "in process"


class _Flag:
    """Reads a field of its owner's `schedule`, on the class as well as on an instance."""

    def __init__(self, field: str, *, negated: bool = False) -> None:
        self._field = field
        self._negated = negated

    def __get__(self, instance: Any, owner: Any) -> Any:
        value = getattr((owner if instance is None else instance).schedule, self._field)
        return not value if self._negated else value


class Scheduled:
    """Holds a workload's `schedule`, and the mode flags that are an older way to state it."""

    schedule = ScheduleRequest()

    is_timing: ClassVar[Any] = _Flag("timed")
    measures_reference: ClassVar[Any] = _Flag("live_reference")
    stands_alone: ClassVar[Any] = _Flag("needs_reference", negated=True)
    control: ClassVar[Any] = _Flag("control")
    keeps_baselines: ClassVar[Any] = _Flag("baselines")
    relies_on_hits: ClassVar[Any] = _Flag("keep_cached")
    needs_server: ClassVar[Any] = _Flag("in_process", negated=True)


def requested_schedule(workload: Scheduled) -> ScheduleRequest:
    """Apply any flag that a subclass has overridden. Nothing else reads the flags."""
    name = workload.schedule.name
    if workload.needs_server == workload.schedule.in_process:
        name = "paired" if workload.needs_server else "in process"
    return replace(
        workload.schedule,
        name=name,
        timed=bool(workload.is_timing),
        live_reference=workload.measures_reference,
        needs_reference=not workload.stands_alone,
        control=workload.control,
        baselines=workload.keeps_baselines,
        keep_cached=workload.relies_on_hits,
    )
