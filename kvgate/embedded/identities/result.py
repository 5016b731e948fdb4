"""What one step found."""

from dataclasses import dataclass, field

from kvgate.core import Figure


@dataclass
class StepResult:
    problems: list[str] = field(default_factory=list)
    """Empty if the identity holds."""
    figures: list[Figure] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def show(self, name: str, value: float, unit: str) -> None:
        self.figures.append(Figure(name=name, value=value, unit=unit))

    def require(self, holds: bool, problem: str) -> None:
        if not holds:
            self.problems.append(problem)
