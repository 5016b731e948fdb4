"""What every gate's table has in common."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from kvgate.core import Count, InputError, Table, suggest, validate
from kvgate.core.schema import Name
from kvgate.profiles.schema import Arm


class GateSettings(Table):
    """A gate's table in a profile."""

    per_arm: ClassVar[tuple[str, ...]] = ("items",)
    """The keys that an arm may set for itself. None of them may change an item."""

    items: Count
    round: Count | None = None
    seed: int = 0

    @classmethod
    def each(cls, table: Mapping[str, Any], arm: Arm | None, gate: str, where: str) -> list[Self]:
        """Check a gate's table, and return it as it holds for an arm, or for none."""
        shared = validate(cls, table, where, gate)
        return [cls.for_arm(table, arm, gate, where) if arm else shared]

    @classmethod
    def for_arm(cls, table: Mapping[str, Any], arm: Arm, gate: str, where: str) -> Self:
        own = arm.gates.get(gate, {})
        at = f"arms.{arm.name}.{gate}"
        for key in sorted(own.keys() - set(cls.per_arm)):
            raise InputError(f"{where}: {at} cannot set {key!r}. {suggest(key, cls.per_arm)}")
        return validate(cls, {**table, **own}, where, at if own else gate)


class NamedSettings(GateSettings):
    """One of a gate's several tables, `[gate.NAME]`."""

    name: Name

    @classmethod
    def each(cls, table: Mapping[str, Any], arm: Arm | None, gate: str, where: str) -> list[Self]:
        own = arm.gates.get(gate, {}) if arm else {}
        for at, tables in ((gate, table), (f"arms.{arm and arm.name}.{gate}", own)):
            for name, inner in tables.items():
                if not isinstance(inner, dict) and inner is not False:
                    raise InputError(f"{where}: {at}.{name} belongs in a table [{at}.NAME].")
                if name not in table:
                    raise InputError(f"{where}: {at}.{name} names no table. {suggest(name, table)}")
        found = []
        for name, inner in table.items():
            if inner is not False:
                at = f"{gate}.{name}"
                its = arm and arm.model_copy(update={"gates": {at: own.get(name) or {}}})
                found += super().each(inner | {"name": name}, its, at, where)
        return found
