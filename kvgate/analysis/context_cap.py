"""The figures of the context-cap study: what a larger maximum context costs the same prompts."""

from collections.abc import Iterator, Sequence
from statistics import median
from typing import Annotated, Self

from pydantic import Field, model_validator

from kvgate.core import Count, Figure, Table, Tokens

CAVEAT = "TTFT alone proves neither a cause nor a linear law."


class Buffer(Table):
    """Holds factor x count x bytes_per_unit x ceil((cap + extra_tokens) / tokens_per_unit)."""

    name: Annotated[str, Field(min_length=1, max_length=100)]
    bytes_per_unit: Annotated[float, Field(gt=0, le=1e12)]
    tokens_per_unit: Tokens = 1
    extra_tokens: Annotated[int, Field(ge=0, le=16_000_000)] = 0
    count: Count = 1
    factors: Annotated[list[Annotated[float, Field(gt=0, le=1e6)]], Field(min_length=1)] = [1]
    """Alternatives, each reported on its own."""

    def size(self, cap: int) -> float:
        units = -(-(cap + self.extra_tokens) // self.tokens_per_unit)
        return self.count * self.bytes_per_unit * units


class CapStudy(Table):
    caps: Annotated[list[Tokens], Field(min_length=2, max_length=2)] | None = None
    """The reference's maximum context, then the candidate's."""
    interpolate_at: list[Tokens] = []
    bandwidth_gb_s: Annotated[float, Field(ge=0.001)] | None = None
    buffers: list[Buffer] = []

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.caps is None:
            if self.interpolate_at or self.buffers:
                raise ValueError("estimates need caps = [reference cap, candidate cap]")
            return self
        low, high = sorted(self.caps)
        if low == high:
            raise ValueError("the two caps must differ")
        for cap in self.interpolate_at:
            if not low <= cap <= high:
                raise ValueError(f"interpolate_at {cap} is not between the caps {low} and {high}")
        if len({buffer.name for buffer in self.buffers}) < len(self.buffers):
            raise ValueError("each buffer needs a name of its own")
        return self


def figures(
    study: CapStudy, prompt_tokens: int, reference_s: Sequence[float], candidate_s: Sequence[float]
) -> list[Figure]:
    """Return every figure of the study for one prompt length."""
    before, after = median(reference_s), median(candidate_s)
    delta = after - before
    return [
        Figure(name="reference median TTFT", value=before, unit="s"),
        Figure(name="candidate median TTFT", value=after, unit="s"),
        Figure(name="difference", value=delta, unit="s"),
        Figure(name="difference per token", value=1000 * delta / prompt_tokens, unit="ms"),
        Figure(name="difference per 4,096 tokens", value=4096 * delta / prompt_tokens, unit="s"),
        Figure(name="regression", value=100 * delta / before, unit="%"),
        *_interpolated(study, before, after),
        *buffer_figures(study),
    ]


def _interpolated(study: CapStudy, before: float, after: float) -> Iterator[Figure]:
    if study.caps:
        start, end = study.caps
        for cap in dict.fromkeys(study.interpolate_at):
            share = (cap - start) / (end - start)
            yield _estimate(f"TTFT at cap {cap:,}", before + share * (after - before), "s")


def buffer_figures(study: CapStudy) -> list[Figure]:
    """Return the figures that follow from the declarations alone, at any prompt length."""
    if not study.caps:
        return []
    start, end = study.caps
    found = []
    for buffer in study.buffers:
        sizes = {f"at cap {cap:,}": buffer.size(cap) for cap in (start, *study.interpolate_at, end)}
        sizes["growth"] = buffer.size(end) - buffer.size(start)
        for factor in dict.fromkeys(buffer.factors):
            name = buffer.name if buffer.factors == [1] else f"{buffer.name} x{factor:g}"
            for what, size in sizes.items():
                found.append(_estimate(f"{name} {what}", factor * size, "bytes"))
                if study.bandwidth_gb_s:
                    sweep_ms = factor * size / study.bandwidth_gb_s / 1e6
                    found.append(_estimate(f"sweep of {name} {what}", sweep_ms, "ms"))
    return found


def _estimate(name: str, value: float, unit: str) -> Figure:
    return Figure(name=name, value=value, unit=unit, basis="ESTIMATED")
