"""What every gate's table has in common."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from kvgate.core import Count, InputError, Table, suggest, validate
from kvgate.profiles.schema import Arm


class GateSettings(Table):
    """A gate's table in a profile."""

    per_arm: ClassVar[tuple[str, ...]] = ("items",)
    """The keys that an arm may set for itself. None of them may change an item."""

    items: Count
    round: Count | None = None
    seed: int = 0

    @classmethod
    def for_arm(cls, table: Mapping[str, Any], arm: Arm, gate: str, where: str) -> Self:
        own = arm.gates.get(gate, {})
        at = f"arms.{arm.name}.{gate}"
        for key in sorted(own.keys() - set(cls.per_arm)):
            raise InputError(f"{where}: {at} cannot set {key!r}. {suggest(key, cls.per_arm)}")
        return validate(cls, {**table, **own}, where, at if own else gate)
